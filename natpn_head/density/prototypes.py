"""One direction per class, which its name gives and its inputs move."""

from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.density.latent_map import directions


class Prototypes(Part):
    """Gives (..., C) cosines to the classes, as seen from a `centre`.

    `means` (C, D) are longer than 1 for a class whose direction is unsure, since its own inputs
    point less that way.
    """

    name = "prototypes"
    centre: Tensor
    means: Tensor

    def __init__(self, centre: Tensor, means: Tensor) -> None:
        super().__init__()
        self.keep(centre=centre, means=means)

    def forward(self, latent: Tensor) -> Tensor:
        return seen_from(self.centre, latent) @ self.means.T


def seen_from(centre: Tensor, latent: Tensor) -> Tensor:
    """The directions from a point inside the unit sphere to these latents on it."""
    return directions(directions(latent) - centre)
