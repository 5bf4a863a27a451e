"""The network of task="anomaly": log n(x) without a decoder, and for pictures a map."""

from dataclasses import replace

import torch
from torch import Tensor

from natpn_head.data.rows import Outputs, Reading
from natpn_head.evidence import Evidence
from natpn_head.evidence.patches import PatchEvidence
from natpn_head.families import Family
from natpn_head.network.posterior import NO_EVIDENCE, PosteriorNetwork


class AnomalyNetwork(PosteriorNetwork):
    """A network without a decoder. `evidence` judges a whole input, and `patches` a picture's parts."""

    name = "anomaly network"

    def __init__(
        self, width: int, family: Family, evidence: Evidence, patches: PatchEvidence | None = None
    ) -> None:
        super().__init__(width, family, None, None, evidence)
        self.patches = patches

    def forward(self, reading: Reading, with_votes: bool = True) -> tuple[Tensor, Tensor]:
        scores = self.score(reading)
        return scores.estimate, scores.log_evidence

    def score(self, reading: Reading, with_votes: bool = True) -> Outputs:
        estimate, whole = super().forward(reading)
        if self.patches is None:
            return self.scores_of(estimate, whole, reading)
        assert reading.patches is not None
        log_evidence, patch_map = self.patches.forward(reading.patches, whole)
        usable = (whole > NO_EVIDENCE) & (log_evidence > NO_EVIDENCE)
        scores = self.scores_of(estimate, torch.where(usable, log_evidence, NO_EVIDENCE), reading)
        return replace(scores, patch_map=torch.where(usable[:, None, None], patch_map, 0.0))

    def decode(self, z: Tensor, logits: Tensor | None) -> Tensor:
        return z[..., :0]

    def reads_patches(self) -> bool:
        return self.patches is not None

    def blank(self, *rows: int) -> Reading:
        blank = super().blank(*rows)
        if self.patches is None:
            return blank
        return replace(
            blank, patches=blank.latent.new_zeros(*rows, 2, 2, len(self.patches.memory.axes))
        )
