"""Fits the banks: the centres, made of training rows, that new inputs are compared with."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn import functional

from natpn_head.basics.precision import doubled, has_float64
from natpn_head.density.bank import Bank, Whitener, kernels_between, side_by_side, stacked_views
from natpn_head.density.clusters import clusters
from natpn_head.density.latent_map import column_scales, directions, leading_directions
from natpn_head.density.moments import group_means, tame_deviation
from natpn_head.fitting.gathering.sample import Sample, ranks_within
from natpn_head.fitting.splitting.folds import Folds

# (directions that are whitened, how far their variances move towards the mean variance)
EMBEDDING, TABLE = (64, 0.7), (256, 0.05)
MAX_WHITENING_ROWS = 4000
FEWEST_CENTRES, CENTRES_PER_CLASS, MOST_CENTRES = 512, 20, 1024
# Rows, and numbers in their views, past which a bank takes an even share of each class.
MAX_ROWS, MAX_NUMBERS = 20_000, 2**26
# Of the rows' mean squared length, and the least deviation of a log distance.
DISTANCE_FLOOR, MIN_DEVIATION = 1e-3, 0.02
RIDGE = 0.05
# A view's share is this power of how well it parts the classes; the latent's is raised a little.
SEPARATION_POWER, LATENT_FAVOUR = 4.0, 1.5


@dataclass(frozen=True)
class Fitted:
    """A bank, and the indices of the rows that it saw."""

    bank: Bank
    rows: Tensor


def fit_banks(
    sample: Sample,
    folds: Folds,
    masks: list[Tensor],
    classes: Tensor | None,
    random: Generator,
    latent_share: float | None,
    most_centres: int = MOST_CENTRES,
) -> tuple[list[Fitted], Tensor]:
    """Fits one bank on each mask of rows, and gives them with the weight of each view.

    A view is one layer's output. The folds' masks come first, and their held-out rows set the
    weights: a view counts more the better it parts the classes, unless `latent_share` fixes the
    last one's share.
    """
    table, groups = sample.table, 0 * sample.strata if classes is None else classes

    def views_of(rows: Tensor) -> Tensor:
        layers = None if table.layers is None else table.layers[rows]
        return stacked_views(table.latent[rows], layers)

    most = min(MAX_ROWS, MAX_NUMBERS // views_of(torch.arange(1)).numel())
    chosen = [_even_share(sample, groups, mask, most, random) for mask in masks]
    # The same number of rows to a centre in every bank: a mean of more rows is nearer to all inputs.
    centres = min(max(CENTRES_PER_CLASS * (int(groups.max()) + 1), FEWEST_CENTRES), most_centres)
    share, unit = centres / max(len(rows) for rows, _ in chosen), sample.is_embedding()
    rank, shrinkage = EMBEDDING if unit else TABLE
    # A table with few rows to a column needs as much as an embedding.
    whitening = rank, min(max(shrinkage, table.latent.shape[1] / len(table)), EMBEDDING[1])
    placed = [
        _place(views_of(rows), groups[rows], share, unit, whitening, random) for rows, _ in chosen
    ]

    # How far each view puts a held-out row from the centres, and from those of other classes.
    near, hidden = [], []
    for fold, (bank, owners) in enumerate(placed[: max(folds.count, 1)]):
        for rows in folds.scored_by(fold).split(1024):
            distances = bank.distances(bank.whitener(views_of(rows)))[1]
            near.append(bank.log_distances(distances))
            is_own = groups[rows, None].to(distances.device) == owners.to(distances.device)
            hidden.append(bank.log_distances(distances.masked_fill(is_own, 1e30)))
    logs = torch.cat(near)
    deviations = tame_deviation(logs).clamp(min=MIN_DEVIATION + 1 / len(logs))
    shares = torch.ones_like(deviations)
    # A kept classifier's latent was trained to part its classes, so that shows nothing.
    if classes is not None and table.logits is None:
        separation = ((torch.cat(hidden) - logs).clamp(max=5).mean(0) / deviations).clamp(min=1e-3)
        shares = (separation / separation.max()) ** SEPARATION_POWER
    if latent_share is None:
        shares[-1] *= LATENT_FAVOUR
    else:
        shares[-1] *= latent_share / (1 - latent_share) * max(len(shares) - 1, 1)
    shares /= shares.sum()
    scale = shares.sqrt() / logs.median(0).values.exp()

    banks = []
    for (bank, _), (rows, weights) in zip(placed, chosen, strict=True):
        bank = _rescaled(bank, scale, logs.mean(0), deviations)
        if classes is not None and sample.classes <= MOST_CENTRES:
            wanted = functional.one_hot(classes[rows], sample.classes)
            bank = bank.replace(votes=_votes(bank, views_of(rows), wanted, weights).to(logs))
        banks.append(Fitted(bank, rows))
    return banks, shares


def _even_share(
    sample: Sample, groups: Tensor, mask: Tensor, most: int, random: Generator
) -> tuple[Tensor, Tensor]:
    """At most `most` of the masked rows, shared evenly among the groups, and each one's weight."""
    rows = mask.nonzero()[:, 0]
    weights, own = sample.row_weights()[rows], groups[rows]
    if len(rows) <= most:
        return rows, weights
    ranks = ranks_within(own, torch.rand(len(rows), generator=random, dtype=torch.float64))
    kept = ranks < (ranks.bincount().cumsum(0) <= most).sum().clamp(min=3)
    weights = (weights * (own.bincount() / own[kept].bincount())[own])[kept]
    return rows[kept], weights / weights.mean()


