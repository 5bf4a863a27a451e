"""One row of a data file, and the kinds of cell that it may hold."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Record:
    """One row of a data file. `place` says where to find it, as in "reviews.csv, line 7"."""

    place: str
    cells: dict[str, Any]


class ErrorCell(str):
    """What a failed formula shows, such as #N/A. It is neither a text nor a label."""


class Typed(float):
    """A number that remembers its spelling, since as a code 250.10 is not 250.1."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __str__(self) -> str:
        return self.spelling


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def is_blank(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())
