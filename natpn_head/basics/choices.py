"""Options that are one of a few names. The command line checks them before it imports torch."""

from collections.abc import Collection
from typing import Any

BACKENDS = ("torch", "onnx", "onnx-int8")
LONG_TEXTS = ("truncate", "chunk")
# Those of the built-in families.
TASKS = (
    "classification",
    "multilabel",
    "ordinal",
    "regression",
    "count",
    "angle",
    "direction",
    "anomaly",
    "answers",
)


def check_choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"{name}={value!r} is unknown; use one of {list(allowed)}.")
