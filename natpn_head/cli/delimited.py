"""CSV and TSV. The separator is the one that splits the header into the columns wanted."""

import csv
import itertools
from collections.abc import Iterator
from typing import Any

from natpn_head.basics.limits import MAX_FIELD
from natpn_head.basics.notices import warn
from natpn_head.cli import tables
from natpn_head.cli.cells import Record
from natpn_head.cli.files import DataFile

SEPARATORS = (",", ";", "\t", "|")
# Stands for "no separator" in a file of one column, whose texts may hold any of the real ones.
NO_SEPARATOR = "\x1f"


def read_delimited(file: DataFile, wanted: list[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_FIELD)
    skipped, separator = _find_header(file, wanted)
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True, "skipinitialspace": True}
    if separator in ("\t", NO_SEPARATOR) and not _has_sound_quotes(file, skipped, dialect):
        dialect["quoting"] = csv.QUOTE_NONE  # such files are often written without any quoting
    merged = []

    def watched() -> Iterator[tables.Row]:
        for place, cells in _rows(file, skipped, dialect):
            if _swallows_rows(cells, separator):
                merged.append(place)
            yield place, cells

    yield from tables.records_of(watched(), f"Put quotes around any text that holds {separator!r}.")
    if merged:
        warn(
            f"{merged[0]}: a quote joins several lines that look like rows into one text. If they "
            'are rows, put that text in quotes and double the " inside it.'
        )


def _rows(file: DataFile, skipped: int, dialect: dict[str, Any]) -> Iterator[tables.Row]:
    with file.text() as text:
        lines = (line.removesuffix("\x1a") for line in itertools.islice(text, skipped, None))
        reader, line = csv.reader(lines, **dialect), skipped + 1
        try:
            for cells in reader:
                yield f"{file.name}, line {line}", cells
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{file.name}, line {line}: {error}. A field takes at most {MAX_FIELD:,} characters, "
                'and one that starts with a quote must end with one; double any " inside it.'
            ) from error


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Whether a row spans lines of which each would be a whole row by itself."""
    joined = separator.join(cells)
    if len(cells) < 2 or not ("\n" in joined or "\r" in joined):
        return False
    return all(line.count(separator) == len(cells) - 1 for line in joined.splitlines() if line)


def _has_sound_quotes(file: DataFile, skipped: int, dialect: dict[str, Any]) -> bool:
    try:
        rows = _rows(file, skipped, dialect)
        return not any(_swallows_rows(cells, dialect["delimiter"]) for _, cells in rows)
    except ValueError:
        return False


def _find_header(file: DataFile, wanted: list[str]) -> tuple[int, str]:
    """The first line that names most of the `wanted` columns, and its separator."""
    with file.text() as text:
        lines = [x[:100_000].strip("\r\n") for x in itertools.islice(text, tables.HEADER_WITHIN)]
    splits = {
        (number, separator): next(csv.reader([x], delimiter=separator, skipinitialspace=True), [])
        for number, x in enumerate(lines)
        for separator in SEPARATORS
    }
    named = [key for key, cells in splits.items() if tables.names_found(cells, wanted)]
    if not named:
        raise tables.no_header(file.name, list(splits.values())[: 4 * len(SEPARATORS)], wanted[0])
    number, separator = max(
        named, key=lambda key: (tables.names_found(splits[key], wanted), -key[0], len(splits[key]))
    )
    header = splits[number, separator]
    tables.check_above(file.name, [splits[n, separator] for n in range(number)], header, wanted[0])
    return number, separator if len(header) > 1 else NO_SEPARATOR
