"""log n(x): the terms, weighted and added."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from natpn_head.basics.part import Part
from natpn_head.density.latent_map import LatentMap
from natpn_head.evidence.term import Term, Views


class Evidence(Part):
    """With one density, unit weight and the offset log N_H, this is the paper's n = N_H·p(z)."""

    name = "evidence"
    weights: Tensor
    offset: Tensor

    def __init__(
        self, terms: Iterable[Term], latent_map: LatentMap | None, weights: Tensor, offset: Tensor
    ) -> None:
        super().__init__()
        self.terms: Any = nn.ModuleList(terms)
        self.latent_map = latent_map
        self.keep(weights=weights, offset=offset)

    def forward(self, latent: Tensor, logits: Tensor | None = None) -> Tensor:
        """(..., D) to (...)."""
        return self.scores(latent, logits) @ self.weights + self.offset

    def scores(self, latent: Tensor, logits: Tensor | None = None) -> Tensor:
        """(..., T), one column per term."""
        views = Views.of(self.latent_map, latent, logits)
        return torch.stack([term.forward(views) for term in self.terms], -1)
