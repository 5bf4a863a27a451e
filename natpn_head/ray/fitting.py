"""`fit`, with the backbone's pass shared among Ray's workers. All else is the local `fit`."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from safetensors.torch import load

from natpn_head.attaching import attach
from natpn_head.backends import BackendError
from natpn_head.basics import limits
from natpn_head.basics.files import serialized
from natpn_head.basics.notices import require
from natpn_head.data.frames import LABEL_NAMES
from natpn_head.data.rows import Batch, Inputs, Items
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass, digest
from natpn_head.encoding.encoder import Encoder
from natpn_head.families import families_for
from natpn_head.fitting.context import Context
from natpn_head.labels.names import UNLABELLED, Numbered
from natpn_head.learner import Learner
from natpn_head.ray import pool
from natpn_head.ray.columns import InputColumns, named, require_columns
from natpn_head.ray.data import Data, first_rows, open_data, tables_of
from natpn_head.verbs import fit as local

UNREPEATABLE = "The data changed while it was read. Fit again on files that nothing writes to."


def fit(
    model: Learner | str | os.PathLike[str],
    data: Any,
    *,
    column: str | Sequence[str] | None = None,
    labels: str | None = None,
    groups: str | None = None,
    ids: str | None = None,
    unfamiliar: Any = None,
    workers: int | None = None,
    backend: str | None = None,
    batch_size: int = 32,
    progress: bool = True,
    **options: Any,
) -> Learner:
    """Fits a model in place, and gives it back, as its own `fit` would on the same rows.

    Args:
        model: What `attach` gave, a `NatPNHead`, or a backbone's name, to classify with.
        data, column, workers, batch_size, options: As in `predict`.
        labels: The column of labels; by default "label" or "labels". Numbers that Hugging Face's
            `datasets` wrote with names become those names, and −1 is a missing label.
        groups, ids: The columns that hold what a model's `fit` takes under these names.
        backend: As in `attach`, where `model` is a name.
        unfamiliar, progress: As in a model's `fit`. Those inputs are read on this machine.

    >>> def train():
    ...     natpn_head.ray.fit(natpn.attach(backbone), "train/").save_pretrained("my-head")
    """
    pool.check_workers(workers)
    run, data = Pass(batch_size, progress), open_data(data)
    first = first_rows(data)
    labels = labels or named(first.column_names, LABEL_NAMES)
    noted = list(dict.fromkeys(name for name in (labels, groups, ids) if name is not None))
    require_columns(first, noted)
    columns = InputColumns.of(first, column, noted)
    if isinstance(model, Learner):
        pool.check_own_backend(model, backend)
    else:
        model = attach(model, backend=backend or "torch")
    families_for(model.task)[0].require_own_head("Ray")
    data = data.pinned(list(dict.fromkeys([*columns.names, *noted])))
    limits.check_rows(count := data.count())
    rows = Rows(data, columns, columns.read(first_rows(data)), count, _read_notes(data, noted))
    encoder = model._encoder()
    source = encoder.source(rows, None)
    source.size, source.carries_labels = count, False
    context = Context(model.task, model.head_config, encoder.device, encoder.dtype, progress)
    own_labels, own_groups, own_ids = (rows.notes.get(x or "") for x in (labels, groups, ids))
    if isinstance(own_labels, Numbered):
        own_labels = _by_name(own_labels, model.task, encoder.keeps_classifier)
    read = partial(_read_in_workers, model, rows, workers, options)
    given = (own_labels, own_groups, own_ids, unfamiliar)
    request = local.Request(
        source, run, *given, columns=rows.feature_names, read=read, order=model._order
    )
    model._head = local.fit(encoder, model._head, context, request)
    return model


@dataclass(frozen=True)
class Rows:
    """The inputs, which stay in Ray but for the `first`, and `notes`: labels, groups and ids."""

    data: Data
    columns: InputColumns
    first: Any
    count: int
    notes: dict[str, list[Any]]

    @property
    def feature_names(self) -> list[str] | None:
        return self.columns.names if self.columns.are_features else None

    def __iter__(self) -> Iterator[Any]:
        """Yields the inputs. The first few are at hand, so a look at them starts nothing in Ray."""
        yield from self.first
        start = len(self.first)
        for table in self.data.tables(self.columns.names):
            yield from self.columns.read(table)[start:]
            start = max(start - len(table), 0)


def _read_in_workers(
    model: Learner,
    rows: Rows,
    workers: int | None,
    options: dict[str, Any],
    source: Source,
    run: Pass,
) -> Iterator[Batch]:
    """The batches that the model's encoder would give for `rows`, from Ray's workers."""
    encoder, quiet = model._encoder(), replace(run, progress=False)
    # The backbone is probed here, so that every worker gets the plan that will be saved.
    list(encoder.batches(encoder.source(rows.first, None), quiet))
    data = rows.data.dataset(list(dict.fromkeys([*rows.columns.names, *rows.notes])))
    noted = {name: isinstance(column, Numbered) for name, column in rows.notes.items()}
    arguments, size = (rows.columns, noted, quiet), pool.chunk_rows(encoder)
    read = pool.in_workers(data, Read, model, arguments, size, workers, options)
    return run.watched(_checked_batches(read, rows, source.labels, encoder.device), source)


def _checked_batches(
    read: Any, rows: Rows, labels: list[Any] | None, device: torch.device
) -> Iterator[Batch]:
    """Unpacks what the workers read. Raises if the data is not what the driver saw."""
    start = done = 0  # of the chunk that is coming in
    for found in (row for table in tables_of(read) for row in table.to_pylist()):
        stop = start + found["rows"]
        if done == start:
            expected = _summary([column[start:stop] for column in rows.notes.values()])
            if stop > rows.count or found["notes"] != expected:
                raise ValueError(UNREPEATABLE)
        if found["error"]:
            raise ValueError(_renumbered(found["error"], start))
        inputs, items = _unpacked(found["batch"], start, device)
        yield Batch(inputs, [labels[i] if labels else None for i in inputs.indices.tolist()], items)
        done += len(inputs)
        start = stop if done == stop else start
    if done != rows.count:
        raise ValueError(UNREPEATABLE)


class Read:
    """A worker that runs the backbone over a table, and gives a row for each batch.

    `noted` says of each column of labels, groups or ids whether it holds numbered classes.
    """

    def __init__(
        self, parcel: pool.Parcel, columns: InputColumns, noted: dict[str, bool], run: Pass
    ) -> None:
        self._encoder: Encoder = parcel.open()._encoder()
        self._columns, self._noted, self._run = columns, noted, run

    def __call__(self, table: Any) -> Iterator[Any]:
        arrow = require("pyarrow", "ray")
        notes = _summary([_cells(table, name, x) for name, x in self._noted.items()])

        def row(batch: bytes, error: str) -> Any:
            cells = {"batch": batch, "error": error, "rows": len(table), "notes": notes}
            return arrow.Table.from_pylist([cells])

        source = self._encoder.source(self._columns.read(table), None)
        try:
            yield from (row(_packed(x), "") for x in self._encoder.batches(source, self._run))
        except BackendError:
            raise
        except ValueError as error:  # only the driver knows the rows' numbers
            yield row(b"", str(error))


def _read_notes(data: Data, names: list[str]) -> dict[str, list[Any]]:
    """The whole columns of labels, groups and ids, which `fit` checks before the backbone runs."""
    notes: dict[str, list[Any]] = {
        name: Numbered([], classes) if (classes := data.class_names(name)) else [] for name in names
    }
    for table in data.tables(names) if names else ():
        for name, column in notes.items():
            column += _cells(table, name, isinstance(column, Numbered))
    return notes


def _cells(table: Any, name: str, is_numbered: bool) -> list[Any]:
    """A column's values. Equal strings share their memory, and a class numbered −1 is None."""
    cells = [sys.intern(x) if isinstance(x, str) else x for x in table[name].to_pylist()]
    return _replaced(cells, {UNLABELLED: None}) if is_numbered else cells


