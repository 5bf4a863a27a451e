"""The shift signal: small densities over cheap statistics that the task's latent may drop."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from natpn_head.density import Density
from natpn_head.density.latent_map import LatentMap
from natpn_head.network import NO_EVIDENCE
from natpn_head.part import Part


class ShiftSignal(Part):
    """An input is as unusual as its most unusual group of statistics."""

    centres: Tensor
    scales: Tensor

    def __init__(self, names: list[str], densities: list[dict[str, Any]]) -> None:
        super().__init__()
        self.names = names
        self.maps = nn.ModuleList(LatentMap(unit=False) for _ in names)
        self.densities = nn.ModuleList(Density(**settings) for settings in densities)
        self.register_buffer("centres", torch.zeros(len(names)))
        self.register_buffer("scales", torch.ones(len(names)))

    def settings(self) -> dict[str, Any]:
        densities: Any = self.densities
        return {"names": self.names, "densities": [density.settings() for density in densities]}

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
