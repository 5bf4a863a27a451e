"""Nearness to remembered points, judged by how far apart the points there are."""

from typing import Self

import torch
from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.data.rows import at_most
from natpn_head.density.bank import NEIGHBOURS

MAX_POINTS = 1024
# A point's spacing is its mean squared distance to this many others.
SPACING_NEIGHBOURS = 5
# Added to each spacing, lest copies leave none: shares of the median, and of the squared length.
LEAST_SPACING, ROUNDING = 0.1, 1e-4


class Neighbourhood(Part):
    """A smooth local outlier factor. `spacings` (M,) divide the squared distances to the points."""

    name = "neighbourhood"
    points: Tensor
    squares: Tensor
    spacings: Tensor

    def __init__(self, points: Tensor, squares: Tensor, spacings: Tensor) -> None:
        super().__init__()
        self.keep(points=points, squares=squares, spacings=spacings)

    @classmethod
    def fit(cls, rows: Tensor, power: float) -> Self:
        """A `power` of 0 ignores the spacing, and one of 1 evens it out."""
        points = rows[at_most(len(rows), MAX_POINTS)]
        return cls(points, (points * points).sum(1), spacings_of(points, power))

    def forward(self, x: Tensor) -> Tensor:
        """(..., D) to (...) scores, which are higher near the points."""
        return nearness(self._distances(x), self.spacings)

    def _distances(self, x: Tensor) -> Tensor:
        """(..., M) squared distances to the points."""
        return (x * x).sum(-1, keepdim=True) + self.squares - 2 * (x @ self.points.T)


class NearestSpacing(Neighbourhood):
    """Only the nearest points' spacings count, so that a far, lone point excuses nothing.

    The price is a small step in the score where those points change.
    """

    name = "nearest spacing"

    def forward(self, x: Tensor) -> Tensor:
        nearest = self._distances(x).topk(min(NEIGHBOURS, len(self.points)), largest=False)
        spacing = self.spacings[nearest.indices].log().mean(-1).exp()
        return -(nearest.values.mean(-1).abs() / spacing + LEAST_SPACING).log()


def spacings_of(points: Tensor, power: float) -> Tensor:
    """The (M,) spacings of (M, D) points: the median for a typical one, and others by `power`."""
    count = min(SPACING_NEIGHBOURS + 1, len(points))
    nearest = torch.cat(
        [torch.cdist(part, points).topk(count, largest=False).values for part in points.split(1024)]
    )
    own = nearest.square().sum(1) / max(count - 1, 1)
    own = own + LEAST_SPACING * own.median() + ROUNDING * (points * points).sum(1).mean() + 1e-12
    return own.median() * (own / own.median()) ** power


def nearness(distances: Tensor, spacings: Tensor) -> Tensor:
    """From (..., M) squared distances, minus the log of the least few in units of their spacing."""
    nearest = (distances / spacings).topk(min(NEIGHBOURS, len(spacings)), largest=False).values
    return -(nearest.mean(-1).abs() + LEAST_SPACING).log()
