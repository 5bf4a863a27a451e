"""`predict` over a Ray Dataset."""

import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor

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

    A row that cannot be read has the decision "unreadable", and an `error`.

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
    first, fitted = first_rows(data), member.state.columns
    columns = InputColumns.of(first, fitted if column is None else column)
    if fitted and set(columns.names) == set(fitted):
        columns = InputColumns.of(first, fitted)
    schema = _schema(model, _tried(model, columns.read(first), batch_size))
    rows = pool.chunk_rows(member.encoder)
    return pool.in_workers(
        data.dataset(), Predict, model, (columns, schema, batch_size), rows, workers, options
    )


class Predict:
    """One worker."""

    def __init__(
        self, parcel: pool.Parcel, columns: InputColumns, schema: Any, batch_size: int
    ) -> None:
        self._model, self._columns = parcel.open(), columns
        self._schema, self._batch_size = schema, batch_size

    def __call__(self, table: Any) -> Any:
        records = self._records(self._columns.read(table))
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
        """If the rows fail together they are halved, so that one cannot end a long job."""
        try:
            found = self._model.predict(inputs, batch_size=self._batch_size, progress=False)
        except ValueError as error:
            if (middle := len(inputs) // 2) == 0:
                is_whole = self._schema.field("decision").type == "string"
                cause = str(error).removeprefix("Row 0: ")
                return [{"decision": UNREADABLE if is_whole else None, "error": cause}]
            return self._records(inputs[:middle]) + self._records(inputs[middle:])
        pairs = zip(found.to_records(), found.truncated.tolist(), strict=True)
        return [record | {"truncated": is_cut} for record, is_cut in pairs]


def _tried(model: Predictor, inputs: Any, batch_size: int) -> Prediction:
    """Of the first readable row. If there is none, the fault is hardly in the rows."""
    errors = []
    for row in range(len(inputs)):
        try:
            return model.predict(inputs[row : row + 1], batch_size=batch_size, progress=False)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _schema(model: Predictor, example: Prediction) -> Any:
    """Stated, since Arrow would guess other types for a chunk of empty lists or unreadable rows."""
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
