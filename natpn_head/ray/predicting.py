"""`predict` over a Ray Dataset."""

import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from natpn_head.backends import BackendError
from natpn_head.basics.notices import require
from natpn_head.loading import load
from natpn_head.prediction import Prediction
from natpn_head.predictor import Predictor
from natpn_head.ray import pool
from natpn_head.ray.columns import InputColumns
from natpn_head.ray.data import first_rows, open_data

UNREADABLE = "unreadable"


def predict(
    model: Predictor | str | os.PathLike[str],
    data: Any,
    *,
    column: str | Sequence[str] | None = None,
    workers: int | None = None,
    backend: str | None = None,
    batch_size: int = 32,
    **options: Any,
) -> Any:
    """Gives a lazy Ray Dataset: each row's own columns, and its prediction's, in order.

    A row that cannot be read has the decision "unreadable", and an `error`. A worker that fails
    for any other reason fails the job.

    Args:
        model: A fitted model, head or ensemble, or what `load` opens.
        data: A folder of Parquet files that every worker can read, or a Ray Dataset.
        column: The column of inputs, or those of features. By default the head's own features,
            or the column with a usual name, such as "text", "image", "audio" or "features".
        workers: The most copies of the model to run. Without it, Ray adds them while it has room.
        backend: As in `load`, where `model` is a folder or a name.
        batch_size: Inputs per pass of the backbone.
        options: For Ray's `map_batches`, such as each worker's `num_cpus` or `num_gpus`.

    >>> def score():
    ...     natpn_head.ray.predict("my-head", "traffic/").write_parquet("predictions/")
    """
    pool.check_workers(workers)
    if isinstance(model, Predictor):
        pool.check_own_backend(model, backend)
    else:
        model = load(model, backend=backend)
    member, data = model._scorer().members[0], open_data(data)
    member.family.require_own_head("Ray")
    first, fitted = first_rows(data), member.state.columns
    columns = InputColumns.of(first, fitted if column is None else column)
    if fitted and set(columns.names) == set(fitted):
        columns = InputColumns.of(first, fitted)
    readable, example = _first_readable(model, first, columns, batch_size)
    arguments = (columns, _schema(model, example), batch_size, readable)
    rows = pool.chunk_rows(member.encoder)
    return pool.in_workers(data.dataset(), Predict, model, arguments, rows, workers, options)


class Predict:
    """A worker that adds predictions to tables. `readable` is a row that the driver could read."""

    def __init__(
        self,
        parcel: pool.Parcel,
        columns: InputColumns,
        schema: Any,
        batch_size: int,
        readable: Any = None,
    ) -> None:
        self._model, self._columns = parcel.open(), columns
        self._schema, self._batch_size, self._readable = schema, batch_size, readable

    def __call__(self, table: Any) -> Any:
        records = self._records(self._columns.read(table))
        if self._readable is not None and any("error" in record for record in records):
            # This raises if the fault is the worker's own, such as a file that only the driver has.
            self._model.predict(self._columns.read(self._readable), progress=False)
        added = require("pyarrow", "ray").Table.from_pylist(records, self._schema)
        names = {name: name for name in table.column_names}
        for name in added.column_names:
            while name in names and names[name] in (*added.column_names, *names.keys() - {name}):
                names[name] = f"input_{names[name]}"
        table = table.rename_columns(list(names.values()))
        for field, values in zip(added.schema, added.columns, strict=True):
            table = table.append_column(field, values)
        return table

    def _records(self, inputs: Any) -> list[dict[str, Any]]:
        """A record for each input. Inputs that fail are halved until the unreadable ones are found."""
        try:
            found = self._model.predict(inputs, batch_size=self._batch_size, progress=False)
        except BackendError:
            raise
        except ValueError as error:
            if (middle := len(inputs) // 2) == 0:
                is_whole = self._schema.field("decision").type == "string"
                cause = str(error).removeprefix("Row 0: ")
                return [{"decision": UNREADABLE if is_whole else None, "error": cause}]
            return self._records(inputs[:middle]) + self._records(inputs[middle:])
        pairs = zip(found.to_records(), found.truncated.tolist(), strict=True)
        return [record | {"truncated": is_cut} for record, is_cut in pairs]


def _first_readable(
    model: Predictor, table: Any, columns: InputColumns, batch_size: int
) -> tuple[Any, Prediction]:
    """The first row that the model can read, and its prediction. Raises if there is none."""
    errors = []
    for row in (table.slice(index, 1) for index in range(len(table))):
        try:
            return row, model.predict(columns.read(row), batch_size=batch_size, progress=False)
        except BackendError:
            raise
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _schema(model: Predictor, example: Prediction) -> Any:
    """The types of the added columns. Arrow would guess others for empty lists or unreadable rows."""
    arrow, fields = require("pyarrow", "ray"), {}
    for name in example.to_records()[0]:
        values = getattr(example, name)
        kind, depth = arrow.string(), example.log_evidence.ndim - 1
        if isinstance(values, Tensor):
            kind, depth = arrow.float64(), values.ndim - 1
        elif name == "value":
            kind, depth = arrow.array(model.classes).type, depth + (model.task == "multilabel")
        for _ in range(depth):
            kind = arrow.list_(kind)
        fields[name] = kind
    return arrow.schema(fields | {"truncated": arrow.bool_(), "error": arrow.string()})
