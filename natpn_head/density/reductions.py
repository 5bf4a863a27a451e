"""Reductions in as few operations as possible: for one input, their count is the head's latency."""

import torch
from torch import Tensor


def log_sum_exp(values: Tensor) -> Tensor:
    """Over the last dimension. `Tensor.logsumexp` takes nine operations for this."""
    return values.amax(-1) - values.log_softmax(-1).amax(-1)


def length(vectors: Tensor, keepdim: bool = False) -> Tensor:
    found: Tensor = torch.linalg.vector_norm(vectors, 2, -1, keepdim)
    return found


def plus_squares(start: Tensor, vectors: Tensor, sign: int = 1) -> Tensor:
    lengths = length(vectors)
    return torch.addcmul(start, lengths, lengths, value=sign)
