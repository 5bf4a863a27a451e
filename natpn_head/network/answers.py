"""The network of task="answers": the input's evidence, and verifiers of the answer and its parts."""

from dataclasses import replace

import torch
from torch import Tensor

from natpn_head.data.answers import OWN_LOG_ODDS, PRESENCE
from natpn_head.data.rows import Outputs, Reading
from natpn_head.evidence import Evidence, WeightedSum
from natpn_head.families import Family
from natpn_head.network.posterior import NO_EVIDENCE, PosteriorNetwork
from natpn_head.network.verifier import Verifier


class AnswerNetwork(PosteriorNetwork):
    """Where a verifier is None, since nothing was judged, the model's own probability stands."""

    name = "answer network"

    def __init__(
        self,
        width: int,
        family: Family,
        evidence: Evidence | WeightedSum,
        of_wholes: Verifier | None = None,
        of_parts: Verifier | None = None,
    ) -> None:
        super().__init__(width, family, None, None, evidence)
        self.of_wholes, self.of_parts = of_wholes, of_parts

    def score(self, reading: Reading, with_votes: bool = True) -> Outputs:
        assert reading.answer_layers is not None
        assert reading.own_scores is not None
        log_evidence = self.forward(reading)[1]
        layers, scores = reading.answer_layers.to(log_evidence), reading.own_scores.to(log_evidence)
        usable = scores.flatten(1).isfinite().all(1) & layers.flatten(1).sum(1).isfinite()
        mask, scores = scores[:, 1:, PRESENCE] != 0, scores.nan_to_num(0, 0, 0)
        parts = scores.new_zeros(*mask.shape, 2)
        parts[mask] = log_odds_of(self.of_parts, layers[:, 1:][mask], scores[:, 1:][mask])
        estimate = log_odds_of(self.of_wholes, layers[:, 0], scores[:, 0])
        own = self.scores_of(estimate, torch.where(usable, log_evidence, NO_EVIDENCE), reading)
        return replace(own, answers=reading.answers, part_estimate=parts, part_mask=mask)

    def decode(self, z: Tensor, logits: Tensor | None) -> Tensor:
        return z.new_zeros(*z.shape[:-1], 2)

    def blank(self, *rows: int) -> Reading:
        blank, own = super().blank(*rows), self.of_wholes
        views, _, width = (1, 1, 1) if own is None else own.whitener.centre.shape
        return replace(
            blank,
            logits=None,
            answers=torch.zeros(*rows, 1, dtype=torch.uint8),
            answer_layers=blank.latent.new_zeros(*rows, 1, views, width),
            own_scores=blank.latent.new_zeros(*rows, 1, 2 if own is None else len(own.centre)),
        )


def log_odds_of(verifier: Verifier | None, layers: Tensor, scores: Tensor) -> Tensor:
    """The (N, 2) estimate of answers or parts with (N, V, W) layers and (N, S) scores."""
    if verifier is None or not len(scores):
        return scores[:, [OWN_LOG_ODDS] * 2]
    return verifier.forward(layers.nan_to_num(0, 0, 0).transpose(0, 1), scores)
