"""Sizes past which the head refuses at once. docs/limits.md gives the reasons."""

MAX_WIDTH = 8192
MAX_CLASSES = 10_000
MAX_ROWS = 20_000_000
# Squares of larger features overflow float32, and those of smaller differences vanish.
MAX_FEATURE, MIN_SPREAD = 1e15, 1e-15
MAX_PIXELS = 80_000_000
MAX_FIELD = 1_000_000


def check_width(width: int) -> None:
    if not 0 < width <= MAX_WIDTH:
        raise ValueError(
            f"The latent is {width:,} wide; the head takes 1 to {MAX_WIDTH:,}, as its covariance "
            "grows with the square of the width. Pool it, or choose another layer."
        )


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
