"""Turns pandas' nullable columns into NumPy arrays, in which a missing cell is NaN."""

from typing import Any

import numpy as np


def is_pandas_na(value: Any) -> bool:
    return type(value).__name__ in ("NAType", "NaTType")


def as_array(table: Any) -> np.ndarray:
    """The values of a frame, a Series or an array. Columns of numbers give an array of numbers."""
    if hasattr(table, "iloc") and table.ndim == 2 and len(table.columns):
        kinds = [getattr(kind, "numpy_dtype", kind) for kind in table.dtypes]
        is_nullable = not all(isinstance(kind, np.dtype) for kind in table.dtypes)
        if is_nullable and all(isinstance(x, np.dtype) and x.kind in "biuf" for x in kinds):
            if table.isna().any(axis=None):
                return np.asarray(table.astype("Float64").to_numpy(float, na_value=np.nan))
            return np.asarray(table.to_numpy(np.result_type(*kinds)))
    array: np.ndarray = table if isinstance(table, np.ndarray) else table.to_numpy()
    if array.dtype != object or not array.size:
        return array
    return np.where(np.vectorize(is_pandas_na, [bool])(array), np.nan, array)
