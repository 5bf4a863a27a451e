"""A radial layer at the origin, with which a density can only fall as its input moves out."""

from typing import Self

import torch
from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.density.reductions import length


class FallingRadialLayer(Part):
    """z · (s + β/(α + ‖z‖)), where `logs` holds the logs of s, α and β.

    As all three are positive, it stretches space less the farther out it is. So its log
    determinant falls with ‖z‖, and so does that of any stack of such layers.
    """

    name = "falling radial"
    logs: Tensor

    def __init__(self, logs: Tensor) -> None:
        super().__init__()
        # Not a parameter: a user's optimizer has no business with it, and `refresh` replaces it.
        self.keep(logs=logs)

    @classmethod
    def new(cls, index: int) -> Self:
        """Nearly the identity. Layers start with different α, so that they do not move as one."""
        return cls(torch.tensor([0.0, float(index % 3), -2.0]))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """(..., H) to (..., H), and the (...) log determinant."""
        scale, alpha, beta = self.logs.exp().unbind()
        h = 1 / (alpha + length(z))
        across, along = scale + beta * h, scale + alpha * beta * h * h
        return z * across[..., None], (z.shape[-1] - 1) * across.log() + along.log()
