"""log n(x): the terms, weighted and added."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from natpn_head.basics.part import Part
from natpn_head.density.bank import Bank
from natpn_head.density.latent_map import LatentMap
from natpn_head.evidence.term import Term, Views


class Evidence(Part):
    """With one density, unit weight and the offset log N_H, this is the paper's n = N_H·p(z)."""

    name = "evidence"
    weights: Tensor
    offset: Tensor

    def __init__(
        self,
        terms: Iterable[Term],
        latent_map: LatentMap | None,
        weights: Tensor,
        offset: Tensor,
        bank: Bank | None = None,
    ) -> None:
        super().__init__()
        self.terms: Any = nn.ModuleList(terms)
        self.latent_map, self.bank = latent_map, bank
        self.keep(weights=weights, offset=offset)

    def forward(self, views: Views) -> Tensor:
        """The (...) log evidence."""
        return self.scores(views) @ self.weights + self.offset

    def scores(self, views: Views) -> Tensor:
        """(..., T), one column per term."""
        return torch.stack([term.forward(views) for term in self.terms], -1)

    def views(
        self, latent: Tensor, logits: Tensor | None = None, layers: Tensor | None = None
    ) -> Views:
        near = None if self.bank is None else self.bank.forward(latent, layers)
        if self.latent_map is None:
            return Views(latent, logits, near, latent, latent)
        centred = self.latent_map.centred(latent)
        whitened = self.latent_map.whitened(centred)
        return Views(latent, logits, near, whitened, centred if self.latent_map.unit else whitened)
