"""The Natural Posterior Network itself: from a latent to χ(x) and log n(x)."""

from typing import Any

import torch
from torch import Tensor

from natpn_head.basics import limits
from natpn_head.basics.limits import MAX_FEATURE
from natpn_head.basics.part import Part
from natpn_head.data.rows import Reading, Scores
from natpn_head.density.affine import Affine
from natpn_head.density.reductions import length
from natpn_head.evidence import Evidence
from natpn_head.families import Family

# The log evidence of a row that cannot be read: finite, so that it sorts and is valid JSON.
NO_EVIDENCE = -1e30


class PosteriorNetwork(Part):
    """A kept classifier's `logits` stand in for the decoder's first block of outputs."""

    name = "network"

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

    def forward(self, reading: Reading) -> tuple[Tensor, Tensor]:
        """The family's estimate, and the (...) log evidence."""
        latent, logits, usable = self._readable(reading.latent, reading.logits)
        z = self.encode(latent)
        estimate = self.family.link(self.decode(z, logits))
        log_evidence = self.evidence.forward(z, logits)
        return estimate, torch.where(
            usable & (log_evidence > NO_EVIDENCE), log_evidence, NO_EVIDENCE
        )

    def score(self, reading: Reading) -> Scores:
        return self.scores_of(*self.forward(reading), reading)

    def encode(self, latent: Tensor) -> Tensor:
        return latent if self.bottleneck is None else self.bottleneck.forward(latent)

    def decode(self, z: Tensor, logits: Tensor | None) -> Tensor:
        blocks = [] if logits is None else [self.family.adopt(logits)]
        blocks += [] if self.decoder is None else [self.decoder.forward(z)]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)

    def scores_of(self, estimate: Tensor, log_evidence: Tensor, reading: Reading) -> Scores:
        """Adds the point prediction: a kept classifier's own, wherever it has one."""
        value, logits = self.family.value(estimate, log_evidence), reading.logits
        if logits is not None:
            own = self.family.own_value(logits).to(value.dtype)
            finite = length(logits.to(log_evidence.dtype)) < MAX_FEATURE
            value = torch.where(
                finite if own.ndim == finite.ndim else finite[..., None], own, value
            )
        return Scores(estimate=estimate, log_evidence=log_evidence, value=value, mask=reading.mask)

    def blank(self, *rows: int) -> Reading:
        """A reading of zeros, with all that this network reads."""
        like, decoded = self.evidence.offset, 0 if self.decoder is None else len(self.decoder.bias)
        kept = sum(self.family.stages) - decoded
        logits = like.new_zeros(*rows, kept) if kept else None
        return Reading(latent=like.new_zeros(*rows, self.width), logits=logits)

    def _readable(self, latent: Tensor, logits: Tensor | None) -> tuple[Tensor, Any, Tensor]:
        """In the head's dtype, with zeros for rows of NaN or infinity, and a mask of the others."""
        limits.check_same_width(latent.shape[-1], self.width)
        dtype = self.evidence.offset.dtype
        latent = latent.to(dtype)
        usable = length(latent, keepdim=True) < MAX_FEATURE
        if logits is not None:
            logits = logits.to(dtype)
            usable = usable & (length(logits, keepdim=True) < MAX_FEATURE)
            logits = torch.where(usable, logits, 0.0)
        return torch.where(usable, latent, 0.0), logits, usable[..., 0]
