"""The radial flow of Rezende and Mohamed: each layer pulls or pushes space around one point."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class RadialLayer(nn.Module):
    """z + β(z − z₀)/(α + ‖z − z₀‖), with α > 0 and β > −α, so that it is invertible."""

    def __init__(self, width: int, index: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.randn(width))
        # Equal values make β = 0: a new layer is the identity.
        self.raw_alpha = nn.Parameter(torch.zeros(()))
        self.raw_beta = nn.Parameter(torch.zeros(()))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """(..., H) to (..., H), and the (...) log determinant."""
        alpha = functional.softplus(self.raw_alpha)
        beta = functional.softplus(self.raw_beta) - alpha
        offset = z - self.centre
        h = 1 / (alpha + torch.linalg.vector_norm(offset, dim=-1))
        stretch = beta * h
        log_det = (z.shape[-1] - 1) * stretch.log1p() + (stretch * alpha * h).log1p()
        return z + stretch[..., None] * offset, log_det
