"""A linear layer on standardised inputs: the decoder, and the paper's bottleneck."""

from torch import Tensor, nn
from torch.nn import functional

from natpn_head.basics.part import Part


class Affine(Part):
    """(..., D) to (..., outputs). Standardising makes one learning rate suit any features."""

    name = "affine"
    centre: Tensor
    scale: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, centre: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().contiguous().clone())
        self.bias = nn.Parameter(bias.detach().clone())
        self.keep(centre=centre.clone(), scale=scale.contiguous().clone())

    def forward(self, latent: Tensor) -> Tensor:
        return functional.linear((latent - self.centre) / self.scale, self.weight, self.bias)
