"""The default's encoder: a narrow latent that keeps how far an input is from the training rows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from natpn_head.basics.part import Part
from natpn_head.density.reductions import length
from natpn_head.evidence.term import Term, Views

# The origin lies this many deviations on the familiar side of a typical held-out row.
ORIGIN = 2.0
# Gaps are rounded off near zero, so that the most familiar inputs do not tie.
SHARPNESS = 2.0
# The length of a deviation. In this unit the paper's budgets give evidence of a useful size.
UNIT = 0.2


class Gaps(Part):
    """One coordinate per term: how far its score falls short of a very familiar input's.

    `centres` and `units` are the (T,) medians and deviations of held-out rows' scores. ‖z‖² is the
    sum of the squared gaps by their `weights`. Terms past `width` share the last coordinate.
    """

    name = "gaps"
    centres: Tensor
    units: Tensor
    weights: Tensor

    def __init__(
        self,
        terms: Iterable[Term],
        centres: Tensor,
        units: Tensor,
        weights: Tensor,
        width: int | None = None,
    ) -> None:
        super().__init__()
        self.terms: Any = nn.ModuleList(terms)
        self.width = width
        self.keep(centres=centres, units=units, weights=weights)

    def forward(self, views: Views) -> Tensor:
        """The (..., H) latent."""
        return self.of_scores(scores_of(self.terms, views))

    def of_scores(self, scores: Tensor) -> Tensor:
        """The latent of rows whose terms have these (..., T) scores."""
        z = gaps_of((self.centres - scores) / self.units) * (UNIT * self.weights.sqrt())
        if self.width is None or self.width >= len(self.terms):
            return z
        return torch.cat([z[..., : self.width - 1], length(z[..., self.width - 1 :], True)], -1)


def gaps_of(shortfalls: Tensor) -> Tensor:
    """From the deviations by which scores are under the typical one, to distances from the origin."""
    return functional.softplus(ORIGIN + shortfalls, SHARPNESS)


def scores_of(terms: Iterable[Term], views: Views) -> Tensor:
    """(..., T), one column per term."""
    return torch.stack([term.forward(views) for term in terms], -1)
