"""The shift signal: small densities over cheap statistics that the task's latent may drop."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from natpn_head.basics.part import Part
from natpn_head.density import Density
from natpn_head.density.latent_map import LatentMap
from natpn_head.density.neighbourhood import Neighbourhood
from natpn_head.density.reductions import length
from natpn_head.network.posterior import NO_EVIDENCE


class ShiftSignal(Part):
    """Each group of statistics is whitened, and scored against the training rows' own.

    With `adds_up`, groups that are each a little unusual count together. Without it, as in heads
    of formats 1 and 2, only the most unusual one counts.
    """

    name = "shift"
    centres: Tensor
    scales: Tensor

    def __init__(
        self,
        names: list[str],
        maps: Iterable[LatentMap],
        densities: Iterable[Density | Neighbourhood],
        centres: Tensor,
        scales: Tensor,
        adds_up: bool = False,
    ) -> None:
        super().__init__()
        self.names, self.maps, self.densities = names, nn.ModuleList(maps), nn.ModuleList(densities)
        self.adds_up = adds_up
        self.keep(centres=centres, scales=scales)

    def forward(self, statistics: Mapping[str, Tensor]) -> Tensor:
        """(B,) scores; higher is more usual."""
        score = self.join(self.terms(statistics))
        return torch.where(score > NO_EVIDENCE, score, NO_EVIDENCE)

    def terms(self, statistics: Mapping[str, Tensor]) -> Tensor:
        """(B, groups) scores; higher is more usual."""
        parts = zip(self.names, self.maps, self.densities, strict=True)
        dtype = self.scales.dtype
        return torch.stack([p(whiten(statistics[name].to(dtype))) for name, whiten, p in parts], -1)

    def join(self, terms: Tensor) -> Tensor:
        own = (terms - self.centres) / self.scales
        return -length(own.clamp(max=0)) if self.adds_up else own.amin(-1)
