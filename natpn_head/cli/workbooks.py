"""Reads workbooks. The table is on the first visible sheet that names the columns wanted."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from natpn_head.basics.notices import listed, require, warn
from natpn_head.cli import tables
from natpn_head.cli.cells import ErrorCell, Record, Typed, folded, is_blank
from natpn_head.cli.files import DataFile


def read_workbook(file: DataFile, wanted: list[str]) -> Iterator[Record]:
    calamine = require("python_calamine", "excel")
    try:
        with file.bytes() as contents:
            if zipfile.is_zipfile(contents) and (part := zipfile.ZipFile(contents).testzip()):
                raise zipfile.BadZipFile(f"{part} is damaged")  # calamine skips the checksums
            contents.seek(0)
            book = calamine.load_workbook(contents)
        shown = (x for x in book.sheets_metadata if x.visible == calamine.SheetVisibleEnum.Visible)
        merges = dict(_with_merges(book, sheet.name) for sheet in shown)
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{file.name} cannot be read as a workbook ({error}). It is damaged or has a password; "
            "save it again as .xlsx, without one."
        ) from error
    sheet, header = _find_table(file.name, list(merges), wanted)
    name, rows = f"{file.name}, sheet {sheet.name}", sheet.to_python(skip_empty_area=False)
    rows = [[int(x) if type(x) is float and x.is_integer() else x for x in row] for row in rows]
    used = [at for at, x in enumerate(rows[header]) if folded(str(x)) in map(folded, wanted)]
    is_checked = _add_details(rows, file, sheet.name)
    cells = (cell for row in rows[header:] for at in used for cell in row[at : at + 1])
    if any(isinstance(x, ErrorCell) or (x == "" and not is_checked) for x in cells):
        warn(f"{name} has cells without a value, which may be failed or uncomputed formulas.")
    for (top, column), (bottom, _) in merges[sheet]:
        for row in rows[top + 1 : bottom + 1]:
            if not all(map(is_blank, row)):
                row[column : column + 1] = rows[top][column : column + 1]
    placed = ((f"{name}, row {n}", row) for n, row in enumerate(rows[header:], header + 1))
    yield from tables.records_of(placed, "Give every column a name.")


def _with_merges(book: Any, title: str) -> tuple[Any, list[Any]]:
    """A sheet, and its ranges of merged cells. In an .ods file calamine can find none."""
    try:
        sheet = book.get_sheet_by_name(title, load_merged_cells=True)
    except require("python_calamine", "excel").MergedCellsNotSupported:
        return book.get_sheet_by_name(title, load_merged_cells=False), []
    return sheet, sheet.merged_cell_ranges


def _find_table(name: str, sheets: list[Any], wanted: list[str]) -> tuple[Any, int]:
    """The sheet that names most of the `wanted` columns, and the index of its header row."""
    tops = {x: x.to_python(skip_empty_area=False, nrows=tables.HEADER_WITHIN) for x in sheets}
    found = {
        (sheet, number): count
        for sheet, top in tops.items()
        for number, cells in enumerate(top)
        if (count := tables.names_found(cells, wanted))
    }
    if not found:
        raise tables.no_header(name, [row for top in tops.values() for row in top[:4]], wanted[0])
    sheet, number = max(found, key=found.__getitem__)
    tables.check_above(name, tops[sheet][:number], tops[sheet][number], wanted[0])
    if others := sorted({other.name for other, _ in found if other is not sheet}):
        warn(
            f"Only the sheet {sheet.name!r} of {name} is read, not {listed(others)}. Save "
            "another sheet as a file of its own to use it."
        )
    return sheet, number


def _add_details(rows: list[list[Any]], file: DataFile, title: str) -> bool:
    """Adds the errors, formulas and number formats that calamine omits, if openpyxl can read them."""
    load = require("openpyxl", "excel").load_workbook
    with file.bytes() as contents, warnings.catch_warnings(action="ignore"):
        try:
            sheets = [load(contents, read_only=True, data_only=x)[title] for x in (True, False)]
        except Exception:  # it fails in many ways on all but plain .xlsx
            return False
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs state a smaller table than they write
        for number, (stored, written) in enumerate(zip(*sheets, strict=True)):
            rows += [[]] * (number == len(rows))
            row = rows[number] + [""] * (len(stored) - len(rows[number]))
            rows[number] = [*map(_shown, row, stored, written), *row[len(stored) :]]
    return True


def _shown(plain: Any, cell: Any, written: Any) -> Any:
    """A cell as its sheet shows it: a code such as 001 or 250.10 is a number with a format."""
    if cell.data_type == "e":
        return ErrorCell(cell.value)
    if written.data_type == "f" and cell.value is None and cell.data_type != "str":
        return ErrorCell("#FORMULA WITHOUT A STORED VALUE")
    value = plain if cell.value is None or isinstance(cell.value, str) else cell.value
    digits = type(value) in (int, float) and re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format)
    if not digits or digits[0] == "0":
        return value
    shown = f"{value:0{len(digits[0])}.{len(digits[2] or '')}f}"
    return value if float(shown) != value else Typed(shown) if digits[2] else shown
