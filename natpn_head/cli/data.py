"""A data file or folder as a model's inputs and labels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from natpn_head.basics.limits import MAX_FIELD
from natpn_head.basics.notices import listed
from natpn_head.cli.label_cells import parse_labels
from natpn_head.cli.layout import Layout, Record, folded
from natpn_head.cli.records import FOLDER_LABEL, IMAGE_COLUMN, Records
from natpn_head.data.images import UnreadableImageError, open_image

PAIR_COLUMN = "text_pair"


class Data:
    def __init__(self, path: Path, layout: Layout, images: bool) -> None:
        self._layout, self.images = layout, images
        self._input = layout.text_column or ("image" if images else "text")
        self._label = layout.label_column or "label"
        self._records = Records(path, [self._input, self._label], layout.encoding)
        if self._records.is_folder:
            if not images:
                raise ValueError(f"{path} is a folder, but this model does not take images.")
            self._input, self._label = IMAGE_COLUMN, FOLDER_LABEL

    def __iter__(self) -> Iterator[tuple[Record, Any]]:
        """Each record with its input."""
        return ((record, self._input_of(record)) for record in self._records)

    def inputs(self) -> list[Any]:
        return self._read()[1]

    def labelled(self, task: str, known: list[Any], required: bool) -> tuple[list[Any], Any]:
        """All inputs, checked, and their labels, or None if there are none."""
        records, inputs = self._read()
        cells = [(record.place, _cell(record, self._label)) for record in records]
        has_column = any(value is not None for _, value in cells)
        if not has_column and not required and self._layout.label_column is None:
            return inputs, None
        if not has_column and self._records.is_folder:
            raise ValueError(f"{self._records.path} needs one sub-folder of images per class.")
        if not has_column:
            raise _no_column(records[0], self._label, "--label-column")
        is_blank = all(value in (None, "") for _, value in cells)
        return inputs, None if is_blank and not required else parse_labels(
            cells, task, known, self._layout.decimal
        )

    def _read(self) -> tuple[list[Record], list[Any]]:
        records, inputs, unreadable = [], [], []
        for record, item in self:
            if self.images:
                try:
                    open_image(item)
                except UnreadableImageError as error:
                    unreadable.append(
                        str(error) if self._records.is_folder else f"{record.place}: {error}"
                    )
            elif isinstance(item, str) and not item.strip():
                raise ValueError(f"{record.place} has no text. Fill it in or remove that row.")
            records.append(record)
            inputs.append(item)
        if unreadable:
            more = f" So do {len(unreadable) - 1} more." if unreadable[1:] else ""
            raise ValueError(f"{unreadable[0]}. It needs replacing or removing.{more}")
        if not records:
            raise ValueError(
                f"{self._records.path} holds no {'images' if self.images else 'rows'}."
            )
        return records, inputs

    def _input_of(self, record: Record) -> Any:
        if folded(self._input) not in map(folded, record.cells):
            raise _no_column(record, self._input, "--text-column")
        value = _cell(record, self._input)
        if self.images:
            is_relative = isinstance(value, str) and not self._records.is_folder
            return self._records.path.parent / value.strip() if is_relative else value
        pair = _cell(record, PAIR_COLUMN)
        text = _text(record, value)
        return {"text": text, PAIR_COLUMN: _text(record, pair)} if pair else text


def _text(record: Record, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(
            f"{record.place}: the text is a {type(value).__name__}; it must be a string."
        )
    text = "" if value is None else str(value).strip()
    if len(text) > MAX_FIELD:
        raise ValueError(
            f"{record.place}: the text has {len(text):,} characters; the limit is {MAX_FIELD:,}."
        )
    return text


def _cell(record: Record, column: str) -> Any:
    names = [name for name in record.cells if folded(name) == folded(column)]
    if len(names) > 1:
        raise ValueError(f"{record.place} has {len(names)} columns named {column!r}. Rename one.")
    return record.cells[names[0]] if names else None


def _no_column(record: Record, column: str, flag: str) -> ValueError:
    return ValueError(
        f"{record.place} has no column {column!r}, only {listed(list(record.cells))}. Name it with {flag}."
    )
