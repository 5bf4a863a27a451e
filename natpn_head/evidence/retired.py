"""Terms that only heads saved in formats 1 and 2 have. They are evaluated, and no longer fitted."""

from torch import Tensor
from torch.nn import functional

from natpn_head.density import Density
from natpn_head.density.latent_map import directions
from natpn_head.density.reductions import log_sum_exp, plus_squares
from natpn_head.evidence.term import Term, Views


class LatentDensity(Term):
    """A flow from the whitened latent onto one Gaussian per class."""

    name = "latent"

    def __init__(self, density: Density) -> None:
        super().__init__()
        self.density = density

    def forward(self, views: Views) -> Tensor:
        return self.density.forward(views.whitened)


class Neighbours(LatentDensity):
    """A kernel density on training rows."""

    name = "neighbours"

    def forward(self, views: Views) -> Tensor:
        return self.density.forward(views.plain)


class Directions(LatentDensity):
    """A kernel density on the directions of whitened training rows."""

    name = "direction"

    def forward(self, views: Views) -> Tensor:
        return self.density.forward(directions(views.whitened))


class Contrast(Term):
    """The log ratio of the classes' density to one Gaussian's.

    `weight` holds a linear term per class, then the directions in which the classes differ.
    """

    name = "contrast"
    weight: Tensor
    bias: Tensor

    def __init__(self, classes: int, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.classes = classes
        self.keep(weight=weight, bias=bias)

    def forward(self, views: Views) -> Tensor:
        products = functional.linear(views.whitened, self.weight, self.bias)
        sizes = [self.classes, products.shape[-1] - self.classes]
        linear, projections = products.split_with_sizes(sizes, -1)
        return plus_squares(log_sum_exp(linear), projections, -1)
