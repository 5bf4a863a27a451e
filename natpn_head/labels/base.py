"""What every kind of label shares, including labels per token or pixel."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from natpn_head.basics.missing import as_array, is_pandas_na

IGNORE = -100
VOID_PIXEL = 255

Label = str | int | bool | float
Where = Callable[[int], str]


def as_rows(labels: Any, name: str = "labels") -> list[Any]:
    """One plain Python value, list or array per input."""
    if isinstance(labels, Mapping | set):
        raise ValueError(f"{name} must be in input order: pass a list, array, tensor or Series.")
    if isinstance(labels, Tensor):
        labels = _numpy(labels)
    elif hasattr(labels, "to_numpy") or isinstance(labels, np.ndarray):
        labels = as_array(labels)
    if isinstance(labels, np.ndarray):
        labels = np.atleast_1d(labels)
        return list(labels) if labels.ndim > 1 else [plain(x) for x in labels.tolist()]
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        return [plain(labels)]
    return [plain(label) for label in labels]


def _numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()


def plain(label: Any) -> Any:
    """In Python's own types or as an array. A PIL image stays, to keep its palette and format."""
    if type(label) in (str, int, float, bool) or isinstance(label, Image.Image):
        return label
    if is_pandas_na(label):
        return math.nan
    if isinstance(label, Tensor):
        label = _numpy(label)
    if hasattr(label, "__array_interface__"):  # NumPy scalars too
        array = np.asarray(label)
        return array.item() if array.ndim == 0 else array
    return [plain(x) for x in label] if isinstance(label, list | tuple | set) else label


def is_missing(label: Any) -> bool:
    return (
        label is None
        or (isinstance(label, float) and math.isnan(label))
        or (isinstance(label, str) and not label.strip())
        or is_pandas_na(label)
    )


def is_sequence(label: Any) -> bool:
    return isinstance(label, list | np.ndarray)


def _row(index: int) -> str:
    return f"row {index}"


