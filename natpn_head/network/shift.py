"""The shift signal: small densities over cheap statistics that the task's latent may drop."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from natpn_head.basics.part import Part
from natpn_head.density import Density
from natpn_head.density.latent_map import LatentMap
from natpn_head.network.posterior import NO_EVIDENCE


class ShiftSignal(Part):
    """An input is as unusual as its most unusual group of statistics."""

    name = "shift"
    centres: Tensor
    scales: Tensor

    def __init__(
        self,
        names: list[str],
        maps: Iterable[LatentMap],
        densities: Iterable[Density],
        centres: Tensor,
        scales: Tensor,
    ) -> None:
        super().__init__()
        self.names, self.maps, self.densities = names, nn.ModuleList(maps), nn.ModuleList(densities)
        self.keep(centres=centres, scales=scales)

    def forward(self, statistics: Mapping[str, Tensor]) -> Tensor:
        """(B,) scores; higher is more usual."""
        score = self.join(self.terms(statistics))
        return torch.where(score > NO_EVIDENCE, score, NO_EVIDENCE)

    def terms(self, statistics: Mapping[str, Tensor]) -> Tensor:
        """(B, groups) log densities."""
        parts = zip(self.names, self.maps, self.densities, strict=True)
        dtype = self.scales.dtype
        return torch.stack([p(whiten(statistics[name].to(dtype))) for name, whiten, p in parts], -1)

    def join(self, terms: Tensor) -> Tensor:
        return ((terms - self.centres) / self.scales).amin(-1)
