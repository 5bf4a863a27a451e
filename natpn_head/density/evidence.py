"""log n(x): a weighted sum of log densities, and for classes the logits' logsumexp."""

import math
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from natpn_head.affine import Affine
from natpn_head.density.contrast import Contrast
from natpn_head.density.flow import Density
from natpn_head.density.latent_map import LatentMap, directions
from natpn_head.density.reductions import length, log_sum_exp
from natpn_head.part import Part

# The log length of an embedding is one more coordinate of its density: flat over the training
# rows' range, with Gaussian tails whose deviation is the rows' own, kept within these bounds.
LENGTH_DEVIATION = (0.05, 0.4)
LENGTH_QUANTILE = 0.002


class Evidence(Part):
    """With one density, unit weight and the offset log N_H, this is the paper's n = N_H·p(z).

    The density named "latent" is over the mapped latent w, "direction" over w/‖w‖, and
    "neighbours" over an embedding's centred unit vector, or else w.
    `logit_source` is "probe" for a private copy of the decoder as
    cross-fitting saw it, "kept" for the backbone's logits, or None.
    """

    weights: Tensor
    offset: Tensor
    logit_ceiling: Tensor
    length_range: Tensor

    def __init__(
        self,
        densities: dict[str, Density],
        latent_map: LatentMap | None = None,
        contrast: Contrast | None = None,
        probe: Affine | None = None,
        logit_source: str | None = None,
    ) -> None:
        super().__init__()
        self.densities = nn.ModuleDict(densities)
        self.latent_map, self.probe, self.logit_source = latent_map, probe, logit_source
        self.contrast = contrast
        self.unit = latent_map is not None and latent_map.unit
        self.register_buffer("weights", torch.ones(len(self.term_names)))
        self.register_buffer("offset", torch.zeros(()))
        self.register_buffer("logit_ceiling", torch.tensor(torch.finfo(torch.float32).max))
        self.register_buffer("length_range", torch.tensor([0.0, 0.0, 1.0]))

    @property
    def term_names(self) -> list[str]:
        others = {"contrast": self.contrast, "logits": self.logit_source, "length": self.unit}
        return [*self.densities, *(name for name, is_used in others.items() if is_used)]

    def density(self, name: str) -> Density:
        return cast(Density, self.densities[name])

    def settings(self) -> dict[str, Any]:
        densities: Any = self.densities
        return {
            "densities": [[name, density.settings()] for name, density in densities.items()],
            "latent_map": self.latent_map and self.latent_map.settings(),
            "contrast": self.contrast and self.contrast.settings(),
            "probe": self.probe and self.probe.settings(),
            "logit_source": self.logit_source,
        }

    @classmethod
    def build(cls, settings: dict[str, Any]) -> Self:
        return cls(
            {name: Density(**density) for name, density in settings["densities"]},
            settings["latent_map"] and LatentMap(**settings["latent_map"]),
            settings["contrast"] and Contrast(**settings["contrast"]),
            settings["probe"] and Affine(**settings["probe"]),
            settings["logit_source"],
        )

    def forward(self, latent: Tensor, logits: Tensor | None = None) -> Tensor:
        """(..., D) to (...)."""
        return self.terms(latent, logits) @ self.weights + self.offset

    def terms(self, latent: Tensor, logits: Tensor | None = None) -> Tensor:
        """(..., T), in the order of `term_names`."""
        w = points = latent
        if self.latent_map is not None:
            points = self.latent_map.centred(latent)
            w = self.latent_map.whitened(points)
        views = {"latent": w, "neighbours": points if self.unit else w}
        terms = [
            density.forward(views[name] if name in views else directions(w))
            for name, density in self.densities.items()
        ]
        if self.contrast is not None:
            terms.append(self.contrast.forward(w))
        if self.probe is not None:
            logits = self.probe.forward(latent)
        if self.logit_source and logits is not None:
            # Bounded, because logits grow without limit away from the data.
            terms.append(torch.minimum(log_sum_exp(logits), self.logit_ceiling))
        if self.unit:
            low, high, deviation = self.length_range.unbind()
            own = _log_length(latent)
            terms.append(((own - own.clamp(low, high)) / deviation).square() * -0.5)
        return torch.stack(terms, -1)

    def match_lengths(self, latent: Tensor) -> None:
        lengths = _log_length(latent)
        low, middle, high = lengths.quantile(
            torch.tensor([LENGTH_QUANTILE, 0.5, 1 - LENGTH_QUANTILE])
        )
        deviation = ((lengths - middle).abs().mean() * math.sqrt(math.pi / 2)).clamp(
            *LENGTH_DEVIATION
        )
        self.length_range = torch.stack([low - deviation, high + deviation, deviation])


def _log_length(latent: Tensor) -> Tensor:
    return (length(latent) + 1e-18).log()
