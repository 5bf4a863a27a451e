"""Likeness to the known strays: a kernel ridge regression that is 1 on them and 0 on the centres."""

from typing import Self

import torch
from torch import Tensor

from natpn_head.basics.precision import doubled
from natpn_head.data.rows import Reading, at_most
from natpn_head.density.bank import kernels_between, side_by_side
from natpn_head.density.moments import tame_deviation
from natpn_head.evidence.term import Term, Training, Views

MAX_KERNELS, RIDGE = 512, 0.05
# In deviations of held-out rows; less likeness than this costs nothing.
PENALTY_FROM = 1.0


def some_strays(strays: Reading) -> Reading:
    """The known strays that the term is fitted on."""
    return strays.take(at_most(len(strays), MAX_KERNELS))


class KnownStrays(Term):
    """`coefficients` are the centres', then those of `points`. `onset` is (start, deviation)."""

    name = "strays"
    is_penalty = True
    points: Tensor
    coefficients: Tensor
    onset: Tensor | None

    def __init__(
        self, points: Tensor, coefficients: Tensor, is_embedding: bool, onset: Tensor | None = None
    ) -> None:
        super().__init__()
        self.is_embedding = is_embedding
        self.keep(points=points, coefficients=coefficients, onset=onset)
        # Only while fitting: each stray's likeness, as if it had been left out.
        self.left_out = torch.zeros(0)

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        if training.strays is None:
            return None
        points = training.joined(some_strays(training.strays))
        both = torch.cat([side_by_side(training.bank.centres), points])
        among = doubled(kernels_between(both, both, training.is_embedding))
        wanted = (torch.arange(len(both)) >= len(both) - len(points)).to(among)
        inverse = (among + RIDGE * torch.eye(len(both), device=among.device)).inverse()
        coefficients = inverse @ wanted
        term = cls(points, coefficients.float(), training.is_embedding)
        term.left_out = (wanted - coefficients / inverse.diagonal())[-len(points) :].float().cpu()
        return term

    def forward(self, views: Views) -> Tensor:
        own = kernels_between(views.near.joined, self.points, self.is_embedding)
        return self.penalty(torch.cat([views.near.kernels, own], -1) @ self.coefficients)

    def penalty(self, likeness: Tensor) -> Tensor:
        """Until `settle`, the likeness itself."""
        if self.onset is None:
            return likeness
        return ((self.onset[0] - likeness) / self.onset[1]).clamp(max=0)

    def settle(self, held_out: Tensor) -> Tensor:
        deviation = tame_deviation(held_out).clamp(min=2e-3)
        self.onset = torch.stack([held_out.median() + PENALTY_FROM * deviation, deviation])
        return self.penalty(held_out)
