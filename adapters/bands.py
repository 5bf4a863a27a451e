"""Pictures whose bands are not grey or RGB, such as a satellite's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from natpn_head.basics.picture_files import is_encoded_image, opened_upright

GREY_OR_RGB = (1, 3)
# Up to here, the last band of an array may be transparency.
MOST_SHOWN_BANDS = 4


def bands_of(item: Any, channels: int) -> np.ndarray | None:
    """The (height, width, bands) integers of a picture that RGB would not hold whole.

    That is one with as many bands as the model has `channels`, or with more than a viewer shows.
    None for any other input.
    """
    if isinstance(item, np.ndarray | Tensor):
        if item.ndim != 3 or item.dtype not in (np.uint8, np.uint16, torch.uint8):
            return None
        pixels = item.cpu().numpy() if isinstance(item, Tensor) else item
        first, last = pixels.shape[0], pixels.shape[2]
        if last != channels and (first == channels or first < last > MOST_SHOWN_BANDS):
            pixels = np.moveaxis(pixels, 0, -1)
    elif channels in (2, 4) and (_is_file(item) or isinstance(item, Image.Image)):
        try:
            pixels = np.atleast_3d(np.asarray(opened_upright(item)[0]))
        except Exception:  # which is reported when it is read as a plain picture
            return None
    else:
        return None
    count = pixels.shape[2]
    is_own = count == channels and count not in GREY_OR_RGB
    return pixels if is_own or count > MOST_SHOWN_BANDS else None


def _is_file(item: Any) -> bool:
    return isinstance(item, str | bytes) or hasattr(item, "__fspath__") or is_encoded_image(item)


def in_form_of(item: Any, own: np.ndarray, pixels: np.ndarray) -> Any:
    """(height, width, bands) `pixels` as the user's processor expects `item`, whose bands are `own`.

    An array or a tensor keeps its type and its order of axes. A file becomes a PIL image.
    """
    if not isinstance(item, np.ndarray | Tensor):
        return Image.fromarray(pixels)
    if tuple(item.shape) != own.shape:
        pixels = np.moveaxis(pixels, -1, 0)
    return torch.tensor(pixels) if isinstance(item, Tensor) else pixels


def band_by_band(pixels: np.ndarray, transform: Callable[[Image.Image], Tensor]) -> Tensor:
    """(bands, height, width), from a transform of grey pictures."""
    return torch.cat([transform(Image.fromarray(band)) for band in np.moveaxis(pixels, -1, 0)])
