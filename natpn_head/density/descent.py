"""Gradient descent with early stopping, for the parts of a head that have no closed form."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Generator, Tensor, nn

BATCH_ROWS = 256
# Early stopping counts rounds: passes over the rows, but no shorter or longer than this.
MIN_ROUND_STEPS, MAX_ROUND_STEPS = 4, 40
MAX_VALIDATION_ROWS = 5000


def descend(
    parameters: Iterable[nn.Parameter],
    losses: Callable[[Tensor], Tensor],
    training: Tensor,
    validation: Tensor,
    random: Generator,
    *,
    learning_rate: float,
    rounds: int,
    patience: int,
) -> float:
    """Lowers `losses(row indices)`, keeps the best round's parameters, and returns the gain."""
    trained = list(parameters)
    if not trained:
        return 0.0
    validation = (validation if len(validation) else training)[:MAX_VALIDATION_ROWS]
    optimizer = torch.optim.Adam(trained, learning_rate, fused=True)
    steps = min(max(math.ceil(len(training) / BATCH_ROWS), MIN_ROUND_STEPS), MAX_ROUND_STEPS)

    @torch.no_grad()
    def checkpoint() -> tuple[float, list[Tensor]]:
        return float(losses(validation).mean()), [parameter.clone() for parameter in trained]

    best = first = checkpoint()
    stale = 0
    for _ in range(rounds):
        shape = (steps, min(BATCH_ROWS, len(training)))
        for rows in training[torch.randint(len(training), shape, generator=random)]:
            optimizer.zero_grad()
            losses(rows).mean().backward(inputs=trained)
            if nn.utils.clip_grad_norm_(trained, 10.0, foreach=True).isfinite():
                optimizer.step()
        latest = checkpoint()
        best, stale = (latest, 0) if latest[0] < best[0] - 1e-4 else (best, stale + 1)
        if stale >= patience:
            break
    for parameter, saved in zip(trained, best[1], strict=True):
        parameter.data, parameter.grad = saved, None
    return first[0] - best[0]
