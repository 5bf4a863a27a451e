"""Matches labels by name, where a source numbers its classes or has a column for each."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Subset

from natpn_head.basics.missing import as_array
from natpn_head.basics.notices import listed, warn
from natpn_head.labels.base import Label, Labels, is_sequence, plain

# In a Hugging Face data set.
UNLABELLED = -1


class Numbered(list[Any]):
    """Labels that are indices into `names`."""

    def __init__(self, numbers: list[Any], names: list[str]) -> None:
        super().__init__(numbers)
        self.names = names


def names_of(source: Any, columns: tuple[str, ...]) -> list[str] | None:
    """What the numbers stand for in a data set, in its loader, or in its column of labels."""
    while isinstance(source, DataLoader | Subset):
        source = source.dataset
    if isinstance(source, Numbered):
        names: Any = source.names
    elif hasattr(source, "class_to_idx"):  # torchvision
        is_plain = getattr(source, "target_transform", None) is None
        names = getattr(source, "classes", None) if is_plain else None
    else:
        feature = getattr(source, "features", None)
        if isinstance(feature, Mapping):
            feature = next((x for name, x in feature.items() if name.lower() in columns), None)
        names = getattr(getattr(feature, "feature", feature), "names", None)
    return names if isinstance(names, list) and all(isinstance(x, str) for x in names) else None


class Naming:
    """Turns one source's labels into the `known` ones.

    `names` is what a head whose classes are numbers should remember of them afterwards.
    """

    def __init__(self, own: list[str] | None, known: Labels, learns: bool) -> None:
        self._known, self._learns, self.names = known, learns, known.names
        self._table: dict[Any, Any] = {}
        if known.has_classes and known.names:
            self._table = {name: number for number, name in enumerate(known.names) if name}
        if own is not None:
            self._table = dict(enumerate(self._meanings(own))) | {UNLABELLED: None}

    def label(self, label: Any) -> Any:
        if not self._table:
            return label
        label = plain(label)
        if is_sequence(label):
            is_flat = getattr(label, "ndim", 1) == 1
            return [self.label(inner) for inner in label] if is_flat else label
        return self._table.get(label, label) if type(label) in (int, str) else label

    def columns(self, given: Any) -> Any:
        """A frame with a column for each label or target, in the order that the head knows."""
        own = list(getattr(given, "columns", ())) if hasattr(given, "to_numpy") else []
        if len(set(own)) < max(len(own), 2) or not all(isinstance(name, str) for name in own):
            return given
        known, self._table = self._known, {}
        if known.own_names is not None:
            folded = {name.casefold(): name for name in own}
            found = [folded.get(str(name).casefold()) for name in known.own_names]
            return given[found] if found and all(found) else given
        if _are_strings(known.classes) and np.isin(rows := as_array(given), (0, 1)).all():
            return [[name for name, is_on in zip(own, row, strict=True) if is_on] for row in rows]
        if not known.names:
            self.names = None if known.classes or known.shape_is_known else own
            return given
        missing = [name for name in known.names if name not in own]
        if len(missing) == len(known.names) == len(own):
            warn(f"No label column is named as in fit ({listed(missing, 3)}); they go in order.")
            return given
        if missing:
            raise ValueError(f"The labels lack the columns {listed(missing)}. Add them.")
        self.names = known.names + [name for name in own if name not in known.names]
        return given[self.names]

    def _meanings(self, own: list[str]) -> list[Any]:
        known, numbers = self._known, list(range(len(own)))
        if not known.has_classes:
            return numbers
        if known.own_names is not None:
            return numbers if _agree_in_order(own, known.own_names) else own
        if _are_strings(known.classes):
            return own
        if not known.names or len(set(own)) < len(own):
            self.names = known.names if known.classes else own
            return numbers
        if self._learns:
            used = 1 + max((int(label) for label in known.classes), default=0)
            names = known.names + [""] * (used - len(known.names))
            self.names = names + [name for name in own if name not in self._table]
        places = {name: number for number, name in enumerate(self.names or [])}
        return [places.get(name, name) for name in own]


def _are_strings(classes: list[Label]) -> bool:
    return bool(classes) and isinstance(classes[0], str)


def _agree_in_order(own: list[str], outputs: list[Label]) -> bool:
    """Whether a source's numbers can be taken as those of a kept classifier's outputs."""
    theirs = [str(name).casefold() for name in outputs]
    shared = [(i, name.casefold()) for i, name in enumerate(own) if name.casefold() in theirs]
    are_named = all(not re.fullmatch(r"(label_)?\d+", x[0].casefold()) for x in (own, theirs) if x)
    if outputs and not shared and are_named:
        warn(
            f"The labels' names ({listed(own, 3)}) are not the classifier's ({listed(outputs, 3)}), "
            "so they are matched in order. If that is wrong, pass the classifier's names as labels."
        )
    return all(theirs[number : number + 1] == [name] for number, name in shared)
