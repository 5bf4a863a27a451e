"""The distance to the nearest centres, against how far apart the centres there are."""

from typing import Self

from torch import Tensor

from natpn_head.density.bank import side_by_side
from natpn_head.density.neighbourhood import nearness, spacings_of
from natpn_head.evidence.term import Term, Training, Views


class Isolation(Term):
    """It finds a stranger beside a tight class, where a loose class would have a member."""

    name = "isolation"
    spacings: Tensor

    def __init__(self, spacings: Tensor) -> None:
        super().__init__()
        self.keep(spacings=spacings)

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls(spacings_of(side_by_side(training.bank.centres), 1.0))

    def forward(self, views: Views) -> Tensor:
        return nearness(views.near.distances, self.spacings)

    def unit(self, held_out: Tensor) -> Tensor:
        return super().unit(held_out).clamp(min=0.02)
