"""A data file or folder as a model's inputs and labels."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from math import nan
from pathlib import Path
from typing import Any

from natpn_head.basics.limits import MAX_FIELD
from natpn_head.basics.notices import listed, warn
from natpn_head.cli import label_cells
from natpn_head.cli.cells import ErrorCell, Record, folded, is_blank
from natpn_head.cli.flags import Flags
from natpn_head.cli.folders import FOLDER_LABEL, IMAGE_COLUMN
from natpn_head.cli.records import Records
from natpn_head.cli.tables import ANY_COLUMNS, AnyOf
from natpn_head.data.images import UnreadableImageError, open_image

PAIR_COLUMN = "text_pair"
GAPS = ("", "none", "nan", "na", "n/a", "null")  # how tables spell a missing number


class Data:
    """The rows of a file or a folder. Of a folder that holds splits, only `split` is read."""

    # What a person is asked to type in a table's label column.
    what_to_type = "a class"

    def __init__(self, path: Path, flags: Flags, images: bool, split: str | None = None) -> None:
        self._flags, self.images, self.answers = flags, images, flags.answers
        self._input, *others = [flags.text_column] if flags.text_column else self.usual_columns()
        self.input_column, first = self._input, AnyOf(self._input)
        first.others = others
        self._label = flags.label_column or "label"
        inputs = [first] if flags.features is None else flags.features or [ANY_COLUMNS]
        labels = [self._label, *label_cells.label_columns(self._label, [])]
        self._records = Records(path, [*inputs, *labels], flags.encoding, split)
        self.name = self._records.name
        if self._records.is_folder:
            if not images:
                raise ValueError(f"{path} is a folder, but this model does not take images.")
            self._input, self._label = IMAGE_COLUMN, FOLDER_LABEL
        pair = [] if images or flags.features is not None else [flags.pair_column or PAIR_COLUMN]
        if flags.pair_column and not pair:
            raise ValueError("--pair-column is for texts, which this model does not take.")
        known = [*labels, *pair, self._label, flags.id_column, flags.group_column]
        self._other_columns = {folded(name) for name in known if name}

    def __iter__(self) -> Iterator[tuple[Record, Any]]:
        """Each record with its input."""
        return ((record, self._input_of(record)) for record in self._records)

    def usual_columns(self) -> tuple[str, ...]:
        """The columns that may hold the inputs, where no flag names one."""
        return ("image" if self.images else "text",)

    def inputs(self) -> list[Any]:
        return self._rows[1]

    def is_input(self, column: str) -> bool:
        return folded(column) in map(folded, self.features or [self._input])

    def warn_of_unused(self, columns: Iterable[str]) -> None:
        unused = [
            x for x in columns if not self.is_input(x) and folded(x) not in self._other_columns
        ]
        if unused:
            warn(f"The head does not use these columns of {self.name}: {listed(unused)}.")

    def ids(self) -> list[Any] | None:
        """The id of each of `inputs`, as typed; None without --id-column."""
        return self._keys(self._flags.id_column, "--id-column")

    def id_of(self, record: Record) -> Any:
        column = self._flags.id_column
        return None if column is None else key_of(record, column, "--id-column")

    def groups(self) -> list[str] | None:
        """The group of each of `inputs`; None without --group-column."""
        keys = self._keys(self._flags.group_column, "--group-column")
        return keys and list(map(str, keys))

    def _keys(self, column: str | None, flag: str) -> list[Any] | None:
        return [key_of(x, column, flag) for x in self._rows[0]] if column else None

    def labelled(self, task: str, known: list[Any], required: bool) -> tuple[list[Any], Any]:
        """All inputs, checked, and their labels, or None if there are none."""
        records, inputs = self._rows
        cells = [(record.place, self._label_of(record)) for record in records]
        is_filled = any(value is not None for _, value in cells)
        if not is_filled and not required and self._flags.label_column is None:
            return inputs, None
        if not is_filled and self._records.is_folder:
            raise ValueError(
                f"{self.name} needs one sub-folder of images per class. If it holds only good "
                "examples, use --task anomaly."
            )
        if not is_filled:
            advice = "--label-column. If it holds only good examples, use --task anomaly"
            cell_of(records[0], self._label, advice)  # raises if there is no such column
        if not required and all(is_blank(value) for _, value in cells):
            return inputs, None
        if names := self._records.class_names(self._label):
            return inputs, label_cells.named_labels(cells, names, task, known, required)
        return inputs, label_cells.parse_labels(cells, task, known, self._flags.decimal)

    def for_report(self, task: str, known: list[Any]) -> tuple[list[Any], Any, list[Any]]:
        """The familiar inputs, their labels, and the inputs that should be flagged."""
        return *self.labelled(task, known, required=True), []

    def _label_of(self, record: Record) -> Any:
        """The label's cell, or a list of cells where --label-column names several."""
        columns = label_cells.label_columns(self._label, record.cells)
        if len(columns) == 1:
            return cell_of(record, self._label)
        cells = [cell_of(record, column, "--label-column") for column in columns]
        return "" if all(map(is_blank, cells)) else cells

    @cached_property
    def _rows(self) -> tuple[list[Record], list[Any]]:
        """All records and their inputs, checked. Blank rows are left out, with a warning."""
        records, inputs, unreadable, blank = [], [], [], []
        for record, item in self:
            if len(record.cells) == 1 and all(map(is_blank, record.cells.values())):
                blank.append(record.place)
                continue
            if self.images:
                try:
                    open_image(item)
                except UnreadableImageError as error:
                    place = "" if self._records.is_folder else f"{record.place}: "
                    unreadable.append(f"{place}{error}")
            elif is_blank(item):
                raise ValueError(f"{record.place} has no text. Fill it in or remove that row.")
            records.append(record)
            inputs.append(item)
        if unreadable:
            more = f" So do {len(unreadable) - 1} more." if unreadable[1:] else ""
            raise ValueError(f"{unreadable[0]}. It needs replacing or removing.{more}")
        if not records:
            raise ValueError(f"{self.name} holds no {'images' if self.images else 'rows'}.")
        if blank:
            warn(f"{len(blank)} blank row(s) are left out, from {blank[0]} on.")
        self.warn_of_unused(dict.fromkeys(name for record in records for name in record.cells))
        return records, inputs

    @cached_property
    def features(self) -> list[str] | None:
        """The input columns of a head on numbers. If it has no names, all that no flag claims."""
        if self._flags.features != []:
            return self._flags.features
        first = next((record.cells for record in self._records), {})
        names = [name for name in first if folded(name) not in self._other_columns]
        if any(re.fullmatch(r"[-+\d.,e]*\d *", x) and x != str(n) for n, x in enumerate(names)):
            raise ValueError(f"{self.name} starts with numbers. Add a row that names its columns.")
        warn(f"The head has no names for its features, so it takes {listed(names)}, in that order.")
        return names

    def _feature_cells(self, record: Record) -> list[Any]:
        own, names = record.cells, self.features or []
        return [own[x] if x in own else cell_of(record, x, "--text-column") for x in names]

    @cached_property
    def _mark(self) -> str:
        rows = ((record.place, self._feature_cells(record)) for record in self._records)
        return self._flags.decimal or label_cells.decimal_mark(rows)

    def _input_of(self, record: Record) -> Any:
        """A record's input: its text or pair of texts, its picture or its numbers."""
        if self.features is not None:
            cells = [
                nan if str(x).strip().lower() in GAPS else x for x in self._feature_cells(record)
            ]
            if nan in cells:
                warn(f"{self.name} has rows that lack a number, and so cannot be judged.")
            row = [
                x if x is nan else label_cells.parse_number(record.place, x, self._mark)
                for x in cells
            ]
            return row[0] if len(row) == 1 and isinstance(row[0], list) else row
        value = cell_of(record, self._input, "--text-column")
        if self.images:
            is_relative = isinstance(value, str) and not self._records.is_folder
            return self._records.path.parent / value.strip() if is_relative else value
        column = self._flags.pair_column
        pair = cell_of(record, column or PAIR_COLUMN, column and "--pair-column")
        text = text_of(record, value)
        return text if is_blank(pair) else {"text": text, PAIR_COLUMN: text_of(record, pair)}


