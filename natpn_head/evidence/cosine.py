"""The cosine to the nearest centre, with the views side by side."""

from typing import Self

from torch import Tensor

from natpn_head.evidence.term import Term, Training, Views


class Cosine(Term):
    name = "cosine"

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls()

    def forward(self, views: Views) -> Tensor:
        cosines: Tensor = views.near.cosines
        return cosines.amax(-1)
