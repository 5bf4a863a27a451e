"""Reads back the tables that `natpn review` and `natpn audit` wrote, once a person has filled them in."""

from collections.abc import Iterator
from typing import Any

from natpn_head.cli.data import ANOMALY, GOOD, Data, cell_of, has_column, key_of
from natpn_head.cli.label_cells import parse_labels
from natpn_head.cli.layout import Record, folded, is_blank
from natpn_head.cli.output import FORMULA

REVIEWED = ["value", "decision", "group", "keywords", "reason", "neighbours"]
AUDITED = ["problem", "score", "old_label", "suggestion"]
# The columns by which `natpn update` knows each table.
REVIEW_COLUMNS = ("keywords", "reason", "neighbours")
AUDIT_COLUMNS = ("id", "problem", "old_label", "suggestion")
# What the label column may hold beside labels. A class of the same name goes first.
JUNK, DROP = "junk", "drop"


class Sheet(Data):
    """Like any data, unless it is one of our tables: then, only its rows that have a `mark`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._classes: set[str] = set()
        first = None if self._records.is_folder else next(iter(self._records), None)
        self.is_review, self.is_audit = (
            first is not None and all(has_column(first, name) for name in names)
            for names in (REVIEW_COLUMNS, AUDIT_COLUMNS)
        )
        if self.is_review or self.is_audit:
            self._other_columns |= {f"input_{name}" for name in self._other_columns}
            self._other_columns |= {*(REVIEWED if self.is_review else ["id", *AUDITED])}

    def __iter__(self) -> Iterator[tuple[Record, Any]]:
        if not self.is_review:
            return super().__iter__()
        return ((record, self._input_of(record)) for record in self.marked(None))

    def teach(self, model: Any, batch_size: int) -> str:
        """Applies one of our tables to the model, and says what that did."""
        self._classes = {folded(str(name)) for name in model.classes or []}
        if self._layout.label_column is not None and folded(self._label) != "label":
            raise ValueError(f"{self.name} is filled in under label; leave out --label-column.")
        labelled, junk, dropped = (len(self.marked(mark)) for mark in (None, JUNK, DROP))
        if not labelled + junk + dropped * self.is_audit:
            raise ValueError(f"No label is filled in in {self.name}. Type some, and save it.")
        if model.task == ANOMALY:
            self._require_good()
        known, strays = model.classes or [], self.strays() or None
        if self.is_audit:
            if model.task != ANOMALY:
                model.relabel(self.corrections(model.task, known))
            model.forget(self.dropped_ids())
        if self.is_review and labelled:
            inputs, labels = self.labelled(model.task, known, required=True)
            options = {"groups": self.groups(), "ids": self.ids(), "batch_size": batch_size}
            model.update(inputs, labels, unfamiliar=strays, **options)
        elif strays:
            model.update([], [], unfamiliar=strays, batch_size=batch_size)
        return (
            f"{labelled:,} labels, {junk:,} rows of junk" + f", {dropped:,} dropped" * self.is_audit
        )

    def marked(self, mark: str | None) -> list[Record]:
        """The rows marked as `JUNK` or `DROP`; or with None, those that were given a label."""
        found, kept = [], ["label", *["id"] * self.is_audit]
        for record in self._records:
            if not has_column(record, self._label):
                raise ValueError(f"{record.place} has no column {self._label!r} to fill in.")
            cell = cell_of(record, self._label)
            if not is_blank(cell) and self._mark_of(cell) == mark:
                cells = {name: _unescaped(value) for name, value in record.cells.items()}
                # Columns of the data that were renamed for ours get their names back.
                own = {x[6:]: cells[x] for x in cells if x.startswith("input_")}
                own = {x: own[x] for x in own if has_column(record, x) and folded(x) not in kept}
                ours = {x: cells[x] for x in cells if folded(x) not in map(folded, own)}
                found.append(Record(record.place, ours | own))
        return found

    def strays(self) -> list[Any]:
        """The inputs of the rows marked as junk, as far as the table has them."""
        rows = [
            x
            for x in self.marked(JUNK)
            if not is_blank(cell_of(x, (self.features or [self._input])[0]))
        ]
        if self.is_review and len(rows) < len(self.marked(JUNK)):
            raise ValueError(
                f"{self.name} lacks the {self._input} of a row that is marked as junk."
            )
        return list(map(self._input_of, rows))

    def dropped_ids(self) -> list[Any]:
        return [key_of(x, "id", "that row") for mark in (JUNK, DROP) for x in self.marked(mark)]

    def corrections(self, task: str, known: list[Any]) -> dict[Any, Any]:
        rows = self.marked(None)
        ids = [key_of(record, "id", "that row") for record in rows]
        if len(set(ids)) < len(ids):
            raise ValueError(f"{self.name} labels an id twice. Leave one of its rows empty.")
        cells = [(record.place, cell_of(record, self._label)) for record in rows]
        labels = parse_labels(cells, task, known, self._layout.decimal) if rows else []
        return dict(zip(ids, labels, strict=True))

    def _require_good(self) -> None:
        """Any other label would teach the head that a defect is good."""
        for record in self.marked(None):
            if folded(str(cell := cell_of(record, self._label))) not in GOOD:
                raise ValueError(
                    f'{record.place} has the label {cell!r}, but this head has no classes. Type "good" '
                    f'or "{JUNK}", or nothing.'
                )

    def _mark_of(self, cell: Any) -> str | None:
        word = folded(str(cell))
        if word in self._classes:
            return None
        return next((mark for mark in (JUNK, DROP) if word in (mark, f"({mark})")), None)


def _unescaped(cell: Any) -> Any:
    """Without the apostrophe that kept a spreadsheet from running it."""
    is_escaped = isinstance(cell, str) and cell.startswith("'") and FORMULA.match(cell[1:])
    return cell[1:] if is_escaped else cell
