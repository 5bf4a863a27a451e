"""What `explain`, `audit`, `discover` and `select` return."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, TypeVar

from natpn_head.basics.notices import require
from natpn_head.basics.text_table import format_table, format_value
from natpn_head.data.column import Column
from natpn_head.data.ids import Id
from natpn_head.labels import Label
from natpn_head.prediction import PRINTED_ROWS

T = TypeVar("T")


class Listing(list[T]):
    """A list that prints as a table."""

    _columns: ClassVar[tuple[str, ...]]

    def to_records(self) -> list[dict[str, Any]]:
        """Gives one plain dict per entry, ready for JSON.

        >>> list(head.audit().to_records()[0])
        ['id', 'label', 'suggestion', 'problem', 'score']
        """
        return list(map(self._record, self))

    def to_pandas(self) -> Any:
        """Gives the records as a data frame.

        >>> head.audit().to_pandas().shape
        (100, 5)
        """
        return require("pandas", "pandas").DataFrame(self.to_records(), columns=self._names())

    def __repr__(self) -> str:
        more = f"\n… {len(self)} rows" if len(self) > PRINTED_ROWS else ""
        return self._table(self[:PRINTED_ROWS]) + more

    def _names(self) -> tuple[str, ...]:
        return tuple(self._record(self[0])) if self else self._columns

    def _record(self, entry: Any) -> dict[str, Any]:
        return asdict(entry, dict_factory=_without_empty_place)

    def _table(self, entries: list[T]) -> str:
        return format_table(self._names(), [list(self._record(x).values()) for x in entries])


def _without_empty_place(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A record, which has an `owner` and a `location` only if it is of a part of an input."""
    record = dict(fields)
    is_part = record.get("location") is not None
    return {name: x for name, x in record.items() if is_part or name not in ("owner", "location")}


@dataclass(frozen=True)
class Neighbour:
    """A training row. Its `similarity` is 1 for a copy of the input."""

    id: Id
    label: Any
    similarity: float
    location: Any = None

    def __str__(self) -> str:
        label = "" if self.label is None else f": {format_value(self.label)}"
        place = "" if self.location is None else f" at {self.location}"
        return f"{self.id}{place}{label} ({self.similarity:.2f})"


@dataclass(frozen=True)
class Explanation:
    """Why an item got its decision. Each of `signals` is the share of familiar ones that score as low."""

    value: Any
    decision: str
    reason: str
    signals: dict[str, float]
    neighbours: list[Neighbour]
    owner: int | None = None
    location: Any = None


class Explanations(Listing[Explanation]):
    """What `explain` returns: per input, its `value`, `decision`, `reason`, `signals`, `neighbours`.

    Per token or pixel there is an entry for each, with the `owner` input and its `location` there.

    >>> list(head.explain([3, 3, 3, 3])[0].signals)
    ['evidence', 'confidence']
    """

    _columns = ("value", "decision", "reason", "signals", "neighbours")

    def _table(self, entries: list[Explanation]) -> str:
        names = [*self._names()[len(self._columns) :], "value", "decision"]
        rows = [[*map(vars(x).get, names), next(iter(x.neighbours), "")] for x in entries]
        table = format_table([*names, "nearest row"], rows)
        return _with_last_column(table, ["reason", *(x.reason for x in entries)])


@dataclass(frozen=True)
class Finding:
    """A training row. It has a `problem` where its `score`, from 0 to 1, is over a half."""

    id: Id
    label: Any
    suggestion: Any
    problem: str | None
    score: float
    location: Any = None


class Audit(Listing[Finding]):
    """What `audit` returns: per row, its `id`, `label`, `suggestion`, `problem` and `score`.

    Per token or pixel there is a row for each, with its `location` in the input of that `id`.

    Attributes:
        overlaps: (class, class, the share of their rows that are taken for the other), worst first.

    >>> [(row.id, row.problem) for row in head.relabel({0: "high"}).audit() if row.problem]
    [(0, 'mislabelled')]
    """

    _columns = ("id", "label", "suggestion", "problem", "score")

    def __init__(
        self, findings: Iterable[Finding], overlaps: list[tuple[Label, Label, float]]
    ) -> None:
        super().__init__(findings)
        self.overlaps = overlaps

    def __repr__(self) -> str:
        lines = [super().__repr__(), f"Rows with a problem: {sum(bool(x.problem) for x in self)}."]
        for first, second, share in self.overlaps[:PRINTED_ROWS]:
            lines.append(f"{first!r} and {second!r} overlap in {share:.0%} of their rows.")
        return "\n".join(lines)


@dataclass(frozen=True)
class Group:
    """A candidate for a new class. `examples` are the positions of its most central inputs."""

    group: int
    size: int
    examples: list[int]
    keywords: list[str]
    texts: list[str]


class Discovery(Listing[Group]):
    """What `discover` returns: per group, its `size`, `examples`, `keywords` and `texts`.

    Attributes:
        groups: Per input, or per position, its group's number or -1. Comparing with a number gives a mask.

    >>> [group.size for group in head.discover(features[:40:2] + 20)]
    [20]
    """

    _columns = ("group", "size", "examples", "keywords", "texts")

    def __init__(self, found: Iterable[Group], groups: list[Any], depth: int = 1) -> None:
        super().__init__(found)
        self.groups = Column(groups, depth)

    def _table(self, entries: list[Group]) -> str:
        if not any(x.texts for x in entries):
            return format_table(self._columns[:3], [[x.group, x.size, x.examples] for x in entries])
        rows = [[x.group, x.size, ", ".join(x.keywords)] for x in entries]
        texts = [" ".join("".join(x.texts[:1]).split())[:80] for x in entries]
        return _with_last_column(
            format_table(["group", "size", "keywords"], rows), ["example", *texts]
        )


class Selection(Listing[int]):
    """What `select` returns: a list of positions. Its records say what the head makes of each.

    >>> list(head.select(fresh_features, 2).to_records()[0])
    ['position', 'value', 'decision']
    """

    _columns = ("position", "value", "decision")

    def __init__(self, answers: dict[int, tuple[Any, str, Any]]) -> None:
        super().__init__(answers)
        self._answers = answers

    def _record(self, entry: int) -> dict[str, Any]:
        names = (*self._columns, "location")
        return _without_empty_place(zip(names, (entry, *self._answers[entry]), strict=True))


def _with_last_column(table: str, cells: list[str]) -> str:
    """Adds a last column to a formatted table, without shortening its cells."""
    lines = table.replace("\r", " ").split("\n")
    if len(lines) != len(cells):  # a label holds a line break
        return "\n".join([table, *cells[1:]])
    width = max(map(len, lines))
    return "\n".join(f"{line:{width}}  {cell}" for line, cell in zip(lines, cells, strict=True))
