"""`natpn predict --maps`: one grey PNG per picture, of that picture's size."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from natpn_head.basics.files import write_atomically


class MapFolder:
    """Mirrors the sub-folders of `data`, and never writes over one of its `pictures`."""

    def __init__(self, folder: Path, data: Path, pictures: Iterable[Any]) -> None:
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"--maps {folder} must be a folder, and is not.")
        if data.is_dir() and folder.resolve().is_relative_to(data.resolve()):
            raise ValueError(
                f"--maps {folder} is within the data, so the maps would be taken for pictures. "
                "Name a folder beside it."
            )
        self._folder, self._root = folder, data if data.is_dir() else data.parent
        self._taken = {_key(Path(x)) for x in pictures if isinstance(x, str | Path)}

    def write(self, picture: Any, row: int, anomaly_map: Tensor) -> str:
        """Gives the file's path. `row` names a picture that has no name."""
        name = Path(str(row))
        if isinstance(picture, str | Path):
            relative = Path(os.path.normpath(picture))
            is_within = relative.is_relative_to(root := os.path.normpath(self._root))
            relative = relative.relative_to(root) if is_within else Path(relative.name)
            name = (Path(relative.name) if ".." in relative.parts else relative).with_suffix("")
        path = self._folder / f"{name}.png"
        while _key(path) in self._taken:
            path = path.with_stem(f"{path.stem}-{row}")
        self._taken.add(_key(path))
        png = io.BytesIO()
        Image.fromarray(as_greys(anomaly_map).numpy()).save(png, "PNG")
        write_atomically(path, png.getvalue(), durable=False)
        return str(path)


def as_greys(anomaly_map: Tensor) -> Tensor:
    """The same scale for every picture: 0 is black, 1 is mid-grey, and nothing is cut off."""
    return (255 * (1 - 1 / (1 + anomaly_map.square()))).round().byte()


def _key(path: Path) -> str:
    """Some file systems ignore case."""
    return str(path.resolve()).casefold()
