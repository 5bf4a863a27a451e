"""The picture that an input is or holds."""

from typing import Any

from PIL import Image

from natpn_adapters.items import PICTURE_COLUMNS, column_of, picture_of


def picture_in(item: Any) -> Image.Image:
    if (picture := picture_of(column_of(item, PICTURE_COLUMNS))) is None:
        raise ValueError(
            f"This input is a {type(item).__name__}. Give a picture: a PIL image, a path, a file's "
            "bytes or a uint8 array."
        )
    return picture
