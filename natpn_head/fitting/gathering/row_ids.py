"""Gives each training row its id, and finds the remembered row, if any, that a new one corrects."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from natpn_head.basics.notices import warn
from natpn_head.data.ids import Id, checked_id, packed, unpacked
from natpn_head.data.rows import Table
from natpn_head.data.source import Source
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.labels.base import plain


class Row(NamedTuple):
    """An input's id, its hash, and its group's hash, which is its own if it was given no group."""

    id: Id
    key: int
    group: int


@dataclass(frozen=True)
class RowIds:
    """The `ids` of `count` inputs that follow an `earlier` sample; None to number them on.

    A row replaces the earlier row of the same id. Ids that come from a frame's index do so only
    where the input is the same too, since two frames often share an index by accident.
    """

    count: int
    ids: list[Id] | None
    were_passed: bool
    earlier: Sample | None

    @classmethod
    def of(cls, source: Source, given: Any, earlier: Sample | None = None) -> Self:
        if given is None:
            return cls(source.count(), _index_of(source.index), False, earlier)
        return cls(source.count(), checked_ids(source, given), True, earlier)

    def named(self, sample: Sample, has_groups: bool) -> Sample:
        """The sample with ids. A row that corrects another has its id, and by default its group."""
        table, start = sample.table, 0 if self.earlier is None else self.earlier.next_id
        old = {} if self.earlier is None else {str(x.id): x for x in rows_of(self.earlier.table)}
        owners = table.owners.tolist()
        columns = zip(owners, table.keys.tolist(), table.groups.tolist(), strict=True)
        new = {owner: Row(start + owner, key, group) for owner, key, group in columns}
        ids = self._usable_ids(new, old)
        names = {owner: row.id if ids is None else ids[owner] for owner, row in new.items()}
        if ids is None:
            names |= _corrected(new, list(old.values()))
        table = replace(table, ids=packed(names[owner] for owner in owners))
        if old and not has_groups:
            groups = {}
            for owner, row in new.items():
                before = old.get(str(names[owner]), row)
                groups[owner] = row.group if before.group == before.key else before.group
            table = replace(table, groups=torch.tensor([groups[owner] for owner in owners]))
        numbers = [int(x) + 1 for x in map(str, ids or []) if x.isdecimal() and len(x) < 19]
        return replace(sample, table=table, next_id=max([start + self.count, *numbers]))

    def _usable_ids(self, new: dict[int, Row], old: dict[str, Row]) -> list[Id] | None:
        """`ids`, unless they come from an index that would replace rows of other inputs."""
        if self.ids is None or self.were_passed:
            return self.ids
        for owner, row in new.items():
            if old.get(str(self.ids[owner]), row).key != row.key:
                warn(
                    f"The index holds {self.ids[owner]!r}, which is another row's id, so these "
                    "rows are numbered instead. To replace rows, pass their ids as ids=."
                )
                return None
        return self.ids


def checked_ids(source: Source, given: Any) -> list[Id]:
    """The ids that a user passed, one for each input and no two alike."""
    rows = source.per_input(given, "ids")
    ids = [checked_id(value, f"of row {row}") for row, value in enumerate(rows)]
    first: dict[str, int] = {}
    for row, value in enumerate(ids):
        if first.setdefault(str(value), row) != row:
            raise ValueError(
                f"Rows {first[str(value)]} and {row} both have the id {value!r}. Give each "
                "its own; rows that belong together share a value in groups."
            )
    return ids


def rows_of(table: Table) -> list[Row]:
    """One entry for each input in the table."""
    columns = (unpacked(table.row_ids()), table.keys.tolist(), table.groups.tolist())
    return list(dict.fromkeys(map(Row, *columns)))


def _corrected(new: dict[int, Row], old: list[Row]) -> dict[int, Id]:
    """For each new row without an id that corrects an old row, that row's id.

    Rows are paired one to one if they have the same input, and are not of two different groups.
    Where an input has more old rows than new ones, nothing says which is meant, so none is.
    """
    copies: dict[int, list[Row]] = defaultdict(list)
    for row in old:
        copies[row.key].append(row)
    arrivals: dict[tuple[int, int], list[int]] = defaultdict(list)
    for owner, row in new.items():
        arrivals[row.key, row.group].append(owner)
    paired: dict[int, Id] = {}
    for (key, group), owners in arrivals.items():
        candidates = [x for x in copies[key] if group == key or x.group in (key, group)]
        if len(candidates) <= len(owners):
            paired |= {owner: x.id for owner, x in zip(owners, candidates, strict=False)}
            taken = set(candidates)
            copies[key] = [x for x in copies[key] if x not in taken]
    return paired


def _index_of(index: Any) -> list[Id] | None:
    """A Series' or a frame's index, if it says more than the rows' numbers do."""
    values = [] if index is None else [plain(value) for value in index.tolist()]
    if values == list(range(len(values))):
        return None
    try:
        ids = [checked_id(x if type(x) is int else str(x), "") for x in values]
    except ValueError:
        ids = []
    if len(set(map(str, ids))) == len(values):
        return ids
    warn("The index does not name each row once, so the rows' ids are their numbers. Pass ids=.")
    return None
