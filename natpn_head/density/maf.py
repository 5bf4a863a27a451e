"""The masked autoregressive flow of Papamakarios, Pavlakou and Murray, from zuko."""

from typing import Any, Self

import torch
from torch import Generator, Tensor, nn

from natpn_head.basics.part import Part


class MaskedAutoregressiveLayer(Part):
    """One affine autoregressive step; with `reverses`, it runs through the coordinates backwards."""

    name = "maf"

    def __init__(self, width: int, reverses: bool, weights: list[Tensor] | None = None) -> None:
        from zuko.flows import MaskedAutoregressiveTransform

        super().__init__()
        self.width, self.reverses = width, reverses
        with torch.random.fork_rng(devices=[]):  # zuko draws weights, which are then replaced
            self.step = MaskedAutoregressiveTransform(width, hidden_features=(max(64, width),) * 2)
        for parameter, saved in zip(self.parameters(), weights, strict=True) if weights else ():
            parameter.data = saved.reshape_as(parameter)

    def arguments(self) -> dict[str, Any]:
        return {"width": self.width, "reverses": self.reverses, "weights": list(self.parameters())}

    @classmethod
    def new(cls, width: int, index: int, random: Generator) -> Self:
        layer = cls(width, index % 2 == 1)
        # The last two make it the identity. In one dimension they are all that zuko keeps.
        *hidden, last_weight, last_bias = layer.parameters()
        for place, parameter in enumerate(hidden):
            bound = hidden[place // 2 * 2].shape[1] ** -0.5  # as in nn.Linear, for a bias too
            nn.init.uniform_(parameter, -bound, bound, random)
        for parameter in (last_weight, last_bias):
            nn.init.zeros_(parameter)
        return layer

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """(..., H) to (..., H), and the (...) log determinant."""
        if not torch.compiler.is_compiling() and not z.numel():  # which zuko cannot reshape
            return z, z.sum(-1)
        moved, log_det = self.step().call_and_ladj(z.flip(-1) if self.reverses else z)
        return moved.flip(-1) if self.reverses else moved, log_det