def _by_name(labels: Numbered, task: str, keeps_classifier: bool) -> list[Any] | None:
    """Numbered labels as their names, or None if no row has one.

    They stay numbers for a task without classes, and for a kept classifier, which matches them
    to its own outputs.
    """
    if all(label is None for label in labels):
        return None
    if keeps_classifier or not families_for(task)[0].labels.has_classes:
        return labels
    return _replaced(labels, dict(enumerate(labels.names)))


def _replaced(cells: list[Any], meanings: dict[int, Any]) -> list[Any]:
    return [_replaced(x, meanings) if isinstance(x, list) else meanings.get(x, x) for x in cells]


def _summary(columns: list[list[Any]]) -> int:
    return digest(ascii(columns).encode())


def _renumbered(message: str, start: int) -> str:
    return re.sub(r"(?<=\b[Rr]ow )\d+", lambda found: str(int(found[0]) + start), message)


def _packed(batch: Batch) -> bytes:
    return serialized(batch.inputs.tensors() | batch.items.tensors())


def _unpacked(contents: bytes, start: int, device: torch.device) -> tuple[Inputs, Items]:
    """The reverse of `_packed`, for a chunk whose first input has the index `start`."""
    tensors = load(contents)
    inputs = Inputs.of({x.name: tensors.pop(x.name, None) for x in fields(Inputs)})
    items = Items.of(tensors)
    read = items.reading().map(lambda tensor: tensor.to(device))
    return replace(inputs, indices=inputs.indices + start), replace(items, **read.tensors())
