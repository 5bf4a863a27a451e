"""The terms of a head whose classes have names. fitting/recipes/from_names.py fits them."""

from torch import Tensor

from natpn_head.density.prototypes import seen_from
from natpn_head.evidence.term import Term, Views

# A neighbour counts by this power of its cosine.
NEIGHBOUR_POWER = 3
# The lead in cosine of a stray over the best class that counts as one deviation.
STRAY_UNIT = 0.05


class Likeness(Term):
    """The cosine to the likeliest class."""

    name = "likeness"

    def forward(self, views: Views) -> Tensor:
        assert views.likeness is not None
        return views.likeness.amax(-1)


class Relevance(Term):
    """How well the unlabelled inputs around an input match any class.

    `points` (M, D) are those inputs, and `relevance` (M,) is near 1 for a class's best matches.
    """

    name = "relevance"
    centre: Tensor
    points: Tensor
    relevance: Tensor

    def __init__(self, centre: Tensor, points: Tensor, relevance: Tensor, neighbours: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.keep(centre=centre, points=points, relevance=relevance)

    def forward(self, views: Views) -> Tensor:
        nearest = (seen_from(self.centre, views.latent) @ self.points.T).topk(self.neighbours + 1)
        # Counted from the next one out, so that the score has no step where the neighbours change.
        weights = nearest.values.clamp(min=0) ** NEIGHBOUR_POWER
        weights = weights[..., :-1] - weights[..., -1:]
        total = (weights * self.relevance[nearest.indices[..., :-1]]).sum(-1)
        return total / (weights.sum(-1) + 1e-6)


class StrayLikeness(Term):
    """Falls once an input is more like a known stray than like any class."""

    name = "stray likeness"
    is_penalty = True
    centre: Tensor
    points: Tensor

    def __init__(self, centre: Tensor, points: Tensor) -> None:
        super().__init__()
        self.keep(centre=centre, points=points)

    def forward(self, views: Views) -> Tensor:
        assert views.likeness is not None
        nearest = (seen_from(self.centre, views.latent) @ self.points.T).amax(-1)
        return (views.likeness.amax(-1) - nearest).clamp(max=0) / STRAY_UNIT
