"""An embedding's length, which its other terms divide out."""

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
    """A penalty outside the training rows' range. `extent` is (low, high, deviation), of the log."""

    name = "length"
    share = 0.25
    is_penalty = True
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


class Size(Term):
    """How far the log length is from the training rows' median, for heads that learn no classes."""

    name = "size"
    median: Tensor

    def __init__(self, median: Tensor) -> None:
        super().__init__()
        self.keep(median=median)

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        if not training.is_embedding or training.learns_classes:
            return None
        return cls(_log_length(training.rows.latent).median())

    def forward(self, views: Views) -> Tensor:
        return -(_log_length(views.latent) - self.median).abs()

    def unit(self, held_out: Tensor) -> Tensor:
        # Many backbones give all latents one length, up to rounding.
        return super().unit(held_out).clamp(min=0.02)


def _log_length(latent: Tensor) -> Tensor:
    return (length(latent) + 1e-18).log()
