"""Which columns of a data frame are features, matched by name."""

from typing import Any

import numpy as np

from natpn_head.basics.notices import listed, warn

LABEL_NAMES = ("label", "labels")


def named_columns(inputs: Any) -> dict[str, Any]:
    """A frame's column keys by name. Empty for other inputs, and where names repeat."""
    keys = list(getattr(inputs, "columns", ())) if hasattr(inputs, "to_numpy") else []
    named = {str(key): key for key in keys}
    return named if len(named) == len(keys) else {}


def holds_raw_inputs(inputs: Any) -> bool:
    return any(name.lower() in ("text", "image") for name in named_columns(inputs))


def feature_columns(inputs: Any, labels: Any = None) -> list[str] | None:
    """The names of a frame's columns, but for those that are its labels. None without names."""
    given = named_columns(labels.to_frame() if hasattr(labels, "to_frame") else labels)

    def is_label(name: str, key: Any) -> bool:
        theirs = labels[given[name]] if name in named_columns(labels) else labels
        return name.lower() in LABEL_NAMES or (
            name in given and np.array_equal(inputs[key], theirs)
        )

    names = [name for name, key in named_columns(inputs).items() if not is_label(name, key)]
    return None if holds_raw_inputs(inputs) else names or None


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
