"""Opens the files that pictures and masks come in."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from natpn_head.basics.limits import check_pixels


def is_encoded_image(item: Any) -> bool:
    """Whether this is a Hugging Face data set's image that has not been decoded."""
    return isinstance(item, Mapping) and set(item) == {"bytes", "path"}


@contextmanager
def opened(item: Any) -> Iterator[Image.Image]:
    """A PIL image, a path, a file's bytes or an undecoded image, as a PIL image not yet loaded."""
    if isinstance(item, Image.Image):
        yield item
        return
    if is_encoded_image(item):
        item = item["bytes"] or item["path"]
    # Given a name, Pillow maps the file, and scrambles a grey TIFF that is to be turned.
    with io.BytesIO(item) if isinstance(item, bytes) else Path(item).open("rb") as file:
        try:
            image = Image.open(file)
        except UnidentifiedImageError as error:
            raise ValueError("cannot identify image file") from error
        with image:
            yield image


def opened_upright(item: Any) -> tuple[Image.Image, str | None]:
    """The loaded picture in its own mode, turned as its EXIF data says, and its file's format."""
    with opened(item) as image:
        check_pixels(image.size)
        return ImageOps.exif_transpose(image), image.format
