"""What the flags and the head say about a data file, and one row of it."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Layout:
    text_column: str | None = None
    label_column: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    pair_column: str | None = None
    group_column: str | None = None
    id_column: str | None = None
    # The input columns of a head on numbers; empty if it has no names for them.
    features: list[str] | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'--decimal {self.decimal} is not valid; use "." or ",".')


@dataclass(frozen=True)
class Record:
    """`place` says where to find it, as in "reviews.csv, line 7"."""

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
