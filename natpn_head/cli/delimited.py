"""CSV and TSV as people save them: any common separator, titles above the header, blank rows."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from natpn_head.basics.limits import MAX_FIELD
from natpn_head.basics.notices import listed
from natpn_head.cli.decoding import open_text
from natpn_head.cli.layout import Record, folded

SEPARATORS = (",", ";", "\t", "|")
# Stands for "no separator" in a file of one column, whose texts may hold any of the real ones.
NO_SEPARATOR = "\x1f"
HEADER_WITHIN = 50


def read_delimited(path: Path, encoding: str, wanted: list[str]) -> Iterator[Record]:
    """The header is the first line that names most of the `wanted` columns, and the first of them."""
    csv.field_size_limit(MAX_FIELD)
    skipped, separator = _find_header(path, encoding, [folded(name) for name in wanted])
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True, "skipinitialspace": True}
    if separator in ("\t", NO_SEPARATOR) and not _parses(path, encoding, skipped, dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # such files are often written without any quoting
    rows = _rows(path, encoding, skipped, dialect)
    header = [name.strip() for name in next(rows)[1]]
    while not header[-1]:
        header.pop()
    names = _distinct(header)
    for place, cells in rows:
        stripped = [cell.strip() for cell in cells]
        if (
            not any(stripped)
            or [cell.lstrip("\ufeff") for cell in stripped[: len(header)]] == header
        ):
            continue
        if any(stripped[len(names) :]):
            raise ValueError(
                f"{place} has {len(cells)} fields, but the header has {len(names)}. Put quotes "
                f"around any text that holds {separator!r}."
            )
        # A line break inside a text is the same text, whichever system saved it.
        texts = (cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells[: len(names)])
        yield Record(place, dict(itertools.zip_longest(names, texts, fillvalue="")))


def _rows(
    path: Path, encoding: str, skipped: int, dialect: dict[str, Any]
) -> Iterator[tuple[str, list[str]]]:
    with open_text(path, encoding) as file:
        lines = (line.removesuffix("\x1a") for line in itertools.islice(file, skipped, None))
        reader, line = csv.reader(lines, **dialect), skipped + 1
        try:
            for cells in reader:
                yield f"{path}, line {line}", cells
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {line}: {error}. A field takes at most {MAX_FIELD:,} characters, and "
                'one that starts with a quote must end with one; double any " inside it.'
            ) from error


def _parses(path: Path, encoding: str, skipped: int, dialect: dict[str, Any]) -> bool:
    try:
        return all(True for _ in _rows(path, encoding, skipped, dialect))
    except ValueError:
        return False


def _find_header(path: Path, encoding: str, wanted: list[str]) -> tuple[int, str]:
    with open_text(path, encoding) as file:
        lines = [line[:100_000].strip("\r\n") for line in itertools.islice(file, HEADER_WITHIN)]
    splits = [
        (
            number,
            separator,
            next(csv.reader([line], delimiter=separator, skipinitialspace=True), []),
        )
        for number, line in enumerate(lines)
        for separator in SEPARATORS
    ]
    named = [split for split in splits if wanted[0] in map(folded, split[2])]
    if not named:
        if not any(line.strip() for line in lines):
            raise ValueError(f"{path} is empty.")
        widest = max((cells for _, _, cells in splits[: 4 * len(SEPARATORS)]), key=len)
        raise ValueError(
            f"{path} has no column {wanted[0]!r}; its header seems to be "
            f"{listed([cell[:40] for cell in widest])}. Name the column with --text-column."
        )
    number, separator, cells = max(
        named, key=lambda s: (len({*wanted} & {*map(folded, s[2])}), -s[0], len(s[2]))
    )
    return number, separator if len(cells) > 1 else NO_SEPARATOR


def _distinct(header: list[str]) -> list[str]:
    """A repeated name gains a space, so that it keeps its cells and still counts as a repeat."""
    names: list[str] = []
    for number, name in enumerate(header, 1):
        names.append(name + " " * header[: number - 1].count(name) if name else f"column {number}")
    return names
