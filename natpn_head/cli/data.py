"""A data file or folder as a model's inputs and labels."""

import itertools
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from natpn_head.basics.limits import MAX_FIELD
from natpn_head.basics.notices import listed, warn
from natpn_head.cli.folders import FOLDER_LABEL, IMAGE_COLUMN
from natpn_head.cli.label_cells import label_columns, named_labels, parse_labels
from natpn_head.cli.layout import Layout, Record, folded, is_blank
from natpn_head.cli.records import Records
from natpn_head.cli.workbooks import ErrorCell
from natpn_head.data.images import UnreadableImageError, open_image

PAIR_COLUMN = "text_pair"
ANOMALY = "anomaly"
# What inspection data sets call the folder, or the label, of their good examples.
GOOD = ("good", "ok", "normal")


class Data:
    """`split` is the one to read of a folder that holds train/, validation/ and test/."""

    def __init__(self, path: Path, layout: Layout, images: bool, split: str | None = None) -> None:
        self._layout, self.images = layout, images
        self._input = self.input_column = layout.input_column(images)
        self._label = layout.label_column or "label"
        wanted = [self._input, self._label, *label_columns(self._label, [])]
        self._records = Records(path, list(dict.fromkeys(wanted)), layout.encoding, split)
        self.name = self._records.name
        self._kept: list[Record] = []
        if self._records.is_folder:
            if not images:
                raise ValueError(f"{path} is a folder, but this model does not take images.")
            self._input, self._label = IMAGE_COLUMN, FOLDER_LABEL
        if images and layout.pair_column:
            raise ValueError("--pair-column is for texts, but this model takes images.")

    def __iter__(self) -> Iterator[tuple[Record, Any]]:
        """Each record with its input."""
        return ((record, self._input_of(record)) for record in self._records)

    def inputs(self) -> list[Any]:
        return self._read()[1]

    def is_input(self, column: str) -> bool:
        return folded(column) == folded(self._input)

    def ids(self) -> list[Any] | None:
        """One for each of `inputs`, as typed; None without --id-column."""
        if self._layout.id_column is None:
            return None
        return [self.id_of(record) for record in self._kept or self._read()[0]]

    def id_of(self, record: Record) -> Any:
        column = self._layout.id_column
        return None if column is None else key_of(record, column, "--id-column")

    def groups(self) -> list[str] | None:
        """One for each of `inputs`; None without --group-column."""
        if (column := self._layout.group_column) is None:
            return None
        return [
            str(key_of(record, column, "--group-column"))
            for record in self._kept or self._read()[0]
        ]

    def labelled(self, task: str, known: list[Any], required: bool) -> tuple[list[Any], Any]:
        """All inputs, checked, and their labels, or None if there are none."""
        if task == ANOMALY:
            good, other = self.good_and_other()
            if other:
                raise ValueError(
                    f"{self.name} also holds {len(other):,} inputs whose label is not good. Give "
                    "only the good ones, such as their sub-folder."
                )
            return good, None
        records, inputs = self._read()
        cells = [(record.place, self._label_of(record)) for record in records]
        is_filled = any(value is not None for _, value in cells)
        if not is_filled and not required and self._layout.label_column is None:
            return inputs, None
        if not is_filled and self._records.is_folder:
            raise ValueError(
                f"{self.name} needs one sub-folder of images per class. If it holds only good "
                f"examples, use --task {ANOMALY}."
            )
        if not is_filled and not has_column(records[0], self._label):
            error = _no_column(records[0], self._label, "--label-column")
            raise ValueError(f"{error} If it holds only good examples, use --task {ANOMALY}.")
        if not required and all(is_blank(value) for _, value in cells):
            return inputs, None
        if names := self._records.class_names(self._label):
            return inputs, named_labels(cells, names, task, known, required)
        return inputs, parse_labels(cells, task, known, self._layout.decimal)

    def good_and_other(self) -> tuple[list[Any], list[Any]]:
        """All inputs are good ones, unless a label says so of only some."""
        records, inputs = self._read()
        names = self._records.class_names(self._label)
        cells = [cell_of(record, self._label) for record in records]
        cells = [dict(enumerate(names)).get(x, x) for x in cells] if names else cells
        labels = [None if is_blank(cell) else folded(str(cell)) for cell in cells]
        if self._records.is_folder:  # as in Images/Normal and Images/Anomaly
            folders = [{*map(folded, Path(record.place).parent.parts)} for record in records]
            words = {*GOOD} - set.intersection(*folders)
            if any(deeper := [min(own & words, default=None) for own in folders]):
                labels = [word or label for word, label in zip(deeper, labels, strict=True)]
        kinds = sorted({label for label in labels if label is not None})
        if not {*kinds} & {*GOOD}:
            if len(kinds) > 1:
                warn(f"{self.name} has the labels {listed(kinds)}, and all are taken to be good.")
            return inputs, []
        is_good = [label in (None, *GOOD) for label in labels]
        others = [item for item, good in zip(inputs, is_good, strict=True) if not good]
        return list(itertools.compress(inputs, is_good)), others

    def _label_of(self, record: Record) -> Any:
        """The label's cell, or a list of cells where --label-column names several."""
        columns = label_columns(self._label, record.cells)
        if len(columns) == 1:
            return cell_of(record, self._label)
        cells = [_required_cell(record, column, "--label-column") for column in columns]
        return "" if all(map(is_blank, cells)) else cells

    def _read(self) -> tuple[list[Record], list[Any]]:
        records, inputs, unreadable, blank = [], [], [], []
        for record, item in self:
            if len(record.cells) == 1 and all(map(is_blank, record.cells.values())):
                blank.append(record.place)
                continue
            if self.images:
                try:
                    open_image(item)
                except UnreadableImageError as error:
                    unreadable.append(
                        str(error) if self._records.is_folder else f"{record.place}: {error}"
                    )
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
        self._kept = records
        return records, inputs

    def _input_of(self, record: Record) -> Any:
        value = _required_cell(record, self._input, "--text-column")
        if self.images:
            is_relative = isinstance(value, str) and not self._records.is_folder
            return self._records.path.parent / value.strip() if is_relative else value
        column = self._layout.pair_column
        pair = (
            _required_cell(record, column, "--pair-column")
            if column
            else cell_of(record, PAIR_COLUMN)
        )
        text = _text(record, value)
        return text if is_blank(pair) else {"text": text, PAIR_COLUMN: _text(record, pair)}


