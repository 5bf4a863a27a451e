"""The evidence of heads that were saved in formats 1 and 2. It is evaluated, and no longer fitted."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from natpn_head.basics.part import Part
from natpn_head.density.bank import Bank
from natpn_head.density.latent_map import LatentMap
from natpn_head.evidence.gaps import scores_of
from natpn_head.evidence.term import Term, Views


class WeightedSum(Part):
    """It has the methods of `Evidence`, with the terms' weighted sum in the log density's place."""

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

    @property
    def log_budget(self) -> Tensor:
        return self.offset

    def encode(self, views: Views) -> Tensor:
        return scores_of(self.terms, views)

    def flow(self, scores: Tensor) -> Tensor:
        return scores @ self.weights

    def views(
        self, latent: Tensor, logits: Tensor | None = None, layers: Tensor | None = None
    ) -> Views:
        views = Views.of(self.bank, latent, logits, layers)
        if self.latent_map is None:
            return views
        centred = self.latent_map.centred(latent)
        whitened = self.latent_map.whitened(centred)
        return views._replace(
            whitened=whitened, plain=centred if self.latent_map.unit else whitened
        )
