"""The flow's base: a mixture of Gaussians, evaluated in one matrix product."""

import math
from typing import Self

import torch
from torch import Generator, Tensor
from torch.nn import functional

from natpn_head.basics.part import Part
from natpn_head.density.latent_map import leading_directions
from natpn_head.density.moments import group_means
from natpn_head.density.reductions import length, log_sum_exp, plus_squares

# Of the total variance. Tighter components would cancel in float32 when the square is expanded.
MIN_VARIANCE_SHARE = 1e-3


class Mixture(Part):
    """Component c has mean μ_c and covariance σ²(I + S_c), where S_c has a small rank r.

    Its log density is a constant, plus terms linear in z, minus ‖z‖²/2σ², plus r squared
    projections. `weight` and `bias` hold the K linear terms, then the K·r projections.
    """

    name = "mixture"
    weight: Tensor
    bias: Tensor
    half_precision: Tensor

    def __init__(
        self, components: int, weight: Tensor, bias: Tensor, half_precision: Tensor
    ) -> None:
        super().__init__()
        self.components = components
        self.keep(weight=weight, bias=bias, half_precision=half_precision)

    def forward(self, z: Tensor) -> Tensor:
        """(..., H) to the (...) log density."""
        weight, count = self.weight, self.components
        products = functional.linear(z, weight, self.bias)
        if weight.shape[0] > count:
            linear, projections = products.split_with_sizes([count, weight.shape[0] - count], -1)
            products = plus_squares(linear, torch.unflatten(projections, -1, (count, -1)))
        radius = length(z)
        return torch.addcmul(log_sum_exp(products), self.half_precision * radius, radius, value=-1)

    def log_scale(self) -> Tensor:
        """The part of the log density that depends on σ alone, up to a constant."""
        return 0.5 * self.weight.shape[1] * self.half_precision.log()

    @classmethod
    def of(cls, means: Tensor, variance: float, axes: Tensor, spreads: Tensor) -> Self:
        """Equally likely components: S_c has (K, r, H) unit `axes` and (K, r) eigenvalues."""
        count, width = means.shape
        factors = axes * (spreads / (1 + spreads) / (2 * variance)).sqrt()[..., None]
        log_volume = width * math.log(2 * math.pi * variance) + spreads.log1p().sum(-1)
        constants = -0.5 * (log_volume + means.square().sum(-1) / variance) - math.log(count)
        weight = torch.cat([means / variance, factors.flatten(0, 1)])
        bias = torch.cat([constants, -(factors * means[:, None]).sum(-1).flatten()])
        return cls(count, weight, bias, means.new_tensor(0.5 / variance))

    @classmethod
    def round(cls, means: Tensor, variance: float) -> Self:
        """Round components: a kernel density, or with one mean a plain Gaussian."""
        return cls.of(means, variance, means[:, None][:, :0], means[:, :0])

    @classmethod
    def fit(cls, z: Tensor, assignment: Tensor, rank: int, random: Generator) -> Self:
        """One component per distinct value of `assignment`: half pooled variance, half its own."""
        _, assignment, counts = assignment.unique(return_inverse=True, return_counts=True)
        means = group_means(z, assignment, len(counts))
        residuals = z - means[assignment]
        total = float(z.var(0, correction=0).mean()) or 1.0
        pooled = max(float(residuals.square().mean()), MIN_VARIANCE_SHARE * total)
        rank = min(rank, z.shape[1], int(counts.max()) - 1)
        axes, spreads = z.new_zeros(len(means), rank, z.shape[1]), z.new_zeros(len(means), rank)
        for index, rows in enumerate(assignment.argsort(stable=True).split(counts.tolist())):
            if kept := min(rank, len(rows) - 1):
                singular, directions = leading_directions(residuals[rows], kept + 8, random)
                axes[index, :kept] = directions[:kept]
                spreads[index, :kept] = singular[:kept].square() / (len(rows) * pooled)
        return cls.of(means, pooled / 2, axes, spreads)
