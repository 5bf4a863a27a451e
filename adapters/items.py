"""Tells what kind of thing one input is."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from natpn_head.data.images import is_encoded_image, open_image, shown_size

PICTURE_COLUMNS = ("pixel_values", "image", "img", "x")


def column_of(item: Any, names: Iterable[str]) -> Any:
    """A data set's row stands for its column of one of these names, or for its only column."""
    if not isinstance(item, Mapping) or is_encoded_image(item):
        return item
    return field_of(item, names, item)


def field_of(row: Mapping[Any, Any], names: Iterable[str], default: Any = None) -> Any:
    """The first of these fields that a row has, in any letter case; else the default."""
    folded = {str(name).lower(): value for name, value in row.items()}
    return next((folded[name] for name in names if name in folded), default)


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        array = np.array(value)
        return torch.from_numpy(
            array.astype(float) if array.dtype == object and array.ndim else array
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"This {type(value).__name__} is not an array of numbers, and there is no preprocessing "
            "for it. Preprocess it yourself, or attach with processor=."
        ) from error


def picture_of(item: Any) -> Image.Image | None:
    """The RGB picture that an item is, or None if it is something else, such as ready floats."""
    if isinstance(item, np.ndarray | Tensor):
        if item.dtype not in (np.uint8, np.uint16, torch.uint8):
            return None
        pixels = item.cpu().numpy() if isinstance(item, Tensor) else item
        is_planar = pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]
        return open_image(np.moveaxis(pixels, 0, -1) if is_planar else pixels)
    if isinstance(item, Image.Image | str | bytes | os.PathLike) or is_encoded_image(item):
        return open_image(item)
    return None


def picture_size(item: Any) -> tuple[tuple[int, int], bool] | None:
    """An input's (height, width), and whether it is still to be preprocessed; None if it has none."""
    item = column_of(item, PICTURE_COLUMNS)
    if isinstance(item, Image.Image | str | bytes | os.PathLike) or is_encoded_image(item):
        size = shown_size(item)
        return None if size is None else (size, True)
    shape = tuple(item.shape) if isinstance(item, np.ndarray | Tensor) else ()
    if len(shape) < 2:
        return None
    is_raw = getattr(item, "dtype", None) in (np.uint8, np.uint16, torch.uint8)
    # Floats with their channels last are for the user's own processor.
    start = 0 if len(shape) == 3 and shape[2] <= 4 < shape[0] else len(shape) - 2
    start = 0 if is_raw and len(shape) == 3 and not shape[0] <= 4 < shape[2] else start
    return (shape[start], shape[start + 1]), is_raw


def ready_pixels(item: Any, channels: int) -> Tensor:
    pixels = as_tensor(item)
    if not pixels.is_floating_point() or pixels.ndim != 3 or len(pixels) != channels:
        raise ValueError(
            f"An array of shape {tuple(pixels.shape)} and type {pixels.dtype} is neither a uint8 "
            f"picture nor preprocessed floats of shape ({channels}, height, width)."
        )
    return pixels


def is_one_image(shape: Any) -> bool:
    """(N, H, W) is a stack of grey pictures, unless one end could be the channels."""
    return len(shape) == 2 or (len(shape) == 3 and (shape[0] in (1, 3) or shape[2] <= 4))


def noise_pictures() -> list[Image.Image]:
    """Smooth random pictures, to trace and check an export with."""
    coarse = np.random.default_rng(0).integers(0, 256, (2, 12, 12, 3), dtype=np.uint8)
    return [Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC) for pixels in coarse]
