"""What every layout does, written for inputs that have a row of items with one label each."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from natpn_head.adapter import Adapter, Encoded
from natpn_head.data.rows import Arranged, Batch, Inputs, Items, Reading, Scored, Scores
from natpn_head.data.source import Source
from natpn_head.labels import Labels, as_rows
from natpn_head.labels.base import IGNORE, VOID_PIXEL, Where, is_missing, is_sequence, rank_of

# From a batch to its items' targets, and a mask of those that are labelled. Answers
# have their `Scores.part_targets` as a third.
Targets = Callable[[Batch], tuple[Tensor, ...]]


class Layout(ABC):
    """A kind of item. It splits readings into items, gives each its label, and joins them again.

    A subclass needs a `name` and `split`. It holds no state, and is saved by that name.
    """

    name: ClassVar[str]
    # Whether the adapter is asked for a latent at each token or pixel, and not for a pooled one.
    per_position: ClassVar[bool] = True
    # Whether the adapter is also asked for a picture's patches.
    reads_patches: ClassVar[bool] = False
    # How many axes of positions the features of an exported or served head have.
    feature_axes: ClassVar[int] = 1
    # How errors end: where the labels have only one class, and where the features have another rank.
    one_class_advice = (
        "Label another class too. −100 is ignored, and so is 255 beside small class numbers."
    )
    rank_advice = (
        "The features and the labels do not both come per position. Give (rows, width) features "
        "with one label each, or (rows, positions, width) features with one label per position."
    )

    def check_inputs(self, adapter: Adapter, source: Source) -> None:  # noqa: B027 (optional)
        """Raises or warns, before a fit runs the backbone, where the inputs will not do."""

    def count_items(self, source: Source) -> int | None:
        """How many items the inputs have, if that shows without the backbone."""
        return None if source.count() else 0

    def encode(self, adapter: Adapter, inputs: Sequence[Any]) -> list[Encoded]:
        """Preprocesses inputs, and gives each row its `notes`."""
        pairs = zip(adapter.encode(inputs, self.per_position), inputs, strict=True)
        notes = ((row, self.notes_on(adapter, item)) for row, item in pairs)
        return [row if own is None else replace(row, notes=own) for row, own in notes]

    def notes_on(self, adapter: Adapter, item: Any) -> Any:
        """What `split` needs to know of a raw input."""
        return None

    def prepare(self, adapter: Adapter, example: Encoded) -> None:
        adapter.prepare(example, self.per_position)

    def read(self, adapter: Adapter, batch: Mapping[str, Any], statistics: bool) -> Reading:
        """Runs the backbone. Only a pooled latent has the shift signal's `statistics`."""
        return adapter.read(batch, self.per_position, statistics and not self.per_position)

    def read_padded(self, adapter: Adapter, batch: Mapping[str, Any], statistics: bool) -> Reading:
        """A latent for each item from the backbone's arguments alone, for `forward` and export."""
        raise ValueError(
            f"The layout {self.name!r} finds its items in the raw inputs, so forward and "
            "export_onnx do not apply. Use fit and predict."
        )

    @abstractmethod
    def split(self, reading: Reading, rows: Sequence[Encoded], inputs: Inputs) -> Batch:
        """The items of a batch, sorted by owner, and `inputs` with their `extents`. No labels."""

    def no_items(self, blank: Reading) -> Batch:
        """An empty batch, around a reading without rows."""
        nothing, axes = torch.zeros(0, dtype=torch.long), torch.zeros(0, 1, dtype=torch.long)
        places = axes if self.per_position else None
        inputs = Inputs(indices=nothing, keys=nothing, truncated=nothing.bool(), extents=places)
        items = Items(**blank.tensors(), owners=nothing, locations=places)
        return Batch(inputs, [], items)

    def find_labels(
        self, source: Source, given: Any, known: Labels, learns: bool = True
    ) -> list[Any] | None:
        """Each input's label, from `given` or from the inputs; None if there are none."""
        return source.find_labels(given, known, learns, takes_masks=self.per_position)

    def has_known_labels(self, source: Source, given: Any, known: Labels) -> bool:
        """Whether there are labels. Raises, before the backbone runs, at any that is not known."""
        if rows := self.find_labels(source, given, known, learns=False):
            known.encode(*self.item_labels(known, rows))
        return bool(rows)

    def item_labels(self, known: Labels, rows: list[Any]) -> tuple[list[Any], Where]:
        """The labels that occur among the items, and what names each one's row in an error."""
        values: list[Any] = []
        owners: list[int] = []
        for index, row in enumerate(rows):
            present = _labelled_positions(known, row, index)[0]
            if isinstance(present, np.ndarray):  # it may be large, so repeats are left out
                present = as_rows(np.unique(present, axis=0 if present.ndim > 1 else None))
            values += present
            owners += [index] * len(present)
        if not values:
            raise ValueError("Every position is ignored; label at least some tokens or pixels.")
        return values, lambda place: f"row {owners[place]}"

    def classes_of_inputs(self, known: Labels, rows: list[Any]) -> Tensor:
        """Each input's class, where it has just one: −1 if that is not known. Otherwise all 0."""
        return torch.zeros(len(rows), dtype=torch.long)

    def targets(self, known: Labels, source: Source) -> Targets:
        """What lines the labels of this source's batches up with their items."""

        def of(batch: Batch) -> tuple[Tensor, Tensor]:
            inputs, items = batch.inputs, batch.items
            if items.locations is None:
                raise ValueError(self.rank_advice)
            own = items.locations.split(items.owners.bincount(minlength=len(inputs)).tolist())
            labels = enumerate(as_rows(batch.labels))
            each = [self._aligned(known, label, inputs.take(i), own[i]) for i, label in labels]
            return torch.cat([x for x, _ in each]), torch.cat([x for _, x in each])

        return of

    def label_at_size(self, known: Labels, label: Any, extent: list[int], index: int) -> Any:
        """One input's label, brought to one entry per location."""
        return label

    def padded_labels(self, labels: Tensor, shape: Sequence[int], classes: int) -> Tensor:
        """The labels of `forward`, brought to the latents' leading `shape`."""
        return labels

    def ignored(self, known: Labels, labels: Tensor) -> Tensor:
        """Which entries of `forward`'s labels to leave out."""
        return known.ignored(labels) | (labels == IGNORE)

    def show(self, shown: Any, location: Any) -> Any:
        """The text or picture of an item, given that of its input."""
        return shown

    def spread(self, values: Tensor, items: Items | Scores, inputs: Inputs) -> Tensor:
        """(items, ...) values as (inputs, *locations, ...), with zeros where there is no item."""
        if items.locations is None or inputs.extents is None:
            return values
        size = inputs.extents.amax(0).tolist() if len(inputs) else [1]
        padded = values.new_zeros(len(inputs), *size, *values.shape[1:])
        return padded.index_put_((items.owners, *items.locations.T), values)

    def arrange(self, scored: Scored) -> Arranged:
        """Puts scored items back into their inputs."""
        inputs, items = scored
        own = items.outputs()
        if items.locations is not None:
            own["mask"] = torch.ones(len(items), dtype=torch.bool)
        own = {name: self.spread(values, items, inputs) for name, values in own.items()}
        return Arranged(**own, truncated=inputs.truncated, placements=inputs.placements)

    def _aligned(
        self, known: Labels, label: Any, one: Inputs, locations: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The targets of one input's items, and a mask of those that are labelled."""
        assert one.extents is not None
        extent, index = one.extents.tolist(), int(one.indices)
        label = label[: extent[0]] if one.truncated else label
        label = self.label_at_size(known, label, extent, index)
        values, is_given = _labelled_positions(known, label, index)
        if len(is_given) != math.prod(extent):
            raise ValueError(
                f"Row {index} has {len(is_given)} labels for {math.prod(extent)} positions. "
                "Give one label per word (or per token, for tokenized inputs)."
            )
        found = known.encode(list(values), lambda _: f"row {index}")
        labelled = torch.tensor(is_given)
        targets = found.new_zeros(len(labelled), *found.shape[1:]).index_put_((labelled,), found)
        return targets.unflatten(0, extent)[*locations.T], labelled.view(extent)[*locations.T]


def unpadded(nested: list[Any], mask: np.ndarray | None) -> list[Any]:
    """Nested lists with one entry per input, without the positions where `mask` is false."""

    def real(own: list[Any], marks: np.ndarray) -> list[Any]:
        pairs = [(item, inner) for item, inner in zip(own, marks, strict=True) if inner.any()]
        return [item if marks.ndim == 1 else real(item, inner) for item, inner in pairs]

    return nested if mask is None else list(map(real, nested, mask))


def plain_locations(locations: Tensor | None, count: int) -> list[Any]:
    """Locations as users see them: an index, a tuple for several axes, or None."""
    rows = [[-1]] * count if locations is None else locations.tolist()
    return [None if row[0] < 0 else row[0] if len(row) == 1 else tuple(row) for row in rows]


def _labelled_positions(known: Labels, row: Any, index: int) -> tuple[Any, np.ndarray]:
    """The values at one input's labelled positions, and a flat mask of those positions."""
    if not is_sequence(row):
        raise ValueError(
            f"Row {index} has a single label, but this model predicts per token or pixel. "
            'Give one label per position, or attach with pooling="mean".'
        )
    if isinstance(row, list) and rank_of(row) - known.depth() >= 2:
        row = np.asarray(row)
    if isinstance(row, np.ndarray) and row.dtype.kind in "biuf":
        leading = max(row.ndim - known.depth(), 1)
        flat = row.reshape(-1, *row.shape[leading:])
        skip = (flat.astype(float) == IGNORE) | np.isnan(flat)
        if leading == 2 and known.has_classes and known.depth():  # a mask for each label
            skip |= flat.astype(float) == VOID_PIXEL
        labelled = ~skip.any(axis=tuple(range(1, skip.ndim)))
        return flat[labelled], labelled
    values = as_rows(row)
    mask = [is_sequence(x) or not (is_missing(x) or x == IGNORE) for x in values]
    return [x for x, keep in zip(values, mask, strict=True) if keep], np.array(mask, bool)
