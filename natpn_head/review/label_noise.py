"""The chance that a class label is wrong, from a model of how labels get swapped.

A given label is the true one passed through a table of swaps. The true one has the probabilities
of a decoder and of a vote among neighbours, neither of which saw the row. The table and the two
weights are fitted by likelihood.
"""

from collections.abc import Callable

import numpy as np
import scipy
import torch
from torch import Tensor

from natpn_head.fitting.context import training_modes

ROUNDS = 8
# The decoder was tempered for the given labels, and the true ones are at least as predictable.
# Without such bounds, soft probabilities would explain any noise away.
WEIGHT_BOUNDS = [(1.0, 10.0), (0.3, 10.0)]
# However clean the labels look, this share is taken to be wrong; and never more than that.
MIN_NOISE, MAX_NOISE = 0.02, 0.45
# In rows per class: how firmly the table is held to even swaps, where it may depart from them.
FIRMNESS = 10.0
# Classes that are merely alike also look swapped, so uneven swaps must gain this many nats a row.
MIN_GAIN = 0.025


@training_modes()
def true_label_chances(views: Tensor, candidates: Tensor, sizes: Tensor) -> Tensor:
    """The (N, K) probabilities that each of a row's K `candidates` is its true class.

    `views` (N, K, 2) are the decoder's and the neighbours' log scores of them. Each row's first
    candidate is its given label. `sizes` counts each class's rows.
    """
    views, is_given = views.double(), torch.arange(candidates.shape[1]) == 0
    pairs = (candidates * len(sizes) + candidates[:, :1]).unique(return_inverse=True)[1]
    # Two classes swap equally many rows. Else a huge one, such as the tag O, would be taken to
    # supply most rows of every small one.
    sizes = sizes.double().clamp(min=1)
    distinct, places = sizes.unique(return_inverse=True)
    leaving = ((sizes / distinct[:, None]).clamp(max=1).sum(1) - 1)[places[candidates]]
    arriving = (sizes[candidates[:, :1]] / sizes[candidates]).clamp(max=1)
    flows = torch.where(is_given, -leaving, arriving) / (len(sizes) - 1)

    def even(rate: Tensor) -> Tensor:
        return is_given + rate * flows

    def others(places: Tensor, truths: Tensor) -> Tensor:
        return (places.flatten().bincount(truths.flatten())[places] - truths).clamp(min=0)

    start = torch.tensor([1.0, 0.5, 0.15], dtype=torch.float64)
    evenly = _fitted(views, even, start, 25)[1]
    settings, joint = start, views @ start[:2] + even(start[2]).log()
    for _ in range(ROUNDS):
        truths = joint.softmax(1)
        rate = truths[:, 1:].sum(1).mean().clamp(MIN_NOISE, MAX_NOISE)
        swaps = others(pairs, truths) + FIRMNESS * even(rate)
        swaps = swaps / (others(candidates, truths) + FIRMNESS)
        settings, joint = _fitted(views, swaps, settings, 3)
    gain = (joint.logsumexp(1) - evenly.logsumexp(1)).mean()
    return (joint if gain > MIN_GAIN else evenly).softmax(1)


def _fitted(
    views: Tensor, swaps: Tensor | Callable[[Tensor], Tensor], start: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Fits the two weights and the rate of swaps. Gives them, and log P(true label, given label)."""

    def joint(settings: Tensor) -> Tensor:
        table = swaps if isinstance(swaps, Tensor) else swaps(settings[2])
        return (views @ settings[:2]).log_softmax(1) + table.log()

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        settings = torch.tensor(values, requires_grad=True)
        # The penalty keeps the weights finite where the classes lie well apart.
        penalty = 0.5 * settings[:2].square().sum() / len(views)
        total = penalty - joint(settings).logsumexp(1).mean()
        return total.item(), torch.autograd.grad(total, settings)[0].numpy()

    bounds = [*WEIGHT_BOUNDS, (MIN_NOISE, MAX_NOISE)]
    best = scipy.optimize.minimize(
        loss, start.numpy(), jac=True, bounds=bounds, options={"maxiter": steps}
    )
    return torch.from_numpy(best.x), joint(torch.from_numpy(best.x))
