"""Labels that name classes."""

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from natpn_head.basics.notices import listed
from natpn_head.labels.base import (
    IGNORE,
    Label,
    Labels,
    Where,
    in_row,
    is_missing,
    is_sequence,
    plain,
)
from natpn_head.labels.masks import Mask


class ClassLabels(Labels):
    """One class per row: strings, integers or booleans."""

    has_classes = True
    # Whether a number such as 3.5 can be a class.
    takes_fractions = False

    def depth(self) -> int:
        return 0

    def check_fittable(self, advice: str) -> None:
        if len(self.classes) < 2:
            raise ValueError(
                f"Classification needs at least two classes, but there is only {self.classes}. {advice}"
            )

    def adopt(self, names: list[Label], rows: list[Any] | None) -> Self:
        classes = list(names)
        given = replace(self, own_names=None, classes=[]).learn(rows).classes if rows else []
        if given and not isinstance(given[0], str):
            classes = [type(given[0])(index) for index in range(len(names))]
        own = replace(self, classes=classes, own_names=names)
        lookup = own._lookup()
        for label in given:
            if (index := lookup.get(label, lookup.get(_folded(label)))) is not None:
                classes[index] = label
        return own

    def check_names(self, names: list[Any]) -> None:
        """Raises if these cannot be the classes: at a missing one, or at mixed types."""
        labels = [self._label(name, index, in_row) for index, name in enumerate(names)]
        if len({isinstance(label, str) for label in labels}) > 1:
            raise ValueError(
                f"Some of {listed(labels)} are of another type. Use all strings or all integers."
            )

    def decode(self, values: Tensor) -> Any:
        return np.array(self.classes, dtype=object)[values.numpy()].tolist()

    def index_of(self, label: Any) -> int:
        return int(ClassLabels.encode(self, [label], lambda _: "the list")[0])

    def indices_of(self, values: list[Any], where: Where = in_row) -> Tensor:
        """Each single label's class, or −1 if it is not one of ours. Raises at one that is no label."""
        lookup, folds = self._lookup(), self.own_names is not None
        labels = (self._label(x, index, where) for index, x in enumerate(values))
        found = [lookup.get(x, lookup.get(_folded(x), -1) if folds else -1) for x in labels]
        return torch.tensor(found, dtype=torch.long)

    def _label(self, value: Any, index: int, where: Where) -> Label:
        """One label in Python's own types. Raises, with the fix, if the value cannot be one."""
        label = _class_label(value, index, where)
        is_fraction = isinstance(label, float) and not label.is_integer()
        if is_fraction and not (self.takes_fractions and math.isfinite(float(label))):
            raise ValueError(
                f'The label {label} in {where(index)} is not a class. Use task="regression" for '
                "real values, or strings to name the classes."
            )
        return label

    def _lookup(self) -> dict[Label, int]:
        """From each accepted spelling of a class to its index. A kept classifier has several."""
        lookup: dict[Label, int] = {}
        if self.own_names is not None:
            lookup |= {index: index for index in range(len(self.own_names))}
            lookup |= {_folded(name): index for index, name in enumerate(self.own_names)}
            lookup |= {name: index for index, name in enumerate(self.own_names)}
        return lookup | {label: index for index, label in enumerate(self.classes)}

    def learn(self, values: list[Any], where: Where = in_row) -> Self:
        if self.own_names is not None:
            ClassLabels.encode(self, values, where)
            return self
        first_seen: dict[Label, int] = {}
        for index, value in enumerate(values):
            first_seen.setdefault(self._label(value, index, where), index)
        known = set(self.classes)
        new = [label for label in first_seen if label not in known]
        example = (self.classes or new or [0])[0]
        for label in new:
            if isinstance(label, str) != isinstance(example, str):
                raise ValueError(
                    f"The label {label!r} in {where(first_seen[label])} is of another type than "
                    f"{example!r}. Use all strings or all integers."
                )
        return replace(self, classes=[*self.classes, *sorted(new)])

    def encode(self, values: list[Any], where: Where = in_row) -> Tensor:
        indices = self.indices_of(values, where)
        for index in (indices < 0).nonzero()[:1, 0].tolist():
            fix = "Correct it, or teach it with update()."
            if self.own_names is not None:
                fix = "keep_classifier=True cannot add classes: use these or their indices."
            label = self._label(values[index], index, where)
            shown = f"{self.classes[:10]}{' …' if len(self.classes) > 10 else ''}"
            raise ValueError(f"The label {label!r} in {where(index)} is not in {shown}. {fix}")
        return indices