@dataclass(frozen=True)
class Labels(ABC):
    """The label set, or the target's shape. `per_position` labels come per token or pixel."""

    classes: list[Label] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    shape_is_known: bool = False
    per_position: bool = False
    # A kept classifier's own names; they and the indices are accepted beside `classes`.
    own_names: list[Label] | None = None
    # What the source of the fit called class or target 0, 1, …, if it had names for them.
    names: list[str] | None = None

    has_targets: ClassVar[bool] = True
    has_classes: ClassVar[bool] = False
    # Whether a row's numbers are one target together, rather than several.
    is_vector: ClassVar[bool] = False

    def learn(self, rows: list[Any]) -> Self:
        """Checks every row, and returns the labels grown to cover them."""
        if not self.per_position:
            return self._learn(rows, _row)
        values: list[Any] = []
        owners: list[int] = []
        for index, present in enumerate(self._labels_present(rows)):
            values += present
            owners += [index] * len(present)
        if not values:
            raise ValueError("Every position is ignored; label at least some tokens or pixels.")
        return self._learn(values, lambda i: _row(owners[i]))

    def _labels_present(self, rows: list[Any]) -> list[list[Any]]:
        """For each input with labels per position, the labels that occur in it."""
        return [self._distinct(self._positions(row, i)[0]) for i, row in enumerate(rows)]

    def check_known(self, rows: list[Any]) -> None:
        """Raises at the first label that is not valid, or is of another class than ours."""
        flat = self.learn(rows).classes[len(self.classes) :] if self.per_position else rows
        replace(self, per_position=False).encode(flat)

    def only(self, indices: Iterable[int]) -> Self:
        """With only the classes at these indices."""
        return replace(self, classes=[self.classes[index] for index in indices])

    def encode(self, rows: list[Any]) -> Tensor:
        """(rows, ...) targets."""
        return self._encode(rows, _row)

    def encode_positions(self, row: Any, grid: Sequence[int], index: int) -> tuple[Tensor, Tensor]:
        """The targets of one input's labelled positions, and a flat mask of those positions."""
        if len(grid) == 2:
            row = at_cell_centres(np.asarray(row), grid, index)
        return self._encode_labelled(*self._positions(row, index), grid, index)

    def _encode_labelled(
        self, values: Any, labelled: np.ndarray, grid: Sequence[int], index: int
    ) -> tuple[Tensor, Tensor]:
        if len(labelled) != math.prod(grid):
            raise ValueError(
                f"Row {index} has {len(labelled)} labels for {math.prod(grid)} positions. "
                "Give one label per word (or per token, for tokenized inputs)."
            )
        return self._encode(list(values), lambda _: _row(index)), torch.from_numpy(labelled)

    def as_targets(self, predictions: Tensor) -> Tensor:
        """Predictions in the form of targets, to stand in for missing labels."""
        return predictions.to(self.encode([]).dtype)

    def check_fittable(self) -> None:  # noqa: B027 (most label kinds have nothing to add)
        """Raises if no head could be fitted on these labels."""

    def depth(self) -> int:
        """How many dimensions one label has."""
        return 1 if self.is_vector else len(self.shape)

    def looks_per_position(self, rows: list[Any]) -> bool:
        return bool(rows) and is_sequence(rows[0]) and rank_of(rows[0]) >= 2

    def ignored(self, targets: Tensor) -> Tensor:
        """Which entries of `forward`'s labels to leave out."""
        return (targets == IGNORE) | targets.isnan()

    @abstractmethod
    def adopt(self, names: list[Label], rows: list[Any] | None) -> Self:
        """The labels of a kept classifier whose outputs are called `names`."""

    @abstractmethod
    def decode(self, values: Tensor) -> Any:
        """Targets or predictions, in the user's terms."""

    @abstractmethod
    def _learn(self, values: list[Any], where: Where) -> Self: ...

    @abstractmethod
    def _encode(self, values: list[Any], where: Where) -> Tensor: ...

    def _positions(self, row: Any, index: int) -> tuple[Any, np.ndarray]:
        """The labelled positions' values, and a flat mask of them."""
        if not is_sequence(row):
            raise ValueError(
                f"Row {index} has a single label, but this model predicts per token or pixel. "
                'Give one label per position, or attach with pooling="mean".'
            )
        if isinstance(row, list) and rank_of(row) - self.depth() >= 2:
            row = np.asarray(row)
        if isinstance(row, np.ndarray) and row.dtype.kind in "biuf":
            leading = max(row.ndim - self.depth(), 1)
            flat = row.reshape(-1, *row.shape[leading:])
            skip = (flat.astype(float) == IGNORE) | np.isnan(flat)
            if leading == 2 and self.has_classes and self.depth():  # a mask for each label
                skip |= flat.astype(float) == VOID_PIXEL
            labelled = ~skip.any(axis=tuple(range(1, skip.ndim)))
            return flat[labelled], labelled
        values = as_rows(row)
        mask = [is_sequence(x) or not (is_missing(x) or x == IGNORE) for x in values]
        return [x for x, keep in zip(values, mask, strict=True) if keep], np.array(mask, bool)

    def _distinct(self, values: Any) -> list[Any]:
        """One input's labels, without repeats if they are an array, which may be large."""
        if isinstance(values, np.ndarray):
            return as_rows(np.unique(values, axis=0 if values.ndim > 1 else None))
        return list(values)


def rank_of(label: Any) -> int:
    if isinstance(label, np.ndarray):
        return label.ndim
    return 1 + (rank_of(label[0]) if label else 0) if isinstance(label, list) else 0


def at_cell_centres(mask: np.ndarray, grid: Sequence[int], index: int) -> np.ndarray:
    """The mask's values at the centre of each cell of a (rows, columns) grid laid over it."""
    if mask.ndim < 2:
        raise ValueError(f"Row {index} needs a (height, width) mask, not shape {mask.shape}.")
    rows, columns = (
        ((np.arange(cells) + 0.5) * pixels / cells).astype(int)
        for cells, pixels in zip(grid, mask.shape, strict=False)
    )
    return np.asarray(mask[np.ix_(rows, columns)])
