"""The rows of a table or of a folder of images, one at a time."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from natpn_head.basics.notices import listed, require, warn
from natpn_head.cli.decoding import encoding_of, open_text
from natpn_head.cli.delimited import read_delimited
from natpn_head.cli.layout import Record

DELIMITED, JSON_LINES, PARQUET = (
    (".csv", ".tsv", ".txt", ".tab"),
    (".jsonl", ".ndjson", ".json"),
    (".parquet",),
)
IMAGE_COLUMN, FOLDER_LABEL = "path", "label"
JSON_FIX = "Write one JSON object on each line."
LITTER = ("thumbs.db", "desktop.ini", "__macosx")
# Pictures that Pillow needs a plug-in for: named as unreadable, never skipped in silence.
OTHER_PICTURES = (".heic", ".heif", ".jxl", ".avif")
NOT_PICTURES = (".pdf", ".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps")


class Records:
    """Can be walked more than once."""

    def __init__(self, path: Path, wanted: list[str], encoding: str | None) -> None:
        self.path, self._wanted, self._ending = path, wanted, path.suffix.lower()
        self.is_folder = path.is_dir()
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        if not self.is_folder and self._ending not in (*DELIMITED, *JSON_LINES, *PARQUET):
            raise ValueError(
                f"{path} is not a .csv, .tsv, .jsonl or .parquet file, or a folder. Save it as one."
            )
        is_text = not self.is_folder and self._ending not in PARQUET
        self._encoding = encoding_of(path, encoding) if is_text else ""

    def __iter__(self) -> Iterator[Record]:
        try:
            if self.is_folder:
                yield from _images(self.path)
            elif self._ending in PARQUET:
                yield from _parquet(self.path)
            elif self._ending in JSON_LINES:
                yield from _json_lines(self.path, self._encoding)
            else:
                yield from read_delimited(self.path, self._encoding, self._wanted)
        except UnicodeError as error:
            raise ValueError(
                f"{self.path} is not all {self._encoding}; name its encoding with --encoding."
            ) from error


def _json_lines(path: Path, encoding: str) -> Iterator[Record]:
    for place, cells in _json_values(path, encoding):
        if not isinstance(cells, dict):
            raise ValueError(f"{place} holds a {type(cells).__name__}. {JSON_FIX}")
        yield Record(place, cells)


def _json_values(path: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    """One per line, or the elements of one array, which cannot be streamed."""
    with open_text(path, encoding) as file:
        lines = ((number, line.strip().strip("\ufeff\x1a")) for number, line in enumerate(file, 1))
        for index, (number, text) in enumerate(line for line in lines if line[1]):
            if index == 0 and text.startswith("["):
                values = _parsed(text + file.read(), str(path))
                yield from ((f"{path}, record {n}", value) for n, value in enumerate(values, 1))
            else:
                yield f"{path}, line {number}", _parsed(text, f"{path}, line {number}")


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{place} is not valid JSON. {JSON_FIX}") from error


def _parquet(path: Path) -> Iterator[Record]:
    try:
        with require("pyarrow.parquet", "parquet").ParquetFile(path) as file:
            rows = (cells for batch in file.iter_batches(256) for cells in batch.to_pylist())
            for number, cells in enumerate(rows, 1):
                yield Record(f"{path}, row {number}", cells)
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from error


def _images(root: Path) -> Iterator[Record]:
    """In sorted order; a picture's label is the sub-folder of `root` that it is under."""
    endings, others = {*Image.registered_extensions(), *OTHER_PICTURES} - {*NOT_PICTURES}, []
    visited = set()
    for folder, subfolders, files in os.walk(root, followlinks=True, onerror=_raise):
        visited.add(Path(folder).resolve())
        subfolders[:] = sorted(
            n for n in subfolders if _is_shown(n) and Path(folder, n).resolve() not in visited
        )
        for path in (Path(folder, name) for name in sorted(files) if _is_shown(name)):
            parts = path.relative_to(root).parts
            if path.suffix.lower() in endings:
                label = parts[0] if len(parts) > 1 else None
                yield Record(str(path), {IMAGE_COLUMN: str(path), FOLDER_LABEL: label})
            else:
                others.append(path.name)
    if others:
        warn(f"These files in {root} are not pictures, and are left out: {listed(others, 3)}.")


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in LITTER


def _raise(error: OSError) -> None:
    raise error
