"""The layout in which each input is one item."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from natpn_head.adapter import Encoded
from natpn_head.data.rows import Batch, Inputs, Items, Reading
from natpn_head.data.source import Source
from natpn_head.labels import ClassLabels, Labels, as_rows
from natpn_head.labels.base import Where, in_row
from natpn_head.layouts.base import Layout, Targets


class WholeInputs(Layout):
    """An input has one pooled latent and one label. Its item has no location."""

    name = "whole"
    per_position = False
    feature_axes = 0
    one_class_advice = (
        'Add rows of another class; or, if these are all good examples, use task="anomaly".'
    )
    read_padded = Layout.read

    def count_items(self, source: Source) -> int:
        return source.count()

    def split(self, reading: Reading, rows: Sequence[Encoded], inputs: Inputs) -> Batch:
        return Batch(inputs, [], Items(**reading.tensors(), owners=torch.arange(len(inputs))))

    def item_labels(self, known: Labels, rows: list[Any]) -> tuple[list[Any], Where]:
        return rows, in_row

    def classes_of_inputs(self, known: Labels, rows: list[Any]) -> Tensor:
        if isinstance(known, ClassLabels) and not known.depth():
            return known.indices_of(rows)
        return super().classes_of_inputs(known, rows)

    def targets(self, known: Labels, source: Source) -> Targets:
        # All at once where possible, since a few rows of 0 and 1 could be lists or a matrix.
        encoded = None if source.labels is None else known.encode(source.labels)

        def of(batch: Batch) -> tuple[Tensor, Tensor]:
            if batch.items.locations is not None or batch.items.mask is not None:
                raise ValueError(self.rank_advice)
            indices = batch.inputs.indices
            own = known.encode(as_rows(batch.labels)) if encoded is None else encoded[indices]
            return own, torch.ones(len(own), dtype=torch.bool)

        return of

    def ignored(self, known: Labels, labels: Tensor) -> Tensor:
        return known.ignored(labels)
