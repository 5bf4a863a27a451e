"""Excel workbooks. The table is on the first visible sheet that names the columns wanted."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from natpn_head.basics.notices import listed, require, warn
from natpn_head.cli import tables
from natpn_head.cli.files import DataFile
from natpn_head.cli.layout import Record, Typed, is_blank


class ErrorCell(str):
    """What a failed formula shows, such as #N/A. It is neither a text nor a label."""


def read_workbook(file: DataFile, wanted: list[str]) -> Iterator[Record]:
    openpyxl = require("openpyxl", "excel")
    with file.bytes() as contents:
        try:
            with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
                book = openpyxl.load_workbook(contents, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
            raise ValueError(
                f"{file.name} cannot be read as a workbook ({error}). Save it again as .xlsx, "
                "without a password."
            ) from error
        sheet, skipped = _find_table(file.name, book, wanted)
        rows = (
            (f"{file.name}, sheet {sheet.title}, row {number}", cells)
            for number, cells in enumerate(_rows(sheet), 1)
            if number > skipped
        )
        yield from tables.records_of(rows, "Give every column a name.")


def _find_table(name: str, book: Any, wanted: list[str]) -> tuple[Any, int]:
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tops = [list(itertools.islice(_rows(sheet), tables.HEADER_WITHIN)) for sheet in sheets]
    found = {
        (index, number): count
        for index, top in enumerate(tops)
        for number, cells in enumerate(top)
        if (count := tables.names_found(cells, wanted))
    }
    if not found:
        raise tables.no_header(name, [row for top in tops for row in top[:4]], wanted[0])
    index, number = max(found, key=found.__getitem__)
    tables.check_above(name, tops[index][:number], tops[index][number], wanted[0])
    if others := sorted({sheets[other].title for other, _ in found if other != index}):
        warn(
            f"Only the sheet {sheets[index].title!r} of {name} is read, not {listed(others)}. Save "
            "another sheet as a file of its own to use it."
        )
    return sheets[index], number


def _rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some programs state a smaller table than they write
    for row in sheet.iter_rows():
        cells = [_shown(cell) for cell in row]
        yield [] if all(map(is_blank, cells)) else cells


def _shown(cell: Any) -> Any:
    """A code that a sheet shows as 001 or 250.10 is stored as a number and a format."""
    value = cell.value
    if cell.data_type == "e":
        return ErrorCell(value)
    if isinstance(value, str):  # openpyxl leaves the escape of a carriage return in place
        return value.replace("_x000D_", "\r")
    digits = type(value) in (int, float) and re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format)
    if not digits or digits[0] == "0":
        return "" if value is None else value
    shown = f"{value:0{len(digits[0])}.{len(digits[2] or '')}f}"
    return value if float(shown) != value else Typed(shown) if digits[2] else shown
