"""What the flags say about a data file, and one row of it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Layout:
    text_column: str | None = None
    label_column: str | None = None
    encoding: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'--decimal {self.decimal} is not valid; use "." or ",".')


@dataclass(frozen=True)
class Record:
    """`place` says where to find it, as in "reviews.csv, line 7"."""

    place: str
    cells: dict[str, Any]


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()
