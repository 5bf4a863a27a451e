"""Fits the default head's densities on one fold's rows, in closed form where that is enough."""

import math

import torch
from torch import Tensor

from natpn_head.config import HeadConfig
from natpn_head.density import Density
from natpn_head.density.contrast import Contrast
from natpn_head.density.latent_map import LatentMap, column_scales, directions
from natpn_head.density.mixture import Mixture
from natpn_head.density.moments import Moments, group_means
from natpn_head.training.descent import descend
from natpn_head.training.sample import Sample

# How far eigenvalues move towards their mean. Columns of a table need little.
EMBEDDING_SHRINKAGE, TABLE_SHRINKAGE = 0.5, 0.05
MAX_RANK = 32
# Numbers in the mixture, and in a kernel density: they set size and latency.
MIXTURE_BUDGET = 2**18
KERNEL_BUDGET, KERNEL_BUDGET_WITHOUT_CLASSES = 2**18, 2**22
USEFUL_KERNELS, MAX_KERNELS = 1024, 8192
ROWS_PER_KERNEL = 10
CONTRAST_RIDGE = 0.05
# 2σ² of a kernel, as a share of the typical squared gap to a neighbour, and its floor as a share
# of the whole spread. The floor keeps a dense low-dimensional cloud smooth.
KERNEL_WIDTH, MIN_KERNEL_WIDTH = 0.1, 0.01
# Learned layers overfit wide latents. On narrow ones they stay if they gain this many nats.
MAX_LEARNED_WIDTH, MIN_LEARNED_ROWS, LEARNED_LAYERS, MIN_GAIN = 32, 200, 4, 0.1
ROWS_PER_CLUSTER, MAX_CLUSTERS = 100, 16


def class_assignment(sample: Sample) -> Tensor | None:
    """Each row's class, unless most rows would be nearly alone in theirs."""
    if not sample.classes:
        return None
    strata = sample.strata
    return strata if (strata.bincount()[strata] >= 3).float().mean() >= 0.5 else None


def fit_densities(
    sample: Sample, rows: Tensor, check: Tensor, config: HeadConfig, layers: int | None
) -> tuple[LatentMap, dict[str, Density], Contrast | None]:
    """`rows` masks the rows to fit on; `check` masks those of them that stop learned layers."""
    latent, unit = sample.table.latent[rows], sample.is_embedding()
    classes = class_assignment(sample)
    points = directions(latent) if unit else latent
    moments = Moments.of(points, sample.strata[rows], max(sample.classes, 1)).merge(sample.spill)
    latent_map = LatentMap.fit(
        moments.pooled() if classes is None else moments,
        None if unit else column_scales(latent),
        EMBEDDING_SHRINKAGE if unit else TABLE_SHRINKAGE,
        config.latent_dim,
    )
    w = latent_map(latent)
    if classes is not None:
        assignment = classes[rows]
    else:
        assignment = torch.zeros(len(w), dtype=torch.long) if unit else clusters(w)
    rank = min(MAX_RANK, MIXTURE_BUDGET // (len(assignment.unique()) * w.shape[1]))
    base = Mixture.fit(w, assignment, rank)
    densities = {"latent": _with_layers(base, w, check[rows], config, layers)}
    contrast = None
    if config.budget == "calibrated":
        most = _kernel_count(w.shape[1], sample.classes if classes is not None else 0)
        densities["neighbours"] = _kernels(latent_map.centred(latent) if unit else w, most)
        if unit and classes is None:
            densities["direction"] = _kernels(directions(w), most)
        elif unit:
            # The map leaves a variance v in [0, 2]; 2 − v is what the mean eigenvalue became.
            within = (latent_map.whitening @ moments.scatter * latent_map.whitening).sum(1)
            within = (within / moments.counts.sum()).clamp(0, 2)
            contrast = Contrast.fit(w, assignment, within + CONTRAST_RIDGE * (2 - within))
    return latent_map, densities, contrast


def _kernel_count(width: int, classes: int) -> int:
    if not classes:
        return min(KERNEL_BUDGET_WITHOUT_CLASSES // width, MAX_KERNELS)
    # With hundreds of classes the mixture is already as fine as these kernels could be.
    least = USEFUL_KERNELS if 4 * classes <= USEFUL_KERNELS else 1
    return min(max(KERNEL_BUDGET // width, least), MAX_KERNELS)


def clusters(points: Tensor, count: int | None = None, rounds: int = 5) -> Tensor:
    """Assigns points to k-means clusters."""
    count = count or min(max(len(points) // ROWS_PER_CLUSTER, 1), MAX_CLUSTERS)
    centres = points[torch.randperm(len(points))[:count]]
    for _ in range(rounds):
        nearest = torch.cat([torch.cdist(part, centres).argmin(1) for part in points.split(4096)])
        _, assignment = nearest.unique(return_inverse=True)
        centres = group_means(points, assignment, int(assignment.max()) + 1)
    return torch.as_tensor(assignment)


def _kernels(points: Tensor, most: int) -> Density:
    centres = points[torch.randperm(len(points))[: ROWS_PER_KERNEL * most]]
    if len(centres) > most:
        nearby = clusters(centres, most, rounds=2)
        centres = group_means(centres, nearby, int(nearby.max()) + 1)
    whole = float(points.var(0, correction=0).sum()) or 1.0
    gaps = torch.cdist(centres[:512], centres).square()
    nearest = gaps.masked_fill(gaps < 1e-4 * whole, math.inf).amin(1).median().nan_to_num(posinf=0)
    width = max(KERNEL_WIDTH * float(nearest), MIN_KERNEL_WIDTH * whole)
    return Density.onto(Mixture.round(centres, width / 2))


def _with_layers(
    base: Mixture, w: Tensor, check: Tensor, config: HeadConfig, layers: int | None
) -> Density:
    """`layers=None` keeps learned layers only where they raise the likelihood of `check` rows."""
    worth_trying = w.shape[1] <= MAX_LEARNED_WIDTH and len(w) >= MIN_LEARNED_ROWS and check.any()
    if layers == 0 or (layers is None and not worth_trying):
        return Density.onto(base)
    density = Density.onto(base, config.flow, layers or LEARNED_LAYERS)
    gain = descend(
        density.parameters(),
        lambda rows: -density(w[rows]),
        (~check).nonzero()[:, 0],
        check.nonzero()[:, 0],
        learning_rate=20 * config.learning_rate,
        rounds=config.epochs or 20,
        patience=config.patience or 3,
    )
    if layers is None and gain < MIN_GAIN:
        return Density.onto(base)
    return density.requires_grad_(False)