def _place(
    views: Tensor,
    groups: Tensor,
    share: float,
    unit: bool,
    whitening: tuple[int, float],
    random: Generator,
) -> tuple[Bank, Tensor]:
    """Makes a bank whose centres are the rows, or if `share` is under 1, so many k-means centres.

    Also gives each centre's group.
    """
    whitener = whitener_of(views, groups, unit, *whitening, random)
    w, counts = whitener(views), groups.bincount()
    sizes = (w * w).sum(-1).mean(1, keepdim=True).clamp(min=1e-12)
    centres, owners = w, groups
    if share < 1:
        joined, cells, count = side_by_side(w / sizes.sqrt()[..., None]), 0 * groups, 0
        # By the root, so that a rare class keeps several centres.
        quotas = (share * len(groups) * counts.sqrt() / counts.sqrt().sum()).round().clamp(min=1)
        members = groups.argsort(stable=True).split(counts.tolist())
        for rows, quota in zip(members, quotas.long().tolist(), strict=True):
            if len(rows):
                cells[rows] = count + clusters(joined[rows], random, quota, rounds=2).cpu()
                count = int(cells[rows].max()) + 1
        if count < len(groups):  # else the rows keep their order, on which `_votes` relies
            centres = torch.stack([group_means(view, cells, count) for view in w])
            owners = groups.new_zeros(count).scatter_(0, cells, groups)
    squares, ones = (centres * centres).sum(-1)[:, None], w.new_ones(len(w))
    return Bank(whitener, centres, squares, DISTANCE_FLOOR * sizes, 0 * ones, ones), owners


def whitener_of(
    views: Tensor, groups: Tensor, unit: bool, rank: int, shrinkage: float, random: Generator
) -> Whitener:
    """Fits, for each view, a shrunk whitening of the leading directions of the spread within groups."""
    scales = None if unit else torch.stack([column_scales(view) for view in views])[:, None]
    centre = (directions(views) if unit else views).mean(1, keepdim=True)
    some = torch.randperm(len(groups), generator=random)[:MAX_WHITENING_ROWS]
    axes, gains = [], []
    for index, view in enumerate(views):
        a = directions(view) if scales is None else (view - centre[index]) / scales[index]
        residuals = a[some] - group_means(a, groups, int(groups.max()) + 1)[groups[some]]
        singular, leading = leading_directions(residuals, rank + 8, random, rounds=2)
        width = view.any(0).sum().clamp(min=1)  # without the padding
        # Against the whole spread too, lest rounding be magnified where classes are single points.
        mean = torch.maximum(residuals.square().sum(), 1e-4 * (a[some] - a.mean(0)).square().sum())
        relative = singular[:rank].square() / (mean / width + 1e-20)
        axes.append(leading[:rank].T)
        gains.append((shrinkage / ((1 - shrinkage) * relative + shrinkage)).sqrt()[None] - 1)
    return Whitener(
        centre, scales, torch.stack(axes), torch.stack(gains), views.new_ones(len(views), 1, 1)
    )


def _rescaled(bank: Bank, scale: Tensor, typical: Tensor, deviations: Tensor) -> Bank:
    """The bank with each view's squared distances multiplied by its entry in `scale`."""
    factors = scale.sqrt()[:, None, None]
    centres, squares = bank.centres * factors, bank.squares * factors.square()
    whitener, floors = bank.whitener.replace(factors=factors), bank.floors * scale[:, None]
    return Bank(whitener, centres, squares, floors, typical + scale.log(), deviations)


def _votes(bank: Bank, views: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """The coefficients of a kernel ridge regression from the centres' kernels to `wanted` (Nyström)."""
    centres = side_by_side(bank.centres)
    among = doubled(kernels_between(centres, centres, bank.is_embedding))
    eye = torch.eye(len(centres), device=among.device)
    if len(centres) == len(wanted) and (weights == 1).all():
        votes = torch.linalg.solve(among + RIDGE * eye, wanted.to(among))
    else:
        rows = kernels_between(side_by_side(bank.whitener(views)), centres, bank.is_embedding)
        votes = least_squares(rows, wanted, weights, RIDGE * among + 1e-5 * eye)
    return torch.as_tensor(votes).float().contiguous()


def least_squares(rows: Tensor, wanted: Tensor, weights: Tensor, penalty: Tensor) -> Tensor:
    """The float64 x that minimises Σ weight · ‖row · x − wanted‖² + xᵀ · penalty · x.

    The normal equations need float64. A device without it multiplies the rows in the basis where
    the penalty is the identity, for there float32 is enough.
    """
    basis = None
    if not has_float64(rows.device):
        lower, failed = torch.linalg.cholesky_ex(penalty)
        if not failed:
            penalty = torch.eye(len(lower), dtype=lower.dtype)
            basis = torch.linalg.solve_triangular(lower.T, penalty, upper=True).float()
    rows = doubled(rows) if basis is None else rows @ basis.to(rows)
    weighted = rows.T * weights.to(rows.device)
    solved: Tensor = torch.linalg.solve(
        doubled(weighted @ rows) + penalty, doubled(weighted @ wanted.to(rows))
    )
    return solved if basis is None else basis.double() @ solved