def _folded(label: Label) -> Label:
    return label.casefold() if isinstance(label, str) else label


def _class_label(value: Any, index: int, where: Where) -> Label:
    """A string, a number or a boolean. Raises, with the fix, at any other value."""
    value = plain(value)
    if is_sequence(value) and len(value) == 1:
        value = plain(value[0])
    if is_missing(value):
        raise ValueError(f"The label in {where(index)} is missing. Label that row or drop it.")
    if isinstance(value, Mask):
        raise ValueError(
            f"The label in {where(index)} is a mask, but this head gives one class for each input. "
            "Give one label for each, or attach without pooling= and fit on masks."
        )
    if not is_sequence(value) and value == IGNORE:
        raise ValueError(
            f"The label in {where(index)} is -100, which marks tokens and pixels to ignore and "
            "cannot be a class. Drop that row, or give its class another number."
        )
    if not isinstance(value, str | int | float):
        raise ValueError(
            f"The label in {where(index)} is a {type(value).__name__}. Give one string, integer "
            'or boolean per row; for several labels per row use task="multilabel".'
        )
    return value


class LabelSets(ClassLabels):
    """Any number of labels per row: lists of labels, or a boolean matrix."""

    def depth(self) -> int:
        return 1

    def check_fittable(self, advice: str) -> None:
        if not self.classes:
            raise ValueError("No row has any label. Give lists of labels or a boolean matrix.")

    def adopt(self, names: list[Label], rows: list[Any] | None) -> Self:
        if rows and not self._is_matrix(rows):
            return super().adopt(names, rows)
        return replace(self, classes=list(names), own_names=names)

    def decode(self, values: Tensor) -> Any:
        if values.ndim > 1:
            return [self.decode(row) for row in values]
        return [self.classes[index] for index in values.nonzero()[:, 0].tolist()]

    def _is_matrix(self, values: list[Any]) -> bool:
        """Whether the rows are indicators: equally long, of 0 and 1, and not clearly lists of labels."""
        if not values or not all(is_sequence(row) for row in values):
            return False
        width = len(values[0])
        if width == 0 or any(len(row) != width for row in values):
            return False
        matrix = np.asarray(values)
        if matrix.dtype.kind not in "biuf" or not np.isin(matrix, (0, 1)).all():
            return False
        could_be_lists = matrix.dtype.kind in "iu" and width <= 2 and width != len(self.classes)
        return not could_be_lists or bool(width == 2 and (matrix[:, 0] == matrix[:, 1]).any())

    def _flatten(self, values: list[Any], where: Where) -> tuple[list[Any], list[int]]:
        """All labels of all rows, and each one's row."""
        for index, row in enumerate(values):
            if not is_sequence(row):
                raise ValueError(
                    f"The labels in {where(index)} are {row!r}. Give each row a list of labels "
                    "(it may be empty), or pass a boolean matrix."
                )
        owners = [index for index, row in enumerate(values) for _ in row]
        return [label for row in values for label in row], owners

    def learn(self, values: list[Any], where: Where = in_row) -> Self:
        if not self._is_matrix(values):
            flat, owners = self._flatten(values, where)
            return super().learn(flat, lambda i: where(owners[i]))
        width = len(values[0])
        by_index = self.own_names is None and self.classes == list(range(len(self.classes)))
        if by_index and width > len(self.classes):
            return replace(self, classes=list(range(width)))
        self.encode(values, where)
        return self

    def encode(self, values: list[Any], where: Where = in_row) -> Tensor:
        if self._is_matrix(values):
            if len(values[0]) != len(self.classes):
                raise ValueError(
                    f"The label matrix has {len(values[0])} columns; give one for each of the "
                    f"{len(self.classes)} classes."
                )
            return torch.tensor(np.asarray(values), dtype=torch.float32)
        flat, owners = self._flatten(values, where)
        matrix = torch.zeros(len(values), len(self.classes), dtype=torch.float32)
        matrix[owners, super().encode(flat, lambda i: where(owners[i]))] = 1
        return matrix
