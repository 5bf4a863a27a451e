"""How near the nearest training rows are, over all views."""

from typing import Self

from torch import Tensor

from natpn_head.evidence.term import Term, Training, Views


class Closeness(Term):
    """Views that part the classes well count most."""

    name = "closeness"
    shares: Tensor

    def __init__(self, shares: Tensor) -> None:
        super().__init__()
        self.keep(shares=shares)

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls(training.view_shares)

    def forward(self, views: Views) -> Tensor:
        closeness: Tensor = views.near.closeness
        return closeness @ self.shares

    def unit(self, held_out: Tensor) -> Tensor:
        return super().unit(held_out).clamp(min=0.3)
