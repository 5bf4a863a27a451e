"""Padding must not change a result. Which side achieves that is found by trying."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from natpn_adapters.tracing import agree
from natpn_head.adapter import Encoded
from natpn_head.data.rows import Reading

# Of several residues, since a model that pools tokens may mind padding only at some lengths.
PROBE_LENGTHS = (5, 7, 8, 10, 16)

Read = Callable[[Mapping[str, Any]], Reading]


def pad_right(rows: Sequence[Encoded], pad_id: int) -> dict[str, Tensor]:
    batch = {}
    for name, first in rows[0].tensors.items():
        column = [row.tensors[name] for row in rows]
        if first.ndim == 0 or len(rows) == 1:
            batch[name] = torch.stack(column)
        else:
            value = pad_id if name == "input_ids" else 0
            batch[name] = torch.nn.utils.rnn.pad_sequence(column, True, value)
    return batch


def harmless_side(example: Encoded, pad_id: int, read: Read, eps: float) -> str:
    """Either "right", "left", or "none" where only rows of one length may share a batch."""
    rows = [of_length(example, length) for length in PROBE_LENGTHS]
    for side in ("right", "left"):
        try:
            padded = read_on_side(pad_right(rows, pad_id), side, read)
            pairs = (
                (padded.take([i]), read(pad_right([row], pad_id)))
                for i, row in enumerate(rows[:-1])
            )
            if all(_same(*pair, eps) for pair in pairs):
                return side
        except (RuntimeError, ValueError, IndexError):
            continue
    return "none"


def of_length(example: Encoded, length: int) -> Encoded:
    """The first and last tokens stay where they are, as some classifiers look for them."""
    own = len(example.tensors["input_ids"])
    inner = (1 + torch.arange(length - 2) % max(own - 2, 1)).clamp(max=own - 1)
    kept = torch.cat([torch.tensor([0]), inner, torch.tensor([own - 1])])
    return Encoded({n: x[kept] if x.shape[:1] == (own,) else x for n, x in example.tensors.items()})


def _same(padded: Reading, alone: Reading, eps: float) -> bool:
    if alone.mask is not None:
        length = alone.mask.shape[1]
        padded = padded.map(lambda tensor: tensor[:, :length])
    pairs = zip(padded.tensors().values(), alone.tensors().values(), strict=True)
    return all(agree(*pair, eps) for pair in pairs if pair[0].is_floating_point())


def read_on_side(batch: Mapping[str, Any], side: str, read: Read) -> Reading:
    """Moves the padding to `side` first. Positions come back where the caller had them."""
    mask = batch["attention_mask"]
    if torch.compiler.is_compiling():
        is_in_place = side == "none"  # a graph cannot branch on the mask
    else:
        is_in_place = all(mask.select(1, 0).tolist()) if side == "right" else bool(mask.all())
    if is_in_place or "position_ids" in batch:
        return read(batch)
    real = mask != 0
    tokenwise = [n for n, x in batch.items() if isinstance(x, Tensor) and x.shape[:2] == real.shape]
    places = torch.arange(real.shape[1], device=real.device)
    order = torch.where(real if side == "left" else ~real, places + 2**30, places).argsort(1)
    rows = torch.arange(real.shape[0], device=real.device)[:, None]
    moved = {**batch, **{name: batch[name][rows, order] for name in tokenwise}}
    if side == "none":
        lengths = real.sum(1).tolist()
        cut = [
            {n: moved[n][i : i + 1, :length] for n in tokenwise} for i, length in enumerate(lengths)
        ]
        reading = Reading.join([read({**batch, **row}) for row in cut])
    else:
        reading = read(moved)
    if reading.mask is None:
        return reading
    back = order.argsort(1).clamp(max=reading.mask.shape[1] - 1)
    return replace(reading.map(lambda tensor: tensor[rows, back]), mask=real)
