"""The network of task="anomaly": log n(x) without a decoder, and for pictures a map."""

from dataclasses import replace

import torch
from torch import Tensor

from natpn_head.data.rows import Outputs, Reading
from natpn_head.evidence import Evidence, WeightedSum
from natpn_head.evidence.patches import JoinedPatchMap, PatchMap
from natpn_head.families import Family
from natpn_head.network.posterior import NO_EVIDENCE, PosteriorNetwork, finite_or_none


class AnomalyNetwork(PosteriorNetwork):
    """A network without a decoder. For pictures, `patches` gives its evidence one more gap."""

    name = "anomaly network"

    def __init__(
        self,
        width: int,
        family: Family,
        evidence: Evidence | WeightedSum,
        patches: PatchMap | None = None,
    ) -> None:
        super().__init__(width, family, None, None, evidence)
        self.patches = patches

    def forward(self, reading: Reading, with_votes: bool = True) -> tuple[Tensor, Tensor]:
        scores = self.score(reading)
        return scores.estimate, scores.log_evidence

    def score(self, reading: Reading, with_votes: bool = True) -> Outputs:
        if self.patches is None:
            return self.scores_of(*super().forward(reading), reading)
        assert reading.patches is not None
        readable, usable = self._readable(reading)
        outputs, views = self.outputs(readable)
        distances = self.patches.forward(reading.patches)
        log_evidence = self.log_evidence(views._replace(patches=distances.flatten(1)))
        if isinstance(self.patches, JoinedPatchMap):
            log_evidence = self.patches.joined(distances.flatten(1), log_evidence)
        log_evidence = finite_or_none(log_evidence, usable)
        has_map = (log_evidence > NO_EVIDENCE)[:, None, None]
        scores = self.scores_of(self.family.link(outputs), log_evidence, reading)
        return replace(
            scores, patch_map=torch.where(has_map, distances / self.patches.map_unit, 0.0)
        )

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
