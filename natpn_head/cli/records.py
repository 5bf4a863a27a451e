"""The rows of a table or of a folder of images, one at a time."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from natpn_head.basics.notices import require
from natpn_head.cli.cells import Record, Typed, folded
from natpn_head.cli.delimited import read_delimited
from natpn_head.cli.files import DataFile
from natpn_head.cli.folders import read_folder
from natpn_head.cli.workbooks import read_workbook
from natpn_head.data.parquet import class_names

JSON_FIX = "Write one JSON object on each line."


class Records:
    """Can be walked more than once. `wanted` are the columns that tell which row is the header."""

    def __init__(
        self, path: Path, wanted: list[str], encoding: str | None, split: str | None
    ) -> None:
        self.path, self._wanted, self._split = path, wanted, split
        self.is_folder, self.name = path.is_dir(), str(path)
        if self.is_folder:
            return
        self._file = DataFile(path, encoding)
        self.name = self._file.name
        if self._file.ending not in READERS:
            raise ValueError(f"{path} is not a folder, and ends in none of {', '.join(READERS)}.")

    def __iter__(self) -> Iterator[Record]:
        if self.is_folder:
            yield from read_folder(self.path, self._split)
            return
        try:
            yield from READERS[self._file.ending](self._file, self._wanted)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.name} is cut or damaged ({error}). Copy it again.") from error
        except UnicodeError as error:
            raise ValueError(
                f"{self.name} is not all {self._file.encoding.removesuffix('-sig')} text; name its "
                "encoding with --encoding."
            ) from error

    def class_names(self, column: str) -> list[str] | None:
        """What a column's numbers stand for, as a Hugging Face data set notes in Parquet."""
        if self.is_folder or READERS[self._file.ending] is not _parquet:
            return None
        with self._file.bytes() as contents:
            schema = require("pyarrow.parquet", "parquet").read_schema(contents)
        return class_names(
            schema, next((x for x in schema.names if folded(x) == folded(column)), "")
        )


def _json_lines(file: DataFile, _: list[str]) -> Iterator[Record]:
    """Reads an object from each line, or else one array of objects, which cannot be streamed."""
    with file.text() as text:
        lines = ((number, line.strip().strip("\ufeff\x1a")) for number, line in enumerate(text, 1))
        for index, (number, line) in enumerate(line for line in lines if line[1]):
            if index == 0 and line.startswith("["):
                values = enumerate(_parsed(line + text.read(), file.name), 1)
                yield from (_record(f"{file.name}, record {n}", x) for n, x in values)
            else:
                yield _record(place := f"{file.name}, line {number}", _parsed(line, place))


def _record(place: str, cells: Any) -> Record:
    if not isinstance(cells, dict):
        raise ValueError(f"{place} holds a {type(cells).__name__}. {JSON_FIX}")
    return Record(place, cells)


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text, strict=False, parse_float=Typed)
    except (json.JSONDecodeError, RecursionError) as error:
        start = getattr(error, "pos", 0)
        near = text[max(start - 10, 0) : start + 20]
        raise ValueError(f"{place} is not valid JSON near {near!r}. {JSON_FIX}") from error


def _parquet(file: DataFile, _: list[str]) -> Iterator[Record]:
    try:
        with file.bytes() as contents:
            batches = require("pyarrow.parquet", "parquet").ParquetFile(contents).iter_batches(256)
            for number, cells in enumerate((x for batch in batches for x in batch.to_pylist()), 1):
                yield Record(f"{file.name}, row {number}", cells)
    except ValueError as error:
        raise ValueError(f"{file.name} cannot be read as Parquet: {error}") from error


READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".tab"), read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json_lines),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_workbook),
    ".parquet": _parquet,
}
