"""An embedding's log length, as one more coordinate of its density."""

import math
from typing import Self

import torch
from torch import Tensor

from natpn_head.density.reductions import length
from natpn_head.evidence.term import Term, Training, Views

# The tails' deviation is the rows' own, kept within these bounds.
DEVIATION_BOUNDS = (0.05, 0.4)
QUANTILE = 0.002


class Length(Term):
    """Flat over the training rows' range, with Gaussian tails. `extent` is (low, high, deviation)."""

    name = "length"
    share = 0.0
    is_in_density = True
    extent: Tensor

    def __init__(self, extent: Tensor) -> None:
        super().__init__()
        self.keep(extent=extent)

    def forward(self, views: Views) -> Tensor:
        low, high, deviation = self.extent.unbind()
        own = _log_length(views.latent)
        return ((own - own.clamp(low, high)) / deviation).square() * -0.5

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        if not training.is_embedding:
            return None
        lengths = _log_length(training.rows.latent).cpu()
        low, middle, high = lengths.quantile(torch.tensor([QUANTILE, 0.5, 1 - QUANTILE]))
        deviation = (lengths - middle).abs().mean() * math.sqrt(math.pi / 2)
        deviation = deviation.clamp(*DEVIATION_BOUNDS)
        return cls(torch.stack([low - deviation, high + deviation, deviation]))


def _log_length(latent: Tensor) -> Tensor:
    return (length(latent) + 1e-18).log()
