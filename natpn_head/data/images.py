"""Decodes a picture to what a viewer shows."""

import io
import os
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from natpn_head.basics.limits import MAX_ELONGATION, check_pixels
from natpn_head.basics.notices import warn
from natpn_head.basics.picture_files import is_encoded_image as is_encoded_image
from natpn_head.basics.picture_files import opened

# Floats and 32-bit integers state no range, and resampling leaves values a little past theirs.
OVERSHOOT = 2
USE_ALL_BANDS = (
    "To use every band, give an array to a model with as many channels, such as timm's with "
    "in_chans=."
)


class UnreadableImageError(ValueError):
    pass


def open_image(item: Any) -> Image.Image:
    """An RGB image from a PIL image, a path, a file's bytes, or (H, W[, C]) integer pixels."""
    item = (item["bytes"] or item["path"]) if is_encoded_image(item) else item
    name = os.fspath(item) if isinstance(item, str | os.PathLike) else "An image"
    try:
        if isinstance(item, np.ndarray):
            _check_bands(item)
            if item.dtype == np.uint16 and item.shape[2:] > (1,):  # PIL has no 16-bit colour
                item = _from_sixteen_bits(item).round().astype(np.uint8)
            return _as_shown(Image.fromarray(item[..., 0] if item.shape[2:] == (1,) else item))
        if not isinstance(item, Image.Image | str | os.PathLike | bytes):
            raise ValueError(f"it is a {type(item).__name__}, not a PIL image, a path or an array")
        with opened(item) as image:
            _warn_of_unread_bands(image)
            return _as_shown(image)
    except (MemoryError, Warning):
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UnreadableImageError(f"{name[:200]} cannot be read as a picture: {error}") from error


def shown_size(item: Any) -> tuple[int, int] | None:
    """The (height, width) that `open_image` gives a PIL image or a file; None if it is unreadable."""
    try:
        with opened(item) as image:
            if image.format == "TIFF":  # which turns itself as it loads
                image.load()
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.width, image.height) if is_turned else (image.height, image.width)
    except Exception:  # which `open_image` reports
        return None


def _check_bands(pixels: np.ndarray) -> None:
    """Raises at more bands than a picture shows. Warns if the last is unlikely to be transparency."""
    bands = pixels.shape[2] if pixels.ndim == 3 else 1
    if bands > 4:
        raise ValueError(f"it has {bands} bands, not grey, RGB or RGBA. {USE_ALL_BANDS}")
    if bands in (2, 4):
        last = pixels[..., -1]
        if np.mean((last > 0) & (last < np.iinfo(last.dtype).max)) > 0.5:
            warn(f"The last of a picture's {bands} bands is taken as transparency. {USE_ALL_BANDS}")


def _warn_of_unread_bands(image: Image.Image) -> None:
    """Pillow reads a TIFF's first page only, and skips bands that are not colour or transparency."""
    if image.format != "TIFF":
        return
    bands = image.getexif().get(ExifTags.Base.SamplesPerPixel, 1)
    if bands > (
        read := len(image.mode.removesuffix("X") if "X" in image.mode else image.getbands())
    ):
        warn(f"Only {read} of a TIFF's {bands} bands are read. {USE_ALL_BANDS}")
    elif getattr(image, "is_animated", False):
        warn(f"Only one page of a TIFF with several is read. {USE_ALL_BANDS}")


def _as_shown(image: Image.Image) -> Image.Image:
    check_pixels(image.size)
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
