"""Ordered classes with a Dirichlet posterior."""

import torch
from torch import Tensor

from natpn_head.families.categorical import CategoricalFamily
from natpn_head.labels import Grades

# Under the prior alone, an even number of grades has exactly half of the mass below its middle.
HALF = 0.5 - 1e-6


class OrdinalFamily(CategoricalFamily):
    """The categorical family, whose value is the median and whose label sets have no holes."""

    name = "ordinal"
    task = "ordinal"
    labels = Grades
    is_ordered = True

    def value(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        return (self.probs(estimate, log_evidence).cumsum(-1)[..., :-1] < HALF).sum(-1)

    def label_scores(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        """No grade scores worse than one farther out, so any bound on the scores gives a range."""
        return _lowest_beyond(super().label_scores(estimate, log_evidence))

    def completed(self, inside: Tensor) -> Tensor:
        return _lowest_beyond((~inside).long()) == 0


def _lowest_beyond(values: Tensor) -> Tensor:
    """Lowers each value until they fall, without a rise, from both ends to the least."""
    return torch.maximum(values.cummin(-1).values, values.flip(-1).cummin(-1).values.flip(-1))
