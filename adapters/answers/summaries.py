"""What is kept of the tokens behind an answer: a few pooled layers, and the model's own scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

T = TypeVar("T")
# How deep the four blocks lie that are read.
DEPTHS = (0.4, 0.6, 0.8, 1.0)
# Of those four, the two that are kept of an answer's surroundings.
SOME = slice(1, None, 2)
# Keeps the logs finite where a model is certain.
TINY = 1e-6


class Tokens(NamedTuple):
    """(T, 4, W) states, and (T, 4) numbers: log probability, entropy, margin and highest logit."""

    states: Tensor
    numbers: Tensor


def at_depths(blocks: Sequence[T]) -> list[T]:
    """The four of these blocks, or of their outputs, that are read."""
    return [blocks[math.ceil(depth * len(blocks)) - 1] for depth in DEPTHS]


def stacked(outputs: Sequence[Tensor]) -> Tensor:
    """Blocks' (..., W) outputs as (..., blocks, W) unit vectors, lest a few huge tokens rule a mean."""
    width, device = max(x.shape[-1] for x in outputs), outputs[-1].device
    padded = [widened(x.to(device, torch.float32), width) for x in outputs]
    return functional.normalize(torch.stack(padded, -2), dim=-1)


def widened(vectors: Tensor, width: int) -> Tensor:
    missing = width - vectors.shape[-1]
    return functional.pad(vectors, (0, missing)) if missing else vectors


def distributions(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The log probabilities of (T, C) logits, and the `numbers` of each row's likeliest class."""
    log_probs = logits.float().clamp(min=-1e4).log_softmax(-1)
    probs = log_probs.exp()
    entropy, (most, best) = -(probs * log_probs).sum(-1), probs.max(-1, keepdim=True)
    margin = most[:, 0] - probs.scatter_(-1, best, 0).amax(-1)
    log_prob, logit = (x.gather(-1, best)[:, 0].float() for x in (log_probs, logits))
    return log_probs, torch.stack([log_prob, entropy, margin, logit], -1)


def mean_of(values: Tensor, members: Tensor) -> Tensor:
    """For each row of a (K, T) mask, the mean of its tokens' (T, ...) values; zeros if it has none."""
    weights = members.to(values)
    with torch.autocast(values.device.type, enabled=False):
        shares = weights / weights.sum(1, keepdim=True).clamp(min=1)
        return (shares @ values.reshape(len(values), -1)).view(len(shares), *values.shape[1:])


def beside(members: Tensor, reach: int = 2) -> Tensor:
    """For each row of a (K, T) mask, the tokens within `reach` of its own."""
    near = functional.max_pool1d(members[None].float(), 2 * reach + 1, 1, reach)[0]
    return (near > 0) & ~members


def summarised(
    tokens: Tokens, members: Tensor, surroundings: Tensor, own: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The (K, views, W) layers and (K, S) scores of K stretches of tokens, as `Reading` has them.

    `members` (K, T) marks each one's tokens. `surroundings` (K, 4, W) are the states of what lies
    around it. `own` is the log of the probability that the model gives it, if not its tokens' sum.
    """
    states, numbers = tokens
    members = members.to(states.device)
    counts = members.sum(1).clamp(min=1)
    means = mean_of(numbers, members)
    falling = numbers * numbers.new_tensor([1, -1, 1, 1])
    least, first = torch.where(members[..., None], falling, 1e4).amin(1), members.int().argmax(1)
    own = (means[:, 0] * counts if own is None else own.to(numbers)).clamp(max=-TINY)
    doubts = [own, means[:, 0], least[:, 0], numbers[first, 0], -means[:, 1], least[:, 1]]
    logs = [(-x).clamp(min=TINY).log() for x in doubts]
    scores = [own - (-own.expm1()).log(), 1 + counts.log(), *logs]
    scores += [least[:, 2], means[:, 3], least[:, 3]]
    views = [mean_of(states, members), surroundings[:, SOME].to(states)]
    width = max(x.shape[-1] for x in views)
    return torch.cat([widened(x, width) for x in views], 1), torch.stack(scores, 1)


def with_neighbours(tokens: Tokens, members: Tensor, inputs: Tensor) -> Tensor:
    """The `surroundings` of a whole answer, which are its input's views, and then of its parts."""
    near = mean_of(tokens.states, beside(members)[1:])
    width = max(near.shape[-1], inputs.shape[-1])
    return torch.cat([widened(inputs[None].to(near), width), widened(near, width)])
