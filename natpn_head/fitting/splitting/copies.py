"""Finds copies and near copies among the rows, so that they can stay in one fold.

Scored beside its own copy, a row looks far more familiar than a new input will.
"""

from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from natpn_head.density.latent_map import column_scales, directions
from natpn_head.fitting.gathering.sample import Sample

# Rows whose random projections agree to this many deviations are copies, up to rounding.
RESOLUTION = 1e-3
# A row's nearest rows are its near copies if they are this much nearer than the next of its class.
GAP = 0.5
MOST_COPIES, BLOCK_ROWS, PROJECTED_WIDTH = 20, 2048, 128


def copy_links(sample: Sample, random: Generator) -> list[Tensor]:
    """Two (N,) labellings of the rows. Copies agree in the first, and near copies in the second."""
    latent = sample.table.latent
    points = directions(latent) if sample.is_embedding() else latent / column_scales(latent)
    points = points - points.mean(0)
    if points.shape[1] > PROJECTED_WIDTH:
        points = points @ torch.randn(points.shape[1], PROJECTED_WIDTH, generator=random).to(points)
    first = torch.arange(len(points))
    for rows in sample.strata.argsort(stable=True).split(sample.strata.bincount().tolist()):
        for block in _blocks(points, rows, random):
            first[block] = block[_first_near_copy(points[block])]
    return [_cells(latent, random), first]


def _blocks(points: Tensor, rows: Tensor, random: Generator) -> Iterator[Tensor]:
    """Yields blocks of rows that are small enough to compare in pairs.

    It halves them along random directions, which seldom parts two that are close.
    """
    if len(rows) > BLOCK_ROWS:
        direction = torch.randn(points.shape[1], generator=random).to(points)
        for half in rows[(points[rows] @ direction).cpu().argsort()].chunk(2):
            yield from _blocks(points, half, random)
    elif len(rows) > 2:
        yield rows


def _first_near_copy(points: Tensor) -> Tensor:
    """For each row, the least index among itself and its near copies."""
    distances = torch.cdist(points, points).fill_diagonal_(0)
    # In a small class a gap may part its modes, so copies are at most half of it.
    nearest = distances.topk(min(MOST_COPIES, len(points) // 2) + 1, largest=False)
    near, which = nearest.values.cpu(), nearest.indices.cpu()
    is_gap = near[:, :-1] < GAP * near[:, 1:]
    inside = is_gap.flip(1).cummax(1).values.flip(1)
    own = torch.arange(len(points))[:, None]
    return torch.where(inside, which[:, :-1], own).amin(1)


def _cells(latent: Tensor, random: Generator) -> Tensor:
    """A hash of each row's cell in a fine random grid, which copies share despite rounding."""
    axes = torch.randn(latent.shape[1], 6, generator=random).to(latent)
    projected = ((latent - latent.mean(0)) @ (axes / column_scales(latent)[:, None])).cpu()
    spread = (projected - projected.median(0).values).abs().median(0).values
    spread = torch.maximum(spread, 1e-3 * projected.abs().mean(0)).clamp(min=1e-30)
    cells = (projected / (RESOLUTION * spread)).round().long()
    return (cells * torch.randint(2**40, (6,), generator=random)).sum(1)
