"""The flow's base: a mixture of Gaussians, evaluated in one matrix product."""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.basics.part import Part
from natpn_head.density.reductions import length, log_sum_exp, plus_squares


class Mixture(Part):
    """Component c has mean μ_c and covariance σ²(I + S_c), where S_c has a small rank r.

    Its log density is a constant, plus terms linear in z, minus ‖z‖²/2σ², plus r squared
    projections. `weight` and `bias` hold the K linear terms, then the K·r projections. Only
    heads of formats 1 and 2 have an r above 0.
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

    @classmethod
    def round(cls, means: Tensor, variance: float) -> Self:
        """Equally likely round components at (K, H) means. With one mean, a plain Gaussian."""
        count, width = means.shape
        log_volume = width * math.log(2 * math.pi * variance)
        constants = -0.5 * (log_volume + means.square().sum(-1) / variance) - math.log(count)
        return cls(count, means / variance, constants, means.new_tensor(0.5 / variance))
