"""Tells texts, pictures and sounds apart, before any backbone is there to say."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from natpn_head.data.source import Source
from natpn_head.labels.masks import is_picture_path

SOUND_ENDINGS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")
COLUMNS = {"image": "pictures", "img": "pictures", "audio": "sounds", "text": "texts"}


def kind_of_input(inputs: Any) -> str:
    """ "texts", "pictures" or "sounds", by the first input. Raises where that does not show."""
    first = next(iter(Source(inputs, lambda shape: False)), (None,))[0]
    if isinstance(first, Mapping):
        if "sampling_rate" in first:
            return "sounds"
        if kinds := [COLUMNS[name] for name in COLUMNS if name in map(str.lower, map(str, first))]:
            return kinds[0]
        first = next(iter(first.values())) if len(first) == 1 else None
    if isinstance(first, Image.Image) or is_picture_path(first) or getattr(first, "ndim", 0) == 3:
        return "pictures"
    if isinstance(first, str | os.PathLike):
        return "sounds" if Path(str(first)[-16:]).suffix.lower() in SOUND_ENDINGS else "texts"
    raise ValueError(
        "There are usual backbones only for texts, pictures and sound files, and these inputs are "
        f"not clearly any of them ({type(first).__name__}). Name the backbones to compare."
    )
