"""Which columns of a data frame are read, matched by name."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from natpn_head.basics.notices import listed, warn
from natpn_head.labels.base import as_rows, is_missing

LABEL_NAMES = ("label", "labels")
# These are features' names too, so they mark raw inputs only in a column of objects.
ASKED_NAMES = ("prompt", "messages", "question", "audio", "tokens", "words")


class FeatureNames(list[str]):
    """The columns that a head is fitted on. `unused` are the others that the user knows of."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(names)
        self.unused: set[str] = set()


def named_columns(inputs: Any) -> dict[str, Any]:
    """A frame's column keys by name. Empty for other inputs, and where names repeat."""
    keys = list(getattr(inputs, "columns", ())) if hasattr(inputs, "to_numpy") else []
    named = {str(key): key for key in keys}
    return named if len(named) == len(keys) else {}


def holds(column: Any, values: Any) -> bool:
    """Whether a frame's column has just these values, such as the labels given beside it."""
    ours, theirs = as_rows(column), as_rows(values)
    return len(ours) == len(theirs) and all(map(_is_same_cell, ours, theirs))


def _is_same_cell(one: Any, other: Any) -> bool:
    if one is other or (is_missing(one) and is_missing(other)):
        return True
    return bool(
        np.array_equal(one, other) if isinstance(one, np.ndarray) else (one == other) is True
    )


def holds_raw_inputs(inputs: Any) -> bool:
    """Whether this is a frame of texts or pictures, rather than of features."""
    for name, key in named_columns(inputs).items():
        first = next(iter(inputs[key]), 0) if name.lower() in ASKED_NAMES else 0
        if name.lower() in ("text", "image") or not _is_number(first):
            return True
    return False


def _is_number(cell: Any) -> bool:
    try:
        return is_missing(cell) or float(cell) is not None
    except (TypeError, ValueError):
        return False


def feature_columns(inputs: Any, labels: Any = None) -> list[str] | None:
    """The names of a frame's columns, but for those that are its labels. None without names."""
    given = named_columns(labels.to_frame() if hasattr(labels, "to_frame") else labels)

    def is_label(name: str, key: Any) -> bool:
        theirs = labels[given[name]] if name in named_columns(labels) else labels
        return name.lower() in LABEL_NAMES or (name in given and holds(inputs[key], theirs))

    names = [name for name, key in named_columns(inputs).items() if not is_label(name, key)]
    return FeatureNames(names) if names and not holds_raw_inputs(inputs) else None


def features_of(frame: Any, fitted: list[str] | None) -> Any:
    """The frame with the `fitted` columns only, in their order."""
    named, own = named_columns(frame), feature_columns(frame) or []
    missing = [name for name in fitted or [] if name not in named]
    if missing and len(missing) == len(fitted or []) == len(own):
        warn(f"No column is named as in fit ({listed(missing, 3)}), so they are taken in order.")
    elif missing and named:
        raise ValueError(f"The head was fitted with the columns {listed(missing)}. Add them.")
    names = own if missing or not fitted else fitted
    return frame[[named[name] for name in names]] if names and names != list(named) else frame
