"""The Natural Posterior Network itself: from a latent to χ(x) and log n(x)."""

from typing import Any, Self

import torch
from torch import Tensor

from natpn_head.affine import Affine
from natpn_head.density.evidence import Evidence
from natpn_head.density.reductions import length
from natpn_head.families import FAMILIES, Family
from natpn_head.limits import MAX_FEATURE
from natpn_head.part import Part

# The log evidence of a row that cannot be read: finite, so that it sorts and is valid JSON.
NO_EVIDENCE = -1e30


class PosteriorNetwork(Part):
    """A kept classifier's `logits` stand in for the decoder's first block of outputs."""

    def __init__(
        self,
        width: int,
        family: Family,
        bottleneck: Affine | None,
        decoder: Affine | None,
        evidence: Evidence,
    ) -> None:
        super().__init__()
        self.width, self.family = width, family
        self.bottleneck, self.decoder, self.evidence = bottleneck, decoder, evidence

    def settings(self) -> dict[str, Any]:
        return {
            "width": self.width,
            "family": {"name": self.family.name, "settings": self.family.settings()},
            "bottleneck": self.bottleneck and self.bottleneck.settings(),
            "decoder": self.decoder and self.decoder.settings(),
            "evidence": self.evidence.settings(),
        }

    @classmethod
    def build(cls, settings: dict[str, Any]) -> Self:
        return cls(
            settings["width"],
            FAMILIES[settings["family"]["name"]](**settings["family"]["settings"]),
            settings["bottleneck"] and Affine(**settings["bottleneck"]),
            settings["decoder"] and Affine(**settings["decoder"]),
            Evidence.build(settings["evidence"]),
        )

    def forward(self, latent: Tensor, logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """(..., D) to the family's estimate and the (...) log evidence."""
        latent, logits, usable = self._readable(latent, logits)
        z = self.encode(latent)
        estimate = self.family.link(self.decode(z, logits))
        log_evidence = self.evidence.forward(z, logits)
        return estimate, torch.where(
            usable & (log_evidence > NO_EVIDENCE), log_evidence, NO_EVIDENCE
        )

    def encode(self, latent: Tensor) -> Tensor:
        return latent if self.bottleneck is None else self.bottleneck.forward(latent)

    def decode(self, z: Tensor, logits: Tensor | None) -> Tensor:
        blocks = [] if logits is None else [self.family.adopt(logits)]
        blocks += [] if self.decoder is None else [self.decoder.forward(z)]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)

    def value(self, estimate: Tensor, log_evidence: Tensor, logits: Tensor | None) -> Tensor:
        """The point prediction: a kept classifier's own, wherever it has one."""
        value = self.family.value(estimate, log_evidence)
        if logits is None:
            return value
        own = self.family.own_value(logits).to(value.dtype)
        finite = length(logits.to(log_evidence.dtype)) < MAX_FEATURE
        return torch.where(finite if own.ndim == finite.ndim else finite[..., None], own, value)

    def _readable(self, latent: Tensor, logits: Tensor | None) -> tuple[Tensor, Any, Tensor]:
        """In the head's dtype, with zeros for rows of NaN or infinity, and a mask of the others."""
        if latent.shape[-1] != self.width:
            raise ValueError(
                f"These features are {latent.shape[-1]} wide, but the head was fitted on "
                f"{self.width}. Use the same backbone, layer and pooling, or fit again."
            )
        dtype = self.evidence.offset.dtype
        latent = latent.to(dtype)
        usable = length(latent, keepdim=True) < MAX_FEATURE
        if logits is not None:
            logits = logits.to(dtype)
            usable = usable & (length(logits, keepdim=True) < MAX_FEATURE)
            logits = torch.where(usable, logits, 0.0)
        return torch.where(usable, latent, 0.0), logits, usable[..., 0]
