"""Parquet files or a Ray Dataset, as Arrow tables here or as a Dataset there, in one order."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from natpn_head.basics.notices import require
from natpn_head.data.parquet import class_names

# As many as an adapter looks at to probe its backbone.
FIRST_ROWS = 8
TABLE_ROWS = 1024
STREAMING = {"batch_size": TABLE_ROWS, "batch_readahead": 1, "fragment_readahead": 1}


class Files:
    """A folder of Parquet files, read in the order of `pandas.read_parquet`.

    Ray's own reader packs files by the size of the columns that it is asked for, so the labels
    alone would come in another order than the inputs.
    """

    def __init__(self, path: str) -> None:
        if "://" not in path:  # workers have another working directory
            path = str(Path(path).expanduser().absolute())
            if not Path(path).exists():
                raise FileNotFoundError(f"{path} does not exist. Give a folder of Parquet files.")
        self._files = require("pyarrow.dataset", "ray").dataset(path, partitioning="hive")

    def first(self) -> Any:
        return self._files.head(FIRST_ROWS, **STREAMING)

    def count(self) -> int:
        return int(self._files.count_rows())

    def class_names(self, column: str) -> list[str] | None:
        """The names that a column's numbers stand for, on which all files must agree."""
        files = list(self._files.get_fragments())
        found = [
            (x.path, names) for x in files if (names := class_names(x.physical_schema, column))
        ]
        for path, names in found:
            if names != found[0][1]:
                raise ValueError(
                    f"{path} and {found[0][0]} number the classes of {column!r} differently. Write "
                    "both with the same ClassLabel, or with the names themselves."
                )
        return found[0][1] if found else None

    def tables(self, columns: list[str]) -> Iterator[Any]:
        for file in self._files.get_fragments():
            yield from _read_file(file, self._files.schema, columns)

    def dataset(self, columns: list[str] | None = None) -> Any:
        files = list(self._files.get_fragments())
        numbers = require("ray.data", "ray").range(len(files), override_num_blocks=len(files))
        read = partial(_read_files, files, self._files.schema, columns)
        return _ordered(numbers).map_batches(read, batch_size=None)

    def pinned(self, columns: list[str]) -> "Files":
        return self


class RayData:
    """A Ray Dataset, with the methods of `Files`."""

    def __init__(self, dataset: Any, schema: Any = None) -> None:
        self._dataset, self._schema = _ordered(dataset), schema

    def first(self) -> Any:
        return next(tables_of(self._dataset.limit(FIRST_ROWS), FIRST_ROWS), [])

    def count(self) -> int:
        return int(self._dataset.count())

    def class_names(self, column: str) -> list[str] | None:
        return class_names(self._schema, column) if hasattr(self._schema, "metadata") else None

    def tables(self, columns: list[str]) -> Iterator[Any]:
        return tables_of(self.dataset(columns), TABLE_ROWS)

    def dataset(self, columns: list[str] | None = None) -> Any:
        return self._dataset if columns is None else self._dataset.select_columns(columns)

    def pinned(self, columns: list[str]) -> "RayData":
        """These columns, stored in the cluster, so that every reading gives the same rows."""
        # The schema is taken first, since Ray's reader drops a file's metadata from its blocks.
        schema = self._dataset.schema().base_schema
        return RayData(self.dataset(columns).materialize(), schema)


Data = Files | RayData


def open_data(given: Any) -> Data:
    library = require("ray.data", "ray")
    if isinstance(given, str | os.PathLike):
        return Files(os.fspath(given))
    if not isinstance(given, library.Dataset):
        raise ValueError(
            f"The data is a {type(given).__name__}; pass a folder of Parquet files or a Ray Dataset."
        )
    return RayData(given)


def first_rows(data: Data) -> Any:
    if not len(table := data.first()):
        raise ValueError("The data has no rows.")
    return table


def tables_of(dataset: Any, rows: int | None = None) -> Iterator[Any]:
    yield from dataset.iter_batches(batch_size=rows, batch_format="pyarrow")


def _ordered(dataset: Any) -> Any:
    """A copy of the dataset that keeps its rows in order. The caller's own settings stay."""
    dataset = type(dataset).copy(dataset, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    return dataset


def _read_files(
    files: list[Any], schema: Any, columns: list[str] | None, numbers: dict[str, Any]
) -> Iterator[Any]:
    for number in numbers["id"]:
        yield from _read_file(files[number], schema, columns)


def _read_file(file: Any, schema: Any, columns: list[str] | None) -> Iterator[Any]:
    for batch in file.to_batches(schema=schema, columns=columns, **STREAMING):
        yield require("pyarrow", "ray").Table.from_batches([batch])
