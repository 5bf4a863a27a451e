"""The highest vote of the kernel regression, which falls between classes and away from them."""

from typing import Self

from torch import Tensor

from natpn_head.evidence.term import Term, Training, Views


class Vote(Term):
    """Against what is `typical` for the class, since hard classes get less."""

    name = "vote"
    typical: Tensor

    def __init__(self, typical: Tensor) -> None:
        super().__init__()
        self.keep(typical=typical)

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        return None if training.typical_votes is None else cls(training.typical_votes)

    def forward(self, views: Views) -> Tensor:
        votes: Tensor = views.near.votes
        return (votes / self.typical).amax(-1)
