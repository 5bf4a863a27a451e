"""Which inputs are not of the task's world at all."""

import torch
from torch import Generator, Tensor

from natpn_head.data.rows import at_most
from natpn_head.density.clusters import clusters
from natpn_head.density.latent_map import column_scales, directions
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.review.space import nearest

NEIGHBOURS, REFERENCE_ROWS, MAX_KNOWN = 5, 1000, 10_000
# A new class lies about as far from the training rows as those do from the other classes' rows.
FAR_QUANTILE = 0.9
# Of `isolation`. At most a few rows in a thousand of clean texts and pictures lie further out.
STRAY_DEVIATIONS = 4.0


def kinds_of(sample: Sample) -> Tensor:
    """Each remembered row's class; or, where rows have none, its cluster."""
    if sample.classes:
        return sample.strata
    points = _unwhitened(sample, sample.table.latent)
    return clusters(points, Generator().manual_seed(0), min(max(len(points) // 20, 2), 16))


def far_and_lone(sample: Sample, latent: Tensor) -> tuple[Tensor, Tensor]:
    """Masks of the items that lie further out than a new class would, and of the lone ones among them."""
    some = at_most(len(sample.table), MAX_KNOWN)
    known, kinds = _unwhitened(sample, sample.table.latent[some]), kinds_of(sample)[some]
    k = min(NEIGHBOURS, len(kinds) - int(kinds.bincount().max()))
    if not k:
        return (torch.zeros(len(latent), dtype=torch.bool),) * 2
    own, points = at_most(len(known), REFERENCE_ROWS), _unwhitened(sample, latent)
    limit = nearest(known[own], known, k, (kinds[own], kinds))[0].mean(1).quantile(FAR_QUANTILE)
    is_far = nearest(points, known, k)[0].mean(1) > limit
    far = points[is_far]
    to_others = nearest(far, far[at_most(len(far), MAX_KNOWN)], NEIGHBOURS)[0][:, 1:].mean(1)
    return is_far, is_far.masked_scatter(is_far, ~(to_others < limit))


def is_like_a_stray(sample: Sample, latent: Tensor) -> Tensor:
    """Whether a known stray is nearer to each input than any training row is."""
    if sample.strays is None:
        return torch.zeros(len(latent), dtype=torch.bool)
    points = _unwhitened(sample, latent)
    to_strays, to_rows = (
        nearest(points, _unwhitened(sample, rows.latent), 1)[0][:, 0]
        for rows in (sample.strays, sample.table)
    )
    return to_strays < to_rows


def isolation(sample: Sample, latent: Tensor, keys: Tensor) -> Tensor:
    """How far each latent is from its nearest others, in robust deviations. Equal `keys` do not count."""
    points, some = _unwhitened(sample, latent), at_most(len(latent), MAX_KNOWN)
    gaps = nearest(points, points[some], NEIGHBOURS, (keys, keys[some]))[0][:, -1]
    gaps = gaps.nan_to_num(posinf=0)
    # In a table's few dimensions the gaps have a long tail, which a log takes away.
    gaps = gaps if sample.is_embedding() else (gaps + gaps.median() + 1e-9).log()
    middle, high = gaps[some].quantile(torch.tensor([0.5, 0.69]))
    return torch.div(gaps - middle, (2 * (high - middle)).clamp(min=0.01))


def _unwhitened(sample: Sample, latent: Tensor) -> Tensor:
    """Latents as directions, or as standardised columns. Whitening would hide what junk lacks."""
    if sample.is_embedding():
        return directions(latent)
    return (latent - sample.table.latent.mean(0)) / column_scales(sample.table.latent)
