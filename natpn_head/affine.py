"""A linear layer on standardised inputs: the decoder, and the paper's bottleneck."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from natpn_head.part import Part


class Affine(Part):
    """(..., D) to (..., outputs). Standardising makes one learning rate suit any features."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, width))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def settings(self) -> dict[str, Any]:
        return {"width": self.weight.shape[1], "outputs": self.weight.shape[0]}

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor, centre: Tensor, scale: Tensor) -> Self:
        tensors = {"weight": weight, "bias": bias, "centre": centre, "scale": scale}
        return cls(weight.shape[1], weight.shape[0]).restore(tensors)

    def forward(self, latent: Tensor) -> Tensor:
        return functional.linear((latent - self.centre) / self.scale, self.weight, self.bias)
