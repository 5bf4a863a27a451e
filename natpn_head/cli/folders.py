"""A folder of pictures, with one sub-folder per class, or per split and then per class."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from natpn_head.basics.notices import listed, warn
from natpn_head.cli.cells import Record

IMAGE_COLUMN, FOLDER_LABEL = "path", "label"
LITTER = ("thumbs.db", "desktop.ini", "__macosx")
# Pictures that Pillow needs a plug-in for: named as unreadable, never skipped in silence.
OTHER_PICTURES = (".heic", ".heif", ".jxl", ".avif")
NOT_PICTURES = (".pdf", ".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps")
# Beside test/ or images/, these hold an inspection data set's answers, not its pictures.
MASKS = ("ground_truth", "groundtruth", "ground truth", "gt", "masks")
SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def read_folder(root: Path, split: str | None) -> Iterator[Record]:
    """Gives the pictures, sorted. If `root` holds splits, `split` is the one to read, or None for all."""
    splits = _splits(root)
    if not splits or split is None:
        return _pictures(root, depth=1 + bool(splits))
    chosen = [name for name, kind in splits.items() if kind == split]
    if len(chosen) != 1:
        raise ValueError(
            f"{root} holds the splits {listed(list(splits))}, not classes. Name the one to use, as "
            f"in {root / next(iter(splits))}."
        )
    if splits.keys() - chosen:
        warn(f"{root} holds the splits {listed(list(splits))}; only {chosen[0]!r} is read.")
    return _pictures(root / chosen[0], depth=1)


def _splits(root: Path) -> dict[str, str]:
    """Each split's folder and kind. Empty where these are classes: "train" may be a vehicle."""
    folders = _subfolders(root)
    splits = {
        folder.name: kind
        for folder in folders
        for kind, words in SPLITS.items()
        if re.search(rf"(?<![a-z])({words})(set)?(?![a-z])", folder.name.lower())
    }
    has_classes = any(_subfolders(root / name) for name in splits)
    return splits if has_classes and len({*splits.values()}) >= min(2, len(folders)) else {}


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _is_shown(path.name) and path.is_dir())


def _pictures(root: Path, depth: int) -> Iterator[Record]:
    """Yields the pictures under `root`. Each one's label is its folder, `depth` levels down."""
    endings, others = {*Image.registered_extensions(), *OTHER_PICTURES} - {*NOT_PICTURES}, []
    visited = set()
    for folder, subfolders, files in os.walk(root, followlinks=True, onerror=_raise):
        visited.add(Path(folder).resolve())
        shown = sorted(filter(_is_shown, subfolders))
        subfolders[:] = [name for name in shown if Path(folder, name).resolve() not in visited]
        if {"test", "images"} & {*map(str.lower, subfolders)}:
            for name in [name for name in subfolders if name.lower() in MASKS]:
                subfolders.remove(name)
                warn(f"{Path(folder, name)} is taken to hold masks, and is left out.")
        for path in (Path(folder, name) for name in sorted(files) if _is_shown(name)):
            parts = path.relative_to(root).parts
            if path.suffix.lower() in endings:
                label = parts[depth - 1] if len(parts) > depth else None
                yield Record(str(path), {IMAGE_COLUMN: str(path), FOLDER_LABEL: label})
            else:
                others.append(path.name)
    if others:
        warn(f"These files in {root} are not pictures, and are left out: {listed(others, 3)}.")


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in LITTER


def _raise(error: OSError) -> None:
    raise error
