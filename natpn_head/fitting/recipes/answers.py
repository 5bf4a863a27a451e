"""The recipe of task="answers": the default's evidence, and a verifier in the decoder's place."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from natpn_head.families import Family
from natpn_head.families.correctness import not_for_answers
from natpn_head.fitting.estimating.cross_fitting import cross_fit
from natpn_head.fitting.estimating.verifier import fit_verifier
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.recipes.base import Candidate
from natpn_head.fitting.recipes.evidence_only import EvidenceOnly
from natpn_head.fitting.splitting.folds import Folds
from natpn_head.network.answers import AnswerNetwork, log_odds_of
from natpn_head.network.verifier import Verifier


@dataclass(frozen=True)
class JudgedAnswers(EvidenceOnly):
    refuse = staticmethod(not_for_answers)

    def candidates(self, families: list[Family], folds: Folds) -> list[Candidate]:
        # Means of unit vectors are an embedding, however narrow or uneven they are.
        crossed = cross_fit(replace(self._placed, unit=True), folds, self.context)
        evidence, log_evidence = crossed.evidence(families[0], self.context)
        of_wholes, outputs = verified_wholes(self.sample, folds, self.context.random)
        width, of_parts = self.sample.table.latent.shape[1], self._of_parts(folds)
        network = AnswerNetwork(width, families[0], evidence, of_wholes, of_parts)
        return [Candidate(network, outputs[folds.scored], log_evidence, 0.0)]

    def _of_parts(self, folds: Folds) -> Verifier | None:
        """The verifier of the parts, each of which is held out with its input."""
        if (parts := self.sample.parts) is None:
            return None
        keys, order = self.sample.table.keys.sort()
        owners = order[torch.searchsorted(keys, parts.keys).clamp(max=len(keys) - 1)]
        own = Folds(folds.assignment[owners], folds.count)
        given = (parts.own_scores, parts.targets, torch.ones_like(parts.targets))
        return fit_verifier(_Views(parts.answer_layers), *given, own, self.context.random)[0]


def verified_wholes(
    sample: Sample, folds: Folds, random: torch.Generator
) -> tuple[Verifier | None, Tensor]:
    """The verifier of whole answers, if any was judged, and every row's out-of-fold estimate."""
    table = sample.table
    assert table.answer_layers is not None
    assert table.own_scores is not None
    layers, scores = table.answer_layers[:, 0], table.own_scores[:, 0]
    if not table.labelled.any():
        return None, log_odds_of(None, layers, scores)
    return fit_verifier(_Views(layers), scores, table.targets, table.labelled, folds, random)


@dataclass(frozen=True)
class _Views:
    """Gives the (V, rows, W) views at some indices of (N, V, W) layers."""

    layers: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        return self.layers[rows].float().transpose(0, 1)
