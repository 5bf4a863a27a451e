"""Finds the columns of an Arrow table that hold the inputs, and reads them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from natpn_head.basics.notices import listed, require
from natpn_head.data.frames import LABEL_NAMES

INPUT_NAMES = ("text", "sentence", "tokens", "words", "image", "img", "audio", "features")


@dataclass(frozen=True)
class InputColumns:
    """Columns of one number each if `are_features`; else one column, or two of texts."""

    names: list[str]
    are_features: bool

    @classmethod
    def of(
        cls, table: Any, wanted: str | Sequence[str] | None, others: Collection[str] = ()
    ) -> Self:
        """Without `wanted`, the column with a usual name, or else all but labels and `others`."""
        own = [x for x in table.column_names if x not in others and x.lower() not in LABEL_NAMES]
        if wanted is None:
            wanted = named(own, INPUT_NAMES) or own
        names = [wanted] if isinstance(wanted, str) else list(wanted)
        require_columns(table, names)
        if names and all(_is_number(table.schema.field(name).type) for name in names):
            return cls(names, True)
        if len(names) != 1:
            raise ValueError(
                f"The inputs are one column, or several of numbers, and {listed(names)} are "
                "neither. Name them with column=."
            )
        pair = named(own, ["text_pair"]) if names[0].lower() == "text" else None
        return cls([*names, pair] if pair else names, False)

    def read(self, table: Any) -> Any:
        """A list or an array, with one input per row."""
        block = require("ray.data.block", "ray").BlockAccessor.for_block(table)
        columns = [block.to_numpy(name) for name in self.names]
        if self.are_features:
            features = np.column_stack(columns)
            return features.astype(float) if features.dtype == object else features
        if len(columns) == 2:
            return [{"text": a, "text_pair": b} for a, b in zip(*columns, strict=True)]
        return [_dense(cell) for cell in columns[0]]


def named(names: Sequence[str], usual: Sequence[str]) -> str | None:
    """The first of the usual names that is there, in any letter case."""
    return next((name for one in usual for name in names if name.lower() == one), None)


def require_columns(table: Any, names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in table.column_names]:
        raise ValueError(
            f"The data has no column {listed(missing)}; it has {listed(table.column_names)}."
        )


def _is_number(kind: Any) -> bool:
    types = require("pyarrow", "ray").types
    checks = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
    return any(check(kind) for check in checks)


def _dense(cell: Any) -> Any:
    """Arrow gives a list of lists as an array of arrays, and memory that may not be written."""
    if not isinstance(cell, np.ndarray):
        return cell
    if cell.dtype != object:
        return cell.copy()
    parts = [_dense(part) for part in cell]
    shapes = {getattr(part, "shape", None) for part in parts}
    return np.stack(parts) if len(shapes) == 1 and None not in shapes else parts
