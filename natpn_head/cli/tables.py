"""Rows of cells as records: finds the header, and accounts for every row that is left out."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from natpn_head.basics.notices import listed, warn
from natpn_head.cli.cells import Record, folded, is_blank

Row = tuple[str, list[Any]]  # (place, cells)

HEADER_WITHIN = 50
ANY_COLUMNS = "*"  # as the column wanted, it makes the first row of several cells the header


class AnyOf(str):
    """The name of a wanted column, in whose place one of the `others` may stand."""

    others: Sequence[str] = ()


def names_found(cells: Sequence[Any], wanted: list[str]) -> int:
    """How many of the `wanted` columns a row names; 0 unless it names the first."""
    names = {folded(f"{cell:g}" if type(cell) is float else str(cell)) for cell in cells}
    if wanted[0] == ANY_COLUMNS:
        return _filled(cells) > 1
    first = {*map(folded, [wanted[0], *getattr(wanted[0], "others", ())])}
    return len(names & {*first, *map(folded, wanted)}) if names & first else 0


def no_header(name: str, rows: Sequence[Sequence[Any]], column: str) -> ValueError:
    filled = [[str(cell)[:40] for cell in row if not is_blank(cell)] for row in rows]
    if not any(filled):
        return ValueError(f"{name} is empty.")
    return ValueError(
        f"{name} has no column {column!r}; its header seems to be {listed(max(filled, key=len))}. "
        "Name the column with --text-column."
    )


def check_above(name: str, above: list[list[Any]], header: list[Any], column: str) -> None:
    """Titles may stand above the header, but a row of data that holds its name is no header."""
    above = [row for row in above if not all(map(is_blank, row))]
    if not above or str(above[0][0]).lower().startswith("sep="):
        return
    if str(above[0][0]).startswith("```"):
        raise ValueError(f"{name} is inside a Markdown code fence. Remove the lines with ```.")
    has_number = any(re.fullmatch(r"[-+]?[\d.]+", str(cell).strip()) for cell in header)
    if has_number and _filled(above[0]) >= _filled(header):
        raise no_header(name, above[:1], column)
    first = next(str(cell) for cell in above[0] if not is_blank(cell))
    warn(f"{name}: {len(above)} row(s) above the header are left out, from {first[:40]!r} on.")


def records_of(rows: Iterable[Row], too_wide: str) -> Iterator[Record]:
    """The first row is the header. `too_wide` is the advice for a row that has more cells."""
    rows = iter(rows)
    header = _stripped(next(rows)[1])
    while not header[-1]:
        header.pop()
    names, is_list = _distinct(header), len(header) == 1
    blank: list[str] = []
    left_out: list[str] = []
    for place, cells in rows:
        if all(map(is_blank, cells)) and not (is_list and cells == [""]):
            blank.append(place)  # only those between rows count
            continue
        if is_list:  # here a blank line is how a spreadsheet saves an empty cell
            yield from (Record(gap, dict.fromkeys(names, "")) for gap in blank)
        else:
            left_out += blank
        blank = []
        if not is_list and _stripped(cells[: len(header)]) == header:
            left_out.append(place)
        elif not all(map(is_blank, cells[len(names) :])):
            raise ValueError(
                f"{place} has {len(cells)} fields, but the header has {len(names)}. {too_wide}"
            )
        else:
            own = map(_with_plain_breaks, cells[: len(names)])
            yield Record(place, dict(itertools.zip_longest(names, own, fillvalue="")))
    if left_out:
        warn(
            f"{len(left_out)} blank or repeated header row(s) are left out, from {left_out[0]} on."
        )


def _filled(cells: Sequence[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def _stripped(cells: Sequence[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip().lstrip("\ufeff") for cell in cells]


def _with_plain_breaks(cell: Any) -> Any:
    """A line break inside a text is the same text, whichever system saved it."""
    return cell.replace("\r\n", "\n").replace("\r", "\n") if type(cell) is str else cell


def _distinct(header: list[str]) -> list[str]:
    """A repeated name gains a space, so that it keeps its cells and still counts as a repeat."""
    return [x + " " * header[:n].count(x) if x else f"column {n + 1}" for n, x in enumerate(header)]
