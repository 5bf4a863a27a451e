"""Gives each training row its id."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from natpn_head.basics.notices import warn
from natpn_head.data.ids import Id, checked_id, packed, unpacked
from natpn_head.data.rows import Table
from natpn_head.data.source import Source
from natpn_head.fitting.sample import Sample
from natpn_head.labels.base import plain


@dataclass(frozen=True)
class RowIds:
    """The `ids` of `count` inputs that follow an `earlier` sample; None to number them on.

    Only ids that the user passed replace rows. Two frames often share an index by accident.
    """

    count: int
    ids: list[Id] | None
    were_passed: bool
    earlier: Sample | None

    @classmethod
    def of(cls, source: Source, inputs: Any, given: Any, earlier: Sample | None = None) -> Self:
        if given is None:
            return cls(source.count(), _index_of(inputs, source.count()), False, earlier)
        rows = source.per_input(given, "ids")
        ids = [checked_id(value, f"of row {row}") for row, value in enumerate(rows)]
        first: dict[str, int] = {}
        for row, value in enumerate(ids):
            if first.setdefault(str(value), row) != row:
                raise ValueError(
                    f"Rows {first[str(value)]} and {row} both have the id {value!r}. Give each "
                    "its own; rows that belong together share a value in groups."
                )
        return cls(len(ids), ids, True, earlier)

    def named(self, sample: Sample, has_groups: bool) -> Sample:
        """A row that is given again keeps its id and its group, unless it is given others."""
        table, start = sample.table, 0 if self.earlier is None else self.earlier.next_id
        old = [] if self.earlier is None else _identities(self.earlier.table)
        by_id = {str(row_id): (key, group) for row_id, key, group in old}
        by_key: dict[int, list[tuple[Id, int]]] = {}
        for row_id, key, group in reversed(old):
            by_key.setdefault(key, []).append((row_id, group))
        owners, keys = table.owners.tolist(), table.keys.tolist()
        key_of = dict(zip(owners, keys, strict=True))
        ids, names, groups = self._usable_ids(key_of, by_id), {}, {}
        for owner, key in key_of.items():
            copies = by_key.get(key)
            row_id, group = copies.pop() if copies else (start + owner, key)
            names[owner] = row_id if ids is None else ids[owner]
            old_key, old_group = by_id.get(str(names[owner]), (key, key))
            # A row that was given no group has its own key for one.
            groups[owner] = group if old_group == old_key else old_group
        table = replace(table, ids=packed(names[owner] for owner in owners))
        if old and not has_groups:
            table = replace(table, groups=torch.tensor([groups[owner] for owner in owners]))
        numbers = [int(x) + 1 for x in map(str, ids or []) if x.isdecimal() and len(x) < 19]
        return replace(sample, table=table, next_id=max([start + self.count, *numbers]))

    def _usable_ids(
        self, key_of: dict[int, int], by_id: dict[str, tuple[int, int]]
    ) -> list[Id] | None:
        if self.ids is None or self.were_passed:
            return self.ids
        for owner, key in key_of.items():
            if by_id.get(str(self.ids[owner]), (key,))[0] != key:
                warn(
                    f"The index holds {self.ids[owner]!r}, which is another row's id, so these "
                    "rows are numbered instead. To replace rows, pass their ids as ids=."
                )
                return None
        return self.ids


def _identities(table: Table) -> list[tuple[Id, int, int]]:
    """Each input's id, key and group."""
    rows = zip(unpacked(table.row_ids()), table.keys.tolist(), table.groups.tolist(), strict=True)
    return list(dict.fromkeys(rows))


def _index_of(inputs: Any, count: int) -> list[Id] | None:
    """A Series' or a frame's index, if it says more than the rows' numbers do."""
    if not hasattr(inputs, "iloc") or len(inputs.index) != count:
        return None
    values = [plain(value) for value in inputs.index.tolist()]
    if values == list(range(count)):
        return None
    try:
        ids = [checked_id(x if type(x) is int else str(x), "") for x in values]
    except ValueError:
        ids = []
    if len(set(map(str, ids))) == count:
        return ids
    warn("The index does not name each row once, so the rows' ids are their numbers. Pass ids=.")
    return None
