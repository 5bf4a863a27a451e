"""The default recipe: convex decoders, and a flow on the gaps of a cross-fitted encoder."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from natpn_head.density.bank import stacked_views
from natpn_head.evidence import Evidence
from natpn_head.families import Family
from natpn_head.fitting.estimating.banks import MOST_CENTRES
from natpn_head.fitting.estimating.cross_fitting import CrossFit, Decoded, cross_fit
from natpn_head.fitting.estimating.decoder import Design, fit_decoders, tempered_loss
from natpn_head.fitting.estimating.ordering import fit_mixing
from natpn_head.fitting.estimating.spread import fit_rise_and_spread, fit_spread
from natpn_head.fitting.estimating.standard_error import standard_error_of
from natpn_head.fitting.estimating.verifier import fit_verifier
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.recipes.base import Candidate, Recipe
from natpn_head.fitting.splitting.folds import Folds, make_folds
from natpn_head.network import PosteriorNetwork
from natpn_head.network.posterior import blended
from natpn_head.network.verifier import scores_of_logits, with_chance_of_right

# A fitted head is sure of its own rows. At this temperature all of them still give a gradient.
SOFTENING = 4.0
# The votes' shares in the logits that held-out rows choose among, the usual one first.
VOTE_SHARES = (0.75, 0.95, 0.5, 0.25, 0.0)
# Votes lie between 0 and 1, so the search for their temperature starts from this factor.
VOTE_SCALE = 4.0
# A kept classifier gets a verifier once this many of its labels are wrong, and as many right.
FEWEST_ERRORS = 10


@dataclass(frozen=True)
class ClosedForm(Recipe):
    uses_votes: bool = True
    # For a smaller head: the terms' weights in place of the usual ones, and the bank's size.
    shares: Mapping[str, float] | None = None
    most_centres: int = MOST_CENTRES

    @cached_property
    def _placed(self) -> Sample:
        return self.sample.on(self.context.device)

    def folds(self) -> Folds:
        return make_folds(self._placed, self.context.random)

    def candidates(self, families: list[Family], folds: Folds) -> list[Candidate]:
        sample, design = self._placed, Design(self._placed)
        fitted = [fit_decoders(f, design, sample, folds, self.context.random) for f in families]
        del design
        decoded, first = None, fitted[0]
        if sample.classes and first.final is not None:
            decoded = Decoded(first.outputs, first.final.forward)
        crossed = cross_fit(
            sample, folds, self.context, decoded, self.shares, None, self.most_centres
        )
        candidates = []
        for family, decoders in zip(families, fitted, strict=True):
            decoder, outputs, blend = decoders.final, decoders.outputs[folds.scored], None
            halves, mixing = decoders.halves, None
            if self.uses_votes and crossed.votes is not None and decoder is not None:
                held_out = outputs, crossed.votes, sample.strata[folds.scored]
                mixing = fit_mixing(*held_out) if family.is_ordered else None
                blend = (1.0, 1.0) if mixing else blend_of(family, *held_out, VOTE_SHARES)
                outputs = blended(outputs, crossed.votes, blend, mixing)
                if halves is not None and crossed.half_votes is not None:
                    halves = blended(halves, crossed.half_votes, blend, mixing)
            width = sample.table.latent.shape[1]
            evidence, log_evidence, log_loss = self._budgeted(crossed, family, outputs, folds)
            network = PosteriorNetwork(width, family, None, decoder, evidence, blend, mixing=mixing)
            candidate = Candidate(network, outputs, log_evidence, log_loss)
            if halves is not None:
                standard_error = standard_error_of(family, halves, outputs, candidate.log_evidence)
                candidate = replace(candidate, standard_error=standard_error)
            candidates.append(self._verified(candidate, folds) if self.uses_votes else candidate)
        return candidates

    def around(self, trained: PosteriorNetwork, folds: Folds) -> Candidate:
        with torch.no_grad():
            rows = self._placed.table.take(folds.scored)
            outputs = trained.to(self.context.device).outputs(rows)[0].cpu()
            trained.cpu()
        crossed, spread = cross_fit(self._placed, folds, self.context), trained.family.log_spread
        evidence, log_evidence, log_loss = self._budgeted(crossed, trained.family, outputs, folds)
        # The votes are part of the decoder, so they stay with the bank that gave them.
        network = trained.replace(evidence=evidence, voter=trained.voting_bank())
        candidate = Candidate(network, outputs, log_evidence, log_loss)
        trained.family.log_spread = spread
        if network.verifier is None:
            return self._verified(candidate, folds)
        with torch.no_grad():
            estimate = network.verified(self.sample.table.take(folds.scored))
        return replace(candidate, outputs=estimate * spread.exp())

    def start_joint(self, parts: Tensor) -> PosteriorNetwork:
        """Fits a head on the frozen latents first, so that early gradients do not wreck them."""
        frozen = replace(self, sample=self.trained_on(parts), uses_votes=False)
        network = frozen.best(frozen.folds()).network
        if network.family.tempered and self.sample.table.logits is None:
            network.family.log_spread += math.log(SOFTENING)
        return network

    def following(self, family: Family) -> Evidence:
        """Evidence for the latents of a backbone in training, scaled on a quarter of the inputs."""
        places = self.sample.table.owners.unique(return_inverse=True)[1]
        folds = Folds((places % 4 == 0).long() - 1, int(places.max() > 0))
        return cross_fit(self._placed, folds, self.context).evidence(family, self.context)[0]

    def _verified(self, candidate: Candidate, folds: Folds) -> Candidate:
        """Gives a kept classifier of whole inputs a verifier, if it errs often enough to learn where."""
        table, network = self.sample.table, candidate.network
        if table.logits is None or not self.sample.classes or table.locations is not None:
            return candidate
        right, usable = (
            table.logits.argmax(1) == table.targets,
            table.labelled & ~table.was_trained_on,
        )
        if right[usable].long().bincount(minlength=2).min() < FEWEST_ERRORS:
            return candidate

        def views_of(rows: Tensor) -> Tensor:
            return stacked_views(
                table.latent[rows], None if table.layers is None else table.layers[rows]
            )

        scores, spread = scores_of_logits(table.logits), network.family.log_spread.exp()
        verifier, log_odds = fit_verifier(
            views_of, scores, right, usable, folds, self.context.random
        )
        estimate = with_chance_of_right(table.logits / spread, log_odds[:, 0])[folds.scored]
        return replace(
            candidate, network=network.replace(verifier=verifier), outputs=estimate * spread
        )

    def _budgeted(
        self, crossed: CrossFit, family: Family, outputs: Tensor, folds: Folds
    ) -> tuple[Evidence, Tensor, float]:
        """Fits the flow, the budget and the family's spread.

        Gives the evidence, with the log evidence and the log loss of the scored rows.
        """
        evidence, log_evidence = crossed.evidence(family, self.context)
        table = self.sample.table
        if not (labelled := (table.labelled & folds.held)[folds.scored]).any():
            return evidence, log_evidence, 0.0
        rows = (outputs[labelled], table.targets[folds.scored][labelled])
        relative = log_evidence[labelled] - family.log_prior_evidence
        if self.context.settings.budget != "calibrated":
            return evidence, log_evidence, fit_spread(family, *rows, relative)
        rise, log_loss = fit_rise_and_spread(family, *rows, relative)
        return (
            evidence.replace(log_budget=evidence.log_budget + rise),
            log_evidence + rise,
            log_loss,
        )


def blend_of(
    family: Family, logits: Tensor, votes: Tensor, targets: Tensor, shares: tuple[float, ...]
) -> tuple[float, float]:
    """The factors on logits and on votes with which held-out labels are best predicted.

    `shares` are those that the votes may have, the usual one first.
    """
    scale = VOTE_SCALE * tempered_loss(family, VOTE_SCALE * votes, targets)[1]

    def errors(share: float) -> Tensor:
        """Brier scores, which follow accuracy more closely than the log loss does."""
        mixed = (1 - share) * logits + share * scale * votes
        probs = (tempered_loss(family, mixed, targets)[1] * mixed).softmax(1)
        return (probs - family.members(targets).float()).square().sum(1)

    # Another share must beat the usual one by a standard error.
    each = torch.stack([errors(share) for share in shares])
    gaps = each - each[0]
    share = shares[int((gaps.mean(1) + gaps.std(1, correction=0) / len(targets) ** 0.5).argmin())]
    return 1 - share, share * scale
