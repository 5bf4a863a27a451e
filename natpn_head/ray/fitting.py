"""`fit`, with the backbone's pass shared among Ray's workers. All else is the local `fit`."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from safetensors.torch import load

from natpn_head.attaching import attach
from natpn_head.basics import limits
from natpn_head.basics.files import serialized
from natpn_head.basics.notices import require
from natpn_head.data.frames import LABEL_NAMES
from natpn_head.data.rows import Reading
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Batch, Pass, digest
from natpn_head.encoding.encoder import Encoder
from natpn_head.fitting.context import Context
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
        labels: The column of labels; by default "label" or "labels".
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
    data = data.pinned(list(dict.fromkeys([*columns.names, *noted])))
    limits.check_rows(count := data.count())
    rows = Rows(data, columns, columns.read(first_rows(data)), count, _read_notes(data, noted))
    encoder = cast(Encoder, SharedEncoder(model, rows, workers, options))
    context = Context(model.task, model.head_config, encoder.device, encoder.dtype, progress)
    given = (None if name is None else rows.notes[name] for name in (labels, groups, ids))
    own_labels, own_groups, own_ids = given
    state = local.fit(
        encoder, model._head, context, rows, own_labels, own_groups, own_ids, unfamiliar, False, run
    )
    model._head = state.replace(columns=rows.feature_names)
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
        """Most callers want one input, and that starts nothing in Ray."""
        yield from self.first
        start = len(self.first)
        for table in self.data.tables(self.columns.names):
            yield from self.columns.read(table)[start:]
            start = max(start - len(table), 0)


class SharedEncoder:
    """A model's own encoder in all but this: the batches of `rows` come from workers."""

    def __init__(
        self, model: Learner, rows: Rows, workers: int | None, options: dict[str, Any]
    ) -> None:
        self._model, self._own, self._rows = model, model._encoder(), rows
        self._workers, self._options = workers, options
        self._source = self._own.source(rows, None)
        self._source.size, self._source.carries_labels = rows.count, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def source(self, inputs: Any, columns: list[str] | None) -> Source:
        is_shared = inputs is self._rows
        return self._source if is_shared else self._own.source(inputs, self._rows.feature_names)

    def batches(self, source: Source, run: Pass) -> Iterator[Batch]:
        if source is not self._source:
            return self._own.batches(source, run)
        quiet = replace(run, progress=False)
        # The backbone is probed here, so that every worker gets the plan that will be saved.
        list(self._own.batches(self._own.source(self._rows.first, None), quiet))
        return run.watched(self._from_workers(quiet), source)

    def _from_workers(self, run: Pass) -> Iterator[Batch]:
        rows, labels = self._rows, self._source.labels
        data = rows.data.dataset(list(dict.fromkeys([*rows.columns.names, *rows.notes])))
        arguments, size = (rows.columns, list(rows.notes), run), pool.chunk_rows(self._own)
        read = pool.in_workers(
            data, Read, self._model, arguments, size, self._workers, self._options
        )
        start = done = 0  # of the chunk that is coming in
        for found in (row for table in tables_of(read) for row in table.to_pylist()):
            stop = start + found["rows"]
            if done == start:
                expected = _summary([column[start:stop] for column in rows.notes.values()])
                if stop > rows.count or found["notes"] != expected:
                    raise ValueError(UNREPEATABLE)
            if found["error"]:
                raise ValueError(_renumbered(found["error"], start))
            batch = _unpacked(found["batch"], start, self._own.device)
            yield replace(batch, labels=[labels[i] if labels else None for i in batch.indices])
            done += len(batch.indices)
            start = stop if done == stop else start
        if done != rows.count:
            raise ValueError(UNREPEATABLE)


class Read:
    """One worker. It gives a row for each batch of a chunk."""

    def __init__(
        self, parcel: pool.Parcel, columns: InputColumns, noted: list[str], run: Pass
    ) -> None:
        self._encoder: Encoder = parcel.open()._encoder()
        self._columns, self._noted, self._run = columns, noted, run

    def __call__(self, table: Any) -> Iterator[Any]:
        arrow = require("pyarrow", "ray")
        notes = _summary([table[name].to_pylist() for name in self._noted])

        def row(batch: bytes, error: str) -> Any:
            cells = {"batch": batch, "error": error, "rows": len(table), "notes": notes}
            return arrow.Table.from_pylist([cells])

        source = self._encoder.source(self._columns.read(table), None)
        try:
            yield from (row(_packed(x), "") for x in self._encoder.batches(source, self._run))
        except ValueError as error:  # only the driver knows the rows' numbers
            yield row(b"", str(error))


def _read_notes(data: Data, names: list[str]) -> dict[str, list[Any]]:
    """`fit` checks them all before the backbone runs. Equal labels share one string."""
    notes: dict[str, list[Any]] = {name: [] for name in names}
    for table in data.tables(names) if names else ():
        for name, column in notes.items():
            column += (sys.intern(x) if isinstance(x, str) else x for x in table[name].to_pylist())
    return notes


def _summary(columns: list[list[Any]]) -> int:
    return digest(ascii(columns).encode())


def _renumbered(message: str, start: int) -> str:
    return re.sub(r"(?<=\b[Rr]ow )\d+", lambda found: str(int(found[0]) + start), message)


def _packed(batch: Batch) -> bytes:
    lists = {name: getattr(batch, name) for name in ("indices", "lengths", "truncated")}
    own = {name: torch.tensor(x) for name, x in lists.items() if x is not None}
    assert batch.keys is not None
    return serialized(batch.reading.tensors() | own | {"keys": batch.keys})


def _unpacked(contents: bytes, start: int, device: torch.device) -> Batch:
    tensors = load(contents)
    indices, keys = (tensors.pop("indices") + start).tolist(), tensors.pop("keys")
    lengths, truncated = (
        tensors.pop(name).tolist() if name in tensors else None for name in ("lengths", "truncated")
    )
    reading = Reading.of(tensors).map(lambda tensor: tensor.to(device))
    return Batch(indices, [], reading, keys, lengths, truncated)
