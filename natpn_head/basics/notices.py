"""Warnings that point at the caller's line, and errors for missing extras."""

import inspect
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

_LIBRARY = ("natpn_head", "natpn_adapters", "torch", "contextlib")


def warn(message: str) -> None:
    frame, depth = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARY:
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, stacklevel=depth)


def listed(items: Sequence[Any], most: int = 10) -> str:
    shown = ", ".join(map(repr, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}: install natpn-head with its [{extra}] extra."
        ) from error
