"""Decodes a picture to what a viewer shows."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from natpn_head.basics.limits import MAX_ELONGATION, MAX_PIXELS
from natpn_head.basics.notices import warn

# Floats and 32-bit integers state no range, and resampling leaves values a little past theirs.
OVERSHOOT = 2


class UnreadableImageError(ValueError):
    pass


def is_encoded_image(item: Any) -> bool:
    """A Hugging Face data set's image that has not been decoded."""
    return isinstance(item, Mapping) and set(item) == {"bytes", "path"}


def open_image(item: Any) -> Image.Image:
    """An RGB image from a PIL image, a path, a file's bytes, or (H, W[, C]) integer pixels."""
    if is_encoded_image(item):
        item = item["bytes"] or item["path"]
    name = os.fspath(item) if isinstance(item, str | os.PathLike) else "An image"
    try:
        if isinstance(item, Image.Image):
            return _as_shown(item)
        if isinstance(item, np.ndarray):
            if item.dtype == np.uint16 and item.shape[2:] > (1,):  # PIL has no 16-bit colour
                item = _from_sixteen_bits(item).round().astype(np.uint8)
            return _as_shown(Image.fromarray(item[..., 0] if item.shape[2:] == (1,) else item))
        if not isinstance(item, str | os.PathLike | bytes):
            raise ValueError(f"it is a {type(item).__name__}, not a PIL image, a path or an array")
        with _opened(item) as image:
            return _as_shown(image)
    except (MemoryError, Warning):
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UnreadableImageError(f"{name[:200]} cannot be read as a picture: {error}") from error


def shown_size(item: Any) -> tuple[int, int] | None:
    """The (height, width) that `open_image` gives a PIL image or a file; None if it is unreadable."""
    if is_encoded_image(item):
        item = item["bytes"] or item["path"]
    try:
        if not isinstance(item, Image.Image):
            with _opened(item) as image:
                return shown_size(image)
        if item.format == "TIFF":  # which turns itself as it loads
            item.load()
        is_turned = item.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except Exception:  # which `open_image` reports
        return None
    return (item.width, item.height) if is_turned else (item.height, item.width)


@contextmanager
def _opened(item: Any) -> Iterator[Image.Image]:
    """Never by name: Pillow then maps the file, and scrambles a grey TIFF that is to be turned."""
    with io.BytesIO(item) if isinstance(item, bytes) else Path(item).open("rb") as file:
        try:
            image = Image.open(file)
        except UnidentifiedImageError as error:
            raise ValueError("cannot identify image file") from error
        with image:
            yield image


def _as_shown(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(
            f"it has {image.width} × {image.height} pixels; the limit is {MAX_PIXELS:,}"
        )
    if max(image.size) > MAX_ELONGATION * min(image.size):
        raise ValueError(
            f"it has {image.width} × {image.height} pixels, and may be at most {MAX_ELONGATION:,} "
            "times as long as it is wide; cut it into pieces"
        )
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bits(image)
    if image.mode == "LAB":
        return _to_srgb(image, ImageCms.createProfile("LAB"))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _to_srgb(image, io.BytesIO(image.info["icc_profile"]))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """PIL's own conversion clips at 255, which turns a 16-bit picture white."""
    pixels: np.ndarray = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode.startswith("I;16") or pixels.max() > 255 * OVERSHOOT:
        pixels = _from_sixteen_bits(pixels)
    elif image.mode == "F" and pixels.max() <= OVERSHOOT:
        pixels = pixels * 255
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def _from_sixteen_bits(pixels: np.ndarray) -> np.ndarray:
    if 0 < pixels.max() < 2**12:
        warn(
            "A picture with more than 8 bits has no value above 4,095, so it is nearly black. If it "
            "has 10 or 12 bits, scale it to fill 8 or 16."
        )
    return np.asarray(pixels / 257)


def _to_srgb(image: Image.Image, profile: Any) -> Image.Image:
    try:
        shown = ImageCms.profileToProfile(
            image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:
        shown = None  # viewers ignore a broken profile too
    return shown or image.convert("RGB")
