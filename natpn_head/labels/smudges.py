"""Finds the values that JPEG compression or smooth resizing adds to a mask, which are no classes."""

import numpy as np
from PIL import Image, ImageFilter

# A value is solid if it fills a square of this side somewhere, and stray if it does not.
SOLID_SIDE = 4
JPEG_BLOCK = 8
MOST_STRAYS = 24
# In pixels, how far from a white area its blurred edge may reach.
EDGE = 3
# JPEG's noise at its usual qualities stays this close to black or white.
NOISE = 48


def is_smudged(values: np.ndarray, is_colour: bool) -> bool:
    """Whether a (height, width) mask of numbers or packed colours has the marks of such damage."""
    distinct = np.unique(values)
    if len(distinct) < 4 or not (is_colour or 0 <= distinct[0] <= distinct[-1] <= 255):
        return False
    solid = _solid_values(values, SOLID_SIDE)
    stray = np.setdiff1d(distinct, solid).astype(float)
    if is_colour:
        return len(stray) > MOST_STRAYS
    # Small objects are stray too, so only patterns that class numbers do not make count as damage.
    high = stray[stray >= 64]
    has_run = (high[5:] - high[:-5] <= 6).any() or (stray > 245).sum() >= 3
    is_off_by_one = {1, 254} <= set(stray) and distinct[-1] == 255
    is_two_toned = solid.tolist() == [0, 255] or (
        solid.tolist() == [0] and len(stray) > MOST_STRAYS
    )
    has_blends = is_two_toned and len(stray) >= 3 and stray[0] < 96 and stray[-1] > 185
    return bool((has_run or is_off_by_one or has_blends) and np.isin(values, solid).mean() > 0.5)


def as_black_and_white(values: np.ndarray) -> np.ndarray:
    """A smudged (height, width, channels) mask as 0 and 255. Raises if it had other classes."""
    grey = values.mean(-1).round()
    is_white = grey > 127
    is_between = (grey > NOISE) & (grey < 255 - NOISE)
    light = Image.fromarray((grey > 160).astype(np.uint8) * 255)
    is_edge = np.asarray(light.filter(ImageFilter.BoxBlur(EDGE))) > 0
    flat = _solid_values(grey, JPEG_BLOCK)
    if (
        np.ptp(values, axis=-1).max() > NOISE
        or (is_between & (grey > 2 * NOISE) & ~is_edge).any()
        or _solid_values(is_between, SOLID_SIDE).any()
        or max((flat <= 127).sum(), (flat > 127).sum()) > 1
        or 1 < grey.max() < 255 - NOISE
        or (grey.max() == 1 and grey.min() == 0)
    ):
        raise ValueError(
            "This mask is a JPEG or was resized smoothly, which mixes the values of its classes, "
            "and only black and white can be told apart again. Export the masks as PNG, and resize "
            "them by nearest neighbour."
        )
    return np.where(is_white, 255, 0).astype(np.uint8)


def _solid_values(values: np.ndarray, side: int) -> np.ndarray:
    """The distinct values that fill a whole square, when the mask is cut into squares."""
    rows, columns = (length // side for length in values.shape)
    squares = values[: rows * side, : columns * side].reshape(rows, side, columns, side)
    is_solid = (squares == squares[:, :1, :, :1]).all(axis=(1, 3))
    return np.unique(squares[:, 0, :, 0][is_solid])
