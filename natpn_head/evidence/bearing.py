"""Cosines to training rows without any whitening, for heads that learn no classes of their own.

Whitening is meant to shrink the spread within a class. Without classes it also shrinks the
directions that part one topic from another.
"""

from typing import Self

from torch import Tensor

from natpn_head.data.rows import at_most
from natpn_head.density.latent_map import directions
from natpn_head.evidence.term import Term, Training, Views

NEIGHBOURS, MAX_POINTS, MAX_NUMBERS = 10, 1024, 2**19


class Bearing(Term):
    """The mean of the largest cosines between latents, as seen from the training rows' mean."""

    name = "bearing"
    centre: Tensor
    points: Tensor

    def __init__(self, centre: Tensor, points: Tensor) -> None:
        super().__init__()
        self.keep(centre=centre, points=points)

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        if not training.is_embedding or training.learns_classes:
            return None
        rows = directions(training.rows.latent)
        some = at_most(len(rows), min(MAX_POINTS, MAX_NUMBERS // rows.shape[1]))
        centre = rows.mean(0)
        return cls(centre, directions(rows[some] - centre))

    def forward(self, views: Views) -> Tensor:
        cosines = directions(directions(views.latent) - self.centre) @ self.points.T
        return cosines.topk(min(NEIGHBOURS, len(self.points))).values.mean(-1)
