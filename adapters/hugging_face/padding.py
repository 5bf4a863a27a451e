"""Padding must not change a result. Which side achieves that is found by trying."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from natpn_adapters.tracing import agree
from natpn_head.adapter import Encoded
from natpn_head.rows import Reading

PROBE_TOKENS = 8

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
    length = len(example.tensors["input_ids"])
    # The last token stays, as some classifiers look for it.
    kept = torch.tensor([*range(min(length, PROBE_TOKENS) - 1), length - 1])
    short = {n: x[kept] if x.shape[:1] == (length,) else x for n, x in example.tensors.items()}
    longer = {
        n: torch.cat([x[:1].expand(PROBE_TOKENS - 1, *x.shape[1:]), x]) if x.ndim else x
        for n, x in short.items()
    }
    both = pad_right([Encoded(short), Encoded(longer)], pad_id)
    for side in ("right", "left"):
        try:
            alone = read({name: tensor[None] for name, tensor in short.items()})
            padded = read_on_side(both, side, read).take(slice(1))
        except (RuntimeError, ValueError, IndexError):
            continue
        if padded.mask is not None:
            padded = padded.map(lambda tensor: tensor[:, : len(kept)])
        pairs = zip(padded.tensors().values(), alone.tensors().values(), strict=True)
        if all(agree(*pair, eps) for pair in pairs if pair[0].is_floating_point()):
            return side
    return "none"


def read_on_side(batch: Mapping[str, Any], side: str, read: Read) -> Reading:
    """Moves the padding to `side` first. Positions come back where the caller had them."""
    real = batch["attention_mask"] != 0
    if torch.compiler.is_compiling():
        # An export documents right padding; other compiled code cannot branch on the mask.
        is_in_place = side == "none" or (side == "right" and torch.compiler.is_exporting())
    else:
        is_in_place = bool((real[:, 0] if side == "right" else real).all())
    if is_in_place or "position_ids" in batch:
        return read(batch)
    tokenwise = [n for n, x in batch.items() if isinstance(x, Tensor) and x.shape[:2] == real.shape]
    places = torch.arange(real.shape[1], device=real.device)
    order = (places + real.shape[1] * (real if side == "left" else ~real)).argsort(1)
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
