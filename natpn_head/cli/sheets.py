"""Reads back the tables that `natpn review` and `natpn audit` wrote, once a person has filled them in."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from natpn_head.cli.cells import Record, folded, is_blank
from natpn_head.cli.data import Data, cell_of, has_column, key_of
from natpn_head.cli.label_cells import parse_labels
from natpn_head.cli.output import FORMULA
from natpn_head.encoding.batches import Pass
from natpn_head.verbs.fit import Request
from natpn_head.verbs.workflow import with_answers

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

    def teach(self, model: Any) -> str:
        """Applies one of our tables to the model, and says what that did."""
        self._classes = {folded(str(name)) for name in model.classes or []}
        if self._flags.label_column is not None and folded(self._label) != "label":
            raise ValueError(f"{self.name} is filled in under label; leave out --label-column.")
        labelled, junk, dropped = (len(self.marked(mark)) for mark in (None, JUNK, DROP))
        if not labelled + junk + dropped * self.is_audit:
            raise ValueError(f"No label is filled in in {self.name}. Type some, and save it.")
        known, scorer = model.order or model.classes or [], model._scorer()
        corrections, dropped_ids = self.corrections(model.task, known), self.dropped_ids()
        run = Pass(self._flags.batch_size, True)
        added = Request(scorer.source([]), run, unfamiliar=self.strays() or None)
        if self.is_review and labelled:
            inputs, labels = self.labelled(model.task, known, required=True)
            given = {"labels": labels, "groups": self.groups(), "ids": self.ids()}
            added = replace(added, source=scorer.source(inputs), **given)
        model._head = with_answers(
            scorer, corrections, dropped_ids, replace(added, order=model._order)
        )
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
        column = (self.features or [self._input])[0]
        rows = [x for x in self.marked(JUNK) if not is_blank(cell_of(x, column))]
        if self.is_review and len(rows) < len(self.marked(JUNK)):
            raise ValueError(
                f"{self.name} lacks the {self._input} of a row that is marked as junk."
            )
        return list(map(self._input_of, rows))

    def dropped_ids(self) -> list[Any]:
        """The training rows to forget: those of an audit that are marked as junk or to drop."""
        marks = (JUNK, DROP) if self.is_audit else ()
        return [key_of(x, "id", "that row") for mark in marks for x in self.marked(mark)]

    def corrections(self, task: str, known: list[Any]) -> dict[Any, Any]:
        """The new label of each training row of an audit that was given one, by its id."""
        rows = self.marked(None) if self.is_audit else []
        ids = [key_of(record, "id", "that row") for record in rows]
        if len(set(ids)) < len(ids):
            raise ValueError(f"{self.name} labels an id twice. Leave one of its rows empty.")
        cells = [(record.place, cell_of(record, self._label)) for record in rows]
        labels = parse_labels(cells, task, known, self._flags.decimal) if rows else []
        return dict(zip(ids, labels, strict=True))

    def _mark_of(self, cell: Any) -> str | None:
        word = folded(str(cell))
        if word in self._classes:
            return None
        return next((mark for mark in (JUNK, DROP) if word in (mark, f"({mark})")), None)


def _unescaped(cell: Any) -> Any:
    """Without the apostrophe that kept a spreadsheet from running it."""
    is_escaped = isinstance(cell, str) and cell.startswith("'") and FORMULA.match(cell[1:])
    return cell[1:] if is_escaped else cell