def _text(record: Record, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(
            f"{record.place}: the text is a {type(value).__name__}; it must be a string."
        )
    text = "" if is_blank(value) else str(value).strip()
    if len(text) > MAX_FIELD:
        raise ValueError(
            f"{record.place}: the text has {len(text):,} characters; the limit is {MAX_FIELD:,}."
        )
    # These differ with the system or the page that a text came from, and cannot be seen.
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def key_of(record: Record, column: str, flag: str) -> str | int:
    value = _required_cell(record, column, flag)
    if is_blank(value):
        raise ValueError(f"{record.place} has no {column}. Fill it in, or leave out {flag}.")
    return value if isinstance(value, int) else str(value).strip()


def has_column(record: Record, column: str) -> bool:
    return folded(column) in map(folded, record.cells)


def _required_cell(record: Record, column: str, flag: str) -> Any:
    if not has_column(record, column):
        raise _no_column(record, column, flag)
    return cell_of(record, column)


def cell_of(record: Record, column: str) -> Any:
    names = [name for name in record.cells if folded(name) == folded(column)]
    if len(names) > 1:
        raise ValueError(f"{record.place} has {len(names)} columns named {column!r}. Rename one.")
    value = record.cells[names[0]] if names else None
    if isinstance(value, ErrorCell):
        raise ValueError(
            f"{record.place} has the error {value} as its {column}. Correct that cell."
        )
    return value


def _no_column(record: Record, column: str, flag: str) -> ValueError:
    return ValueError(
        f"{record.place} has no column {column!r}, only {listed(list(record.cells))}. Name it with {flag}."
    )
