"""The radial flow of Rezende and Mohamed: each layer pulls or pushes space around one point."""

from typing import Self

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from natpn_head.basics.part import Part


class RadialLayer(Part):
    """z + β(z − z₀)/(α + ‖z − z₀‖), with α > 0 and β > −α, so that it is invertible."""

    name = "radial"

    def __init__(self, centre: Tensor, raw_alpha: Tensor, raw_beta: Tensor) -> None:
        super().__init__()
        self.centre, self.raw_alpha, self.raw_beta = map(
            nn.Parameter, (centre, raw_alpha, raw_beta)
        )

    @classmethod
    def new(cls, width: int, index: int, random: Generator) -> Self:
        # Equal values make β = 0, which is the identity.
        return cls(torch.randn(width, generator=random), torch.zeros(()), torch.zeros(()))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """(..., H) to (..., H), and the (...) log determinant."""
        alpha = functional.softplus(self.raw_alpha)
        beta = functional.softplus(self.raw_beta) - alpha
        offset = z - self.centre
        h = 1 / (alpha + torch.linalg.vector_norm(offset, dim=-1))
        stretch = beta * h
        log_det = (z.shape[-1] - 1) * stretch.log1p() + (stretch * alpha * h).log1p()
        return z + stretch[..., None] * offset, log_det
