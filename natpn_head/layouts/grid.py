"""The layout in which each cell of the latent's grid is an item: pixels, or a sound's frames."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_head.adapter import Adapter, Encoded
from natpn_head.basics.notices import warn
from natpn_head.data.placements import STRETCHED, Placement
from natpn_head.data.rows import Arranged, Batch, Inputs, Items, Outputs, Reading, join_padded
from natpn_head.data.source import Source
from natpn_head.families import Family
from natpn_head.labels import Labels
from natpn_head.labels.base import IGNORE, VOID_PIXEL, Where
from natpn_head.labels.masks import Mask, labels_of_masks
from natpn_head.layouts.base import Layout

# Each pixel takes its four cells' estimates, which for many classes are large.
PIXELS_AT_ONCE = 2**16


class Grid(Layout):
    """A location indexes the latent's positions. A mask labels each cell by its centre."""

    name = "grid"
    read_padded = Layout.read

    def check_inputs(self, adapter: Adapter, source: Source) -> None:
        for item, label in itertools.islice(source, 1):
            placement = None if label is None else adapter.placement_of(item, True)
            if placement is not None and placement.affine != STRETCHED:
                warn(
                    "This processor crops, pads or turns a picture, but its mask is only resized, "
                    "so the two may not line up. Unless your masks had the same done to them, use "
                    "a processor that resizes the whole picture."
                )

    def notes_on(self, adapter: Adapter, item: Any) -> Placement | None:
        return adapter.placement_of(item, True)

    def split(self, reading: Reading, rows: Sequence[Encoded], inputs: Inputs) -> Batch:
        batch, notes = split_positions(reading, rows, inputs), [row.notes for row in rows]
        if reading.latent.ndim != 4 or not notes or None in notes:
            return batch
        placements = torch.stack([own.packed(reading.latent.shape[1:3]) for own in notes])
        return batch._replace(inputs=replace(batch.inputs, placements=placements))

    def item_labels(self, known: Labels, rows: list[Any]) -> tuple[list[Any], Where]:
        masks = [row for row in rows if isinstance(row, Mask)]
        found = iter(labels_of_masks(masks, known.classes, can_grow=known.own_names is None))
        return super().item_labels(known, [next(found) if isinstance(x, Mask) else x for x in rows])

    def label_at_size(self, known: Labels, label: Any, extent: list[int], index: int) -> Any:
        pixels = label.pixels if isinstance(label, Mask) else label
        if len(extent) == 2:
            if (pixels := np.asarray(pixels)).ndim < 2:
                raise ValueError(
                    f"Row {index} needs a (height, width) mask, not shape {pixels.shape}."
                )
            pixels = pixels[np.ix_(*map(_cell_centres, extent, pixels.shape))]
        if not isinstance(label, Mask):
            return pixels
        names = label.labels(known.classes)
        return [names[cell] for cell in pixels.ravel().tolist()]

    def padded_labels(self, labels: Tensor, shape: Sequence[int], classes: int) -> Tensor:
        if len(shape) != 3 or labels.ndim < 3:
            return labels
        labels = labels[:, _cell_centres(shape[1], labels.shape[1])]
        labels = labels[:, :, _cell_centres(shape[2], labels.shape[2])]
        has_void = 0 < classes <= VOID_PIXEL
        return torch.where(labels == VOID_PIXEL, IGNORE, labels.long()) if has_void else labels


def split_positions(reading: Reading, rows: Sequence[Encoded], inputs: Inputs) -> Batch:
    """An item for each real position of a reading, or for each of its rows' `positions`."""
    if reading.mask is None:
        raise ValueError(Layout.rank_advice)
    logits = [None] * len(rows) if reading.logits is None else reading.logits
    wanted = (row.positions_for(own) for row, own in zip(rows, logits, strict=False))
    tokens, mask = [own for own in wanted if own is not None], reading.mask.cpu()
    if tokens:
        table = join_padded([own[None].cpu() + 1 for own in tokens]) - 1
        found, extents = (table >= 0).nonzero(), torch.tensor([[len(own)] for own in tokens])
        where: Any = (found[:, 0], table[table >= 0])
    else:
        found, extents = mask.nonzero(), torch.tensor(mask.shape[1:]).repeat(len(mask), 1)
        where = found.unbind(1)
        if mask.ndim > 2:  # a picture's padding has no labels
            owners = found[:, :1].expand_as(found[:, 1:])
            extents = (0 * extents).scatter_reduce(0, owners, found[:, 1:] + 1, "amax")
    read = Reading(latent=reading.latent, logits=reading.logits).take(where)
    items = Items(**read.tensors(), owners=found[:, 0], locations=found[:, 1:])
    return Batch(replace(inputs, extents=extents), [], items)


def per_pixel(picture: Arranged, family: Family) -> Arranged:
    """One picture's outputs at each of its pixels, interpolated between the cells of its grid."""
    assert picture.placements is not None
    placement, grid = Placement.unpacked(picture.placements)
    estimate, log_evidence = picture.estimate[grid].flatten(0, 1), picture.log_evidence[grid]
    cells, weights, is_seen = placement.neighbours(*log_evidence.shape)
    parts = []
    for near, shares in zip(
        *(x.flatten(1).split(PIXELS_AT_ONCE, 1) for x in (cells, weights)), strict=True
    ):
        log_shares = shares.log().view(*shares.shape, *[1] * (estimate.ndim - 1))
        pooled = family.pool(estimate[near], log_shares.to(log_evidence))
        own = (log_evidence.flatten()[near] * shares).sum(0)
        parts.append(Outputs(estimate=pooled, log_evidence=own, value=family.value(pooled, own)))
    pixels = Outputs.join(parts).map(lambda x: torch.unflatten(x, 0, (1, *is_seen.shape)))
    return Arranged(**pixels.tensors(), mask=is_seen[None], truncated=picture.truncated[None])


def _cell_centres(cells: int, pixels: int) -> list[int]:
    """Along one axis, the pixel at the centre of each cell."""
    return [(2 * cell + 1) * pixels // (2 * cells) for cell in range(cells)]
