"""Writes rows: JSON lines, or a table in which no text can run as a formula."""

import csv
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from natpn_head.basics.files import replacing
from natpn_head.basics.notices import require
from natpn_head.basics.text_table import json_ready

SEPARATORS = {".csv": ",", ".tsv": "\t"}
JSON_ENDINGS = (".jsonl", ".ndjson")
FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
PLAIN_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
# A workbook spells these as _xHHHH_, and so too the underscore of a text that looks like that.
ESCAPED = re.compile(r"[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
LONGEST_CELL = 32_767

Write = Callable[[dict[str, Any]], object]


def check_ending(path: Path | None) -> None:
    if path is not None and path.suffix.lower() == ".xlsx":
        require("openpyxl", "excel")
    elif path is not None and path.suffix.lower() not in (*SEPARATORS, *JSON_ENDINGS):
        raise ValueError(f"--out {path} must end in .xlsx, .csv, .tsv or .jsonl.")


@contextmanager
def row_writer(path: Path | None, columns: list[str], for_excel: bool = True) -> Iterator[Write]:
    """Gives a function that writes a row. `for_excel` starts CSV with the mark that says UTF-8."""
    if path is None:
        yield partial(_write_json, sys.stdout, True)
        sys.stdout.flush()
        return
    ending = path.suffix.lower()
    encoding = "utf-8-sig" if for_excel and ending in SEPARATORS else "utf-8"
    with replacing(path) as staged:
        if ending == ".xlsx":
            book = require("openpyxl", "excel").Workbook()
            _append(book.active, columns)
            yield lambda row: _append(book.active, list(map(row.get, columns)))
            book.save(staged)
            return
        with staged.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            if ending in JSON_ENDINGS:
                yield partial(_write_json, file, False)
                return
            table = csv.writer(file, delimiter=SEPARATORS[ending])
            table.writerow(map(_as_cell, columns))
            yield lambda row: table.writerow(_as_cell(row.get(name)) for name in columns)


def _append(sheet: Any, values: list[Any]) -> None:
    """Adds a row to a worksheet. Texts, long whole numbers and what is typed in later stay text."""
    cells = [require("openpyxl.cell", "excel").Cell(sheet) for _ in values]
    for cell, value in zip(cells, map(_flat, values), strict=True):
        if isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e15):
            cell.value = value
            continue
        text = ESCAPED.sub(lambda x: f"_x{ord(x[0]):04X}_", "" if value is None else str(value))
        if len(text) > LONGEST_CELL:
            raise ValueError(f"The text {text[:40]!r}… is too long for a workbook. Write .jsonl.")
        cell.value, cell.data_type, cell.number_format = text or None, "s", "@"
    sheet.append(cells)


def _write_json(file: TextIO, ascii_only: bool, row: dict[str, Any]) -> None:
    file.write(json.dumps(json_ready(row), ensure_ascii=ascii_only) + "\n")


def _flat(value: Any) -> Any:
    value = json_ready(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _as_cell(value: Any) -> Any:
    is_risky = isinstance(value := _flat(value), str) and FORMULA.match(value)
    return f"'{value}" if is_risky and not PLAIN_NUMBER.fullmatch(value) else value
