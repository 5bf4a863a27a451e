"""Lines users' labels up with what was read."""

import math

import torch
from torch import Tensor

from natpn_head.data.rows import join_padded
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Batch
from natpn_head.labels import Labels, as_rows


class Targets:
    def __init__(self, labels: Labels, source: Source) -> None:
        self._labels = labels
        is_known = source.labels is not None and not labels.per_position
        self._all = labels.encode(source.labels or []) if is_known else None

    def of(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """(B, *grid, ...) targets, and a (B, *grid) mask of those that are labelled."""
        mask = batch.reading.mask
        if (mask is not None) != self._labels.per_position:
            raise ValueError(
                f"The features have shape {tuple(batch.reading.latent.shape[1:])} per row, but "
                f"the labels come {'per position' if mask is None else 'one per row'}. Give "
                "(rows, width) features with one label each, or (rows, positions, width) "
                "features with one label per position."
            )
        if mask is None:
            known = self._all
            targets = (
                self._labels.encode(as_rows(batch.labels))
                if known is None
                else known[batch.indices]
            )
            return targets, torch.ones(len(targets), dtype=torch.bool)
        mask = mask.cpu()
        each = [self._per_position(batch, place, mask[place]) for place in range(len(mask))]
        targets, labelled = (
            join_padded([x[None] for x in column]) for column in zip(*each, strict=True)
        )
        return targets, labelled & mask

    def _per_position(self, batch: Batch, place: int, mask: Tensor) -> tuple[Tensor, Tensor]:
        (row,) = as_rows([batch.labels[place]])
        grid = list(mask.shape)
        if batch.lengths is not None:
            grid = [batch.lengths[place]]
        elif mask.ndim == 2:
            grid = [int(mask.any(1).sum()), int(mask.any(0).sum())]
        if batch.truncated and batch.truncated[place]:
            row = row[: grid[0]]
        found, labelled = self._labels.encode_positions(row, grid, batch.indices[place])
        targets = found.new_zeros(math.prod(grid), *found.shape[1:])
        targets[labelled] = found
        return targets.unflatten(0, grid), labelled.view(grid)