def text_of(record: Record, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{record.place}: the text is a {type(value).__name__}, not a string.")
    text = "" if is_blank(value) else str(value).strip()
    if len(text) > MAX_FIELD:
        raise ValueError(f"{record.place}: the text is over the limit of {MAX_FIELD:,} characters.")
    # These differ with the system or the page that a text came from, and cannot be seen.
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def key_of(record: Record, column: str, flag: str) -> str | int:
    value = cell_of(record, column, flag)
    if is_blank(value):
        raise ValueError(f"{record.place} has no {column}. Fill it in, or leave out {flag}.")
    return value if isinstance(value, int) else str(value).strip()


def has_column(record: Record, column: str) -> bool:
    return folded(column) in map(folded, record.cells)


def cell_of(record: Record, column: str, flag: str | None = None) -> Any:
    """A record's cell. Without that column it is None, or an error if a `flag` can name another."""
    names = [name for name in record.cells if folded(name) == folded(column)]
    if flag and not names:
        only = listed(list(record.cells))
        raise ValueError(
            f"{record.place} has no column {column!r}, only {only}. Name it with {flag}."
        )
    if len(names) > 1:
        raise ValueError(f"{record.place} has {len(names)} columns named {column!r}. Rename one.")
    value = record.cells[names[0]] if names else None
    if isinstance(value, ErrorCell):
        raise ValueError(
            f"{record.place} has the error {value} as its {column}. Correct that cell, or let a "
            "spreadsheet compute and save it."
        )
    return value
