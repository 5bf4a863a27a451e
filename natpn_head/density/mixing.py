"""Joins a decoder's logits with a bank's votes, where the classes have an order."""

from torch import Tensor

from natpn_head.basics.part import Part


class Mixing(Part):
    """Two (C, C) linear maps and a bias, so that each grade's logit draws on those of the others."""

    name = "mixing"
    of_logits: Tensor
    of_votes: Tensor
    bias: Tensor

    def __init__(self, of_logits: Tensor, of_votes: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.keep(of_logits=of_logits, of_votes=of_votes, bias=bias)

    def forward(self, logits: Tensor, votes: Tensor) -> Tensor:
        return logits @ self.of_logits + votes @ self.of_votes + self.bias
