"""Writes predictions row by row: JSON lines, or a table that is safe to open in a spreadsheet."""

import csv
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from natpn_head.basics.files import replacing

SEPARATORS = {".csv": ",", ".tsv": "\t"}
JSON_ENDINGS = (".jsonl", ".ndjson")
FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
PLAIN_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")

Write = Callable[[dict[str, Any]], object]


def check_ending(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (*SEPARATORS, *JSON_ENDINGS):
        raise ValueError(f"--out {path} must end in .csv, .tsv or .jsonl.")


@contextmanager
def row_writer(path: Path | None, columns: list[str]) -> Iterator[Write]:
    """A file appears only once it is whole."""
    if path is None:
        yield partial(_write_json, sys.stdout, True)
        sys.stdout.flush()
        return
    with (
        replacing(path) as staged,
        staged.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        if path.suffix.lower() in JSON_ENDINGS:
            yield partial(_write_json, file, False)
            return
        table = csv.writer(file, delimiter=SEPARATORS[path.suffix.lower()])
        table.writerow(map(_as_cell, columns))
        yield lambda row: table.writerow(_as_cell(row.get(name)) for name in columns)


def _write_json(file: TextIO, ascii_only: bool, row: dict[str, Any]) -> None:
    file.write(json.dumps(_plain(row), ensure_ascii=ascii_only) + "\n")


def _plain(value: Any) -> Any:
    """As strict JSON can hold it."""
    if isinstance(value, dict):
        return {str(name): _plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return f"({len(value)} bytes)"
    return value if value is None or isinstance(value, str | int) else str(value)


def _as_cell(value: Any) -> Any:
    value = _plain(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = (
        isinstance(value, str) and FORMULA.match(value) and not PLAIN_NUMBER.fullmatch(value)
    )
    return f"'{value}" if is_formula else value
