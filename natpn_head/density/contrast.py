"""How much better the classes explain a latent than one Gaussian over all rows does."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.density.latent_map import principal_axes
from natpn_head.density.moments import group_means
from natpn_head.density.reductions import log_sum_exp, plus_squares
from natpn_head.part import Part


class Contrast(Part):
    """The log ratio of two Gaussian densities, as in the relative Mahalanobis distance.

    What all rows share cancels, which leaves the few directions in which the classes differ.
    `weight` holds a linear term per class, then those directions.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.declare("weight", "bias")

    def settings(self) -> dict[str, Any]:
        return {"classes": self.classes}

    def forward(self, w: Tensor) -> Tensor:
        """(..., H) to (...)."""
        products = functional.linear(w, self.weight, self.bias)
        sizes = [self.classes, products.shape[-1] - self.classes]
        linear, projections = products.split_with_sizes(sizes, -1)
        return plus_squares(log_sum_exp(linear), projections, -1)

    @classmethod
    def fit(cls, w: Tensor, assignment: Tensor, variances: Tensor) -> Self:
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
        contrast = cls(len(means))
        contrast.weight = torch.cat([means, projections]) * units
        contrast.bias = functional.pad(-0.5 * means.square().sum(1), (0, len(projections)))
        return contrast
