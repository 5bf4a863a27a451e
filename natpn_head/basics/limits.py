"""Sizes past which the head refuses at once. docs/limits.md gives the reasons."""

from numbers import Real
from typing import Any

MAX_WIDTH = 8192
MAX_CLASSES = 10_000
MAX_ROWS = 20_000_000
# Squares of larger features overflow float32, and those of smaller differences vanish.
MAX_FEATURE, MIN_SPREAD = 1e15, 1e-15
MAX_PIXELS = 80_000_000
# Preprocessing enlarges a picture's short side before it crops the long one.
MAX_ELONGATION = 1000
MAX_FIELD = 1_000_000


def share(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name}={value!r} is not valid; use a share between 0 and 1, like 0.05.")
    return float(value)


def check_width(width: int) -> None:
    if not 0 < width <= MAX_WIDTH:
        raise ValueError(
            f"The latent is {width:,} wide; the head takes 1 to {MAX_WIDTH:,}, as its covariance "
            "grows with the square of the width. Pool it, or choose another layer."
        )


def check_same_width(width: int, fitted: int) -> None:
    if width != fitted:
        raise ValueError(
            f"These features are {width} wide, but the head was fitted on {fitted}. Use the same "
            "backbone, layer and pooling, or fit again."
        )


def check_pixels(size: tuple[int, int]) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise ValueError(f"it has {size[0]} × {size[1]} pixels; the limit is {MAX_PIXELS:,}")


def check_classes(count: int) -> None:
    if count > MAX_CLASSES:
        raise ValueError(
            f"There are {count:,} classes; the limit is {MAX_CLASSES:,}, past which the training "
            'sample holds too few rows of each. Merge classes, or use task="regression".'
        )


def check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(
            f"There are {count:,} rows; the limit is {MAX_ROWS:,}, as every label and a hash of "
            "every row stay in memory. Fit on a random sample."
        )
