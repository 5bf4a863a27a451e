"""What every kind of label shares. A label here is one item's; layouts line them up with items."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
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
    """A label in Python's own types, or as an array. A PIL image stays, to keep its palette and format."""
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


def in_row(index: int) -> str:
    """How an error names the label at this index, where each input has one."""
    return f"row {index}"


@dataclass(frozen=True)
class Labels(ABC):
    """The label set, or the target's shape, and the way between users' labels and tensors."""

    classes: list[Label] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    shape_is_known: bool = False
    # A kept classifier's own names; they and the indices are accepted beside `classes`.
    own_names: list[Label] | None = None
    # What the source of the fit called class or target 0, 1, …, if it had names for them.
    names: list[str] | None = None
    # Of ordered classes, from low to high. It may have some that no row has yet.
    order: list[Label] | None = None

    has_classes: ClassVar[bool] = False
    # Whether a fit can do without them, as the backbone has predictions of its own.
    are_optional: ClassVar[bool] = False
    # Whether a row's numbers are one target together, rather than several.
    is_vector: ClassVar[bool] = False

    def only(self, indices: Iterable[int]) -> Self:
        """The label set with only the classes at these indices."""
        return self.with_classes([self.classes[index] for index in indices])

    def with_classes(self, classes: list[Label]) -> Self:
        return replace(self, classes=classes)

    def in_order(self, order: list[Label] | None) -> Self:
        """The label set with this order of its classes, if they are of a kind that has one."""
        return self

    def renamed(self, names: list[Label]) -> Self:
        """The label set with a new name for each class. Two of one name become one."""
        # A data set's names for the old numbers would now point at other classes.
        return replace(self, classes=list(dict.fromkeys(names)), names=None)

    def as_targets(self, predictions: Tensor) -> Tensor:
        """Predictions in the form of targets, to stand in for missing labels."""
        return predictions.to(self.encode([]).dtype)

    def check_fittable(self, advice: str) -> None:  # noqa: B027 (most have nothing to add)
        """Raises if no head could be fitted on these labels. `advice` is for a single class."""

    def depth(self) -> int:
        """How many dimensions one label has."""
        return 1 if self.is_vector else len(self.shape)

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
    def learn(self, values: list[Any], where: Where = in_row) -> Self:
        """Checks every label, and returns the label set grown to cover them."""

    @abstractmethod
    def encode(self, values: list[Any], where: Where = in_row) -> Tensor:
        """(labels, ...) targets. Raises at the first label that is not valid or not known."""


def rank_of(label: Any) -> int:
    """How many dimensions a nested list or an array has."""
    if isinstance(label, np.ndarray):
        return label.ndim
    return 1 + (rank_of(label[0]) if label else 0) if isinstance(label, list) else 0
