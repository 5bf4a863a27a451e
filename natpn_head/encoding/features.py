"""Batches of ready features, for the head alone. A memory-mapped array is read in slices."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_head.adapter import Encoded
from natpn_head.basics.precision import placed
from natpn_head.data.rows import Batch, Inputs, Reading, join_padded
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass, digest
from natpn_head.layouts import layout_of_features

# No backbone runs, so small batches would only add overhead.
NUMBERS_PER_BATCH, MAX_BATCH_ROWS = 2**22, 4096


def feature_batches(source: Source, run: Pass, device: torch.device) -> Iterator[Batch]:
    """Yields the source's features as batches of items, on the device."""
    first = next(iter(source), None)
    if first is None:
        return
    numbers = max(_as_tensor(first[0], 0).numel(), 1)
    size = max(run.batch_size, min(NUMBERS_PER_BATCH // numbers, MAX_BATCH_ROWS))
    for indices, labels, latent, mask in _slices(source, size):
        keys = None
        if run.keyed:
            keys = torch.tensor([digest(row) for row in latent.cpu().float().flatten(1).numpy()])
        reading = Reading(latent=latent, mask=mask).map(lambda tensor: placed(tensor, device))
        # A sequence has labels for its own length, not for that of the batch's longest.
        lengths = mask.sum(1).tolist() if mask is not None and mask.ndim == 2 else []
        rows = [Encoded({}, torch.arange(length)) for length in lengths]
        uncut = torch.zeros(len(indices), dtype=torch.bool)
        inputs = Inputs(indices=torch.tensor(indices), keys=keys, truncated=uncut)
        layout = layout_of_features(mask is not None, run.layout)
        yield layout.split(reading, rows, inputs)._replace(labels=labels)


def _slices(source: Source, size: int) -> Iterator[tuple[list[int], list[Any], Tensor, Any]]:
    """Yields (indices, labels, features, mask of real positions) for `size` inputs at a time."""
    if isinstance(source.rows, np.ndarray | Tensor):
        for start in range(0, len(source.rows), size):
            latent = _as_tensor(source.rows[start : start + size], start)
            indices = list(range(start, start + len(latent)))
            labels = (source.labels or [])[start : start + size]
            mask = torch.ones(latent.shape[:-1], dtype=torch.bool) if latent.ndim > 2 else None
            yield indices, labels, latent, mask
        return
    numbered, expected = source.numbered(), None
    while window := list(itertools.islice(numbered, size)):
        rows = [_as_tensor(item, index) for index, (item, _) in window]
        for (index, _), row in zip(window, rows, strict=True):
            expected = expected or row.shape
            if (row.ndim, row.shape[-1]) != (len(expected), expected[-1]):
                raise ValueError(
                    f"Row {index} has shape {tuple(row.shape)} but row 0 has {tuple(expected)}. "
                    "Give every row the same number of features."
                )
        mask = None
        if rows[0].ndim > 1:
            mask = join_padded([torch.ones(1, *row.shape[:-1], dtype=torch.bool) for row in rows])
        labels = [label for _, (_, label) in window]
        yield [index for index, _ in window], labels, join_padded([r[None] for r in rows]), mask


def _as_tensor(values: Any, index: int) -> Tensor:
    """One input's features, or a slice of them, as floats. An error names the row `index`."""
    if isinstance(values, Mapping) and len(values) == 1:
        (values,) = values.values()
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            if array.dtype.kind in "USc":
                raise TypeError
            dtype = np.float32 if array.dtype in (np.float16, np.float32) else np.float64
            values = torch.from_numpy(np.array(array, dtype=dtype, order="C", ndmin=1))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The features from row {index} on are not an array of real numbers. NatPNHead "
                "takes features; for texts or images use attach()."
            ) from error
    tensor: Tensor = torch.atleast_1d(values.detach()).contiguous()
    return tensor if tensor.dtype == torch.float64 else tensor.float()
