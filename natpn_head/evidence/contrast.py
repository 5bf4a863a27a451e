"""How much better the classes explain a latent than one Gaussian over all rows does."""

from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.density.latent_map import principal_axes
from natpn_head.density.moments import group_means
from natpn_head.density.reductions import log_sum_exp, plus_squares
from natpn_head.evidence.term import Term, Training, Views

# Added to the variances within a class, so that no empty direction dominates.
RIDGE = 0.05


class Contrast(Term):
    """The log ratio of two Gaussian densities, as in the relative Mahalanobis distance.

    What all rows share cancels, which leaves the few directions in which the classes differ.
    `weight` holds a linear term per class, then those directions.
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

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        if not training.latent_map.unit or training.classes is None:
            return None
        whitening, moments = training.latent_map.whitening, training.moments
        # The map leaves a variance v in [0, 2]; 2 − v is what the mean eigenvalue became.
        within = ((whitening @ moments.scatter * whitening).sum(1) / moments.counts.sum()).clamp(
            0, 2
        )
        return cls.of(training.views.whitened, training.classes, within + RIDGE * (2 - within))

    @classmethod
    def of(cls, w: Tensor, assignment: Tensor, variances: Tensor) -> Self:
        """`w` is centred, and its coordinates are independent within a class, with `variances`."""
        _, assignment, counts = assignment.unique(return_inverse=True, return_counts=True)
        units = variances.rsqrt()
        means = group_means(w, assignment, len(counts)) * units
        weighted = means * (counts / counts.sum()).sqrt()[:, None]
        if len(means) <= w.shape[1]:
            between, mixes = principal_axes(weighted @ weighted.T)
            scaled_axes = mixes.T @ weighted
        else:
            between, axes = principal_axes(weighted.T @ weighted)
            scaled_axes = (axes * between.sqrt()).T
        projections = scaled_axes / (2 + 2 * between[:, None]).sqrt()
        bias = functional.pad(-0.5 * means.square().sum(1), (0, len(projections)))
        return cls(len(means), torch.cat([means, projections]) * units, bias)
