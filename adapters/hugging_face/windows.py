"""A text longer than the model takes, read in windows.

Its row holds the windows end to end, each with its own special tokens and prompt, and their lengths.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from natpn_adapters.hugging_face.padding import pad_right
from natpn_head.adapter import Encoded
from natpn_head.data.rows import Reading

LENGTHS = "window_lengths"
# Bounds the memory of a pass, however long the texts are.
TOKENS_AT_ONCE = 8192


def split(row: Encoded, start: int, stop: int, limit: int) -> Encoded:
    """Shares the tokens from `start` to `stop` evenly among windows, and repeats the others."""
    total = len(row.tensors["input_ids"])
    room = limit - (total - (stop - start))
    parts = torch.arange(start, stop).tensor_split(-((start - stop) // room))
    windows = [torch.cat([torch.arange(start), part, torch.arange(stop, total)]) for part in parts]
    order = torch.cat(windows)
    tensors = {name: x[order] for name, x in row.tensors.items() if x.shape[:1] == (total,)}
    tensors[LENGTHS] = torch.tensor([len(window) for window in windows])
    if row.positions is None:
        return Encoded(tensors)
    firsts = torch.zeros(total, dtype=torch.long)
    firsts.scatter_reduce_(0, order, torch.arange(len(order)), "amin", include_self=False)
    return Encoded(tensors, torch.where(row.positions < 0, -1, firsts[row.positions]))


def unpack(tensors: Mapping[str, Tensor]) -> list[Encoded]:
    """One row's windows, without any padding."""
    lengths = [length for length in tensors[LENGTHS].tolist() if length]
    columns = {n: x[: sum(lengths)].split(lengths) for n, x in tensors.items() if n != LENGTHS}
    return [Encoded({n: x[i] for n, x in columns.items()}) for i in range(len(lengths))]


def read(
    batch: Mapping[str, Any], pad_id: int, read_batch: Callable[[Mapping[str, Any]], Reading]
) -> Reading:
    rows = [unpack({n: x[i] for n, x in batch.items()}) for i in range(len(batch[LENGTHS]))]
    windows = [window for row in rows for window in row]
    step = max(TOKENS_AT_ONCE // int(batch[LENGTHS].max()), 1)
    parts = [pad_right(windows[i : i + step], pad_id) for i in range(0, len(windows), step)]
    whole, joined, start = Reading.join([read_batch(part) for part in parts]), [], 0
    for row in rows:
        joined.append(_as_one(whole.take(slice(start, start + len(row)))))
        start += len(row)
    return Reading.join(joined)


def _as_one(reading: Reading) -> Reading:
    """A weighted mean of a text's windows; per token, their tokens end to end."""
    if (mask := reading.mask) is not None:
        return reading.map(lambda tensor: tensor[mask][None])
    # A window weighs by how far it stands out. In a plain mean, ten windows of other matter cost
    # one passage 10 points of accuracy; these weights cost about 1 where all windows agree.
    latent = reading.latent.detach().cpu().double()
    weights = (latent - latent.mean(0)).square().sum(1) + 1e-30
    weights /= weights.sum()
    return reading.map(lambda x: (x.movedim(0, -1) * weights.to(x)).sum(-1)[None])
