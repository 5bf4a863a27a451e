"""The recipes for classes that have names: with hardly any rows, and with enough."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from natpn_head.calibration import DEFAULT_FALSE_ALARM, rows_needed
from natpn_head.density.affine import Affine
from natpn_head.density.latent_map import directions
from natpn_head.density.moments import group_means
from natpn_head.density.prototypes import Prototypes, seen_from
from natpn_head.evidence import Evidence, Term, Views
from natpn_head.evidence.gaps import Gaps, scores_of
from natpn_head.evidence.names import Likeness, StrayLikeness
from natpn_head.families import Family
from natpn_head.fitting.estimating.cross_fitting import CrossFit
from natpn_head.fitting.estimating.prototypes import NAME_ROWS, Placer
from natpn_head.fitting.estimating.spread import fit_spread
from natpn_head.fitting.estimating.weighing import weighed
from natpn_head.fitting.gathering.sample import ENOUGH_OF_A_CLASS
from natpn_head.fitting.recipes.base import Candidate
from natpn_head.fitting.recipes.closed_form import ClosedForm, blend_of
from natpn_head.fitting.splitting.folds import FOLDS, Folds, bundles_of, deal
from natpn_head.network import NamedNetwork
from natpn_head.network.named import Newcomers

SHARES = {"likeness": 0.3, "relevance": 0.7, "stray likeness": 1.0}
# Log odds per unit of cosine, until labelled rows can say. Most sentence encoders train with 20.
PLAIN_SCALE, CENTRED_SCALE = 20.0, 15.0
# With no input to go by: a familiar input's cosine and its deviation, as shares of the way from
# the cosine between names up to 1. They keep the evidence from flattening `probs`, and set no rank.
USUAL_LIKENESS, LIKENESS_UNIT = 0.1, 0.2
# The names' shares in the logits that held-out rows may choose in place of the usual one.
NAME_SHARES = (0.0, 0.125, 0.25, 0.5, 0.75)
# Beside the other terms' weights, which add up to 1, a term with less is left out.
LEAST_WEIGHT = 0.04
# A newcomer may take this share of one class's worth of the other classes' held-out rows.
TAKEN = 0.15
# And the typical row of each must stay clear of it, by this share of its cosine to its own class.
CLEARANCE = 0.2
# The most that its cosines are raised by: from the inputs' own tower, and from a second one.
MOST_GAIN, MOST_TOWER_GAIN = 2.0, 6.0
# Its inputs must be as like it as all but this share of held-out rows are like their own class.
FLOOR_QUANTILE = 0.25


@dataclass(frozen=True)
class Placed:
    """Prototypes and terms from all rows; and out of fold, the scored rows' cosines and scores."""

    prototypes: Prototypes
    terms: list[Term]
    likeness: Tensor
    scores: Tensor


@dataclass(frozen=True)
class WithNames(ClosedForm):
    """The default recipe, with the names beside it. They fade as the rows grow."""

    @cached_property
    def _placer(self) -> Placer:
        return Placer(self.sample)

    def candidates(self, families: list[Family], folds: Folds) -> list[Candidate]:
        (plain,), placed = super().candidates(families, folds), self._placed_for(folds)
        network, family, targets = plain.network, families[0], self.sample.strata[folds.scored]
        logits, usual = plain.outputs / family.log_spread.exp(), self._name_share()
        priors, cosines = None, placed.likeness
        if self._placer.is_named.all():
            priors = self._placer.fit(torch.zeros_like(folds.held))[0]
            cosines = priors.forward(self.sample.table.latent[folds.scored])
        factors = blend_of(family, logits, cosines, targets, (usual, *NAME_SHARES))
        outputs = factors[0] * logits + factors[1] * cosines
        rest, family.log_spread = factors[0] / float(family.log_spread.exp()), torch.zeros(())
        log_loss = fit_spread(
            family, outputs, targets, plain.log_evidence - family.log_prior_evidence
        )
        # The temperature goes into the factors, since a newcomer's slope is in log odds.
        scale, family.log_spread = float((-family.log_spread).exp()), torch.zeros(())
        outputs, newcomers = scale * outputs, self._newcomers(placed.likeness, targets)
        named = NamedNetwork(
            network.width,
            family,
            network.decoder,
            network.evidence,
            placed.prototypes,
            (scale * rest, scale * factors[1]),
            newcomers,
            network.blend,
            priors=priors,
        )
        outputs = outputs if newcomers is None else newcomers.forward(outputs, placed.likeness)
        return [replace(plain, network=named, outputs=outputs, log_loss=log_loss)]

    def _name_share(self) -> float:
        """What a name is worth, against the rows of a typical row's class."""
        return NAME_ROWS / float(self.sample.totals()[self.sample.strata].median())

    def _budgeted(
        self, crossed: CrossFit, family: Family, outputs: Tensor, folds: Folds
    ) -> tuple[Evidence, Tensor, float]:
        """Adds the names' terms to the usual ones, while they have any weight."""
        if (weight := self._name_share() ** 2) >= LEAST_WEIGHT:
            placed, gaps = self._placed_for(folds), crossed.gaps
            own, scores = weighed(placed.terms, placed.scores, SHARES, None)
            weights = torch.cat([gaps.weights, weight * len(own.terms) * own.weights])
            centres, units = (
                torch.cat([gaps.centres, own.centres]),
                torch.cat([gaps.units, own.units]),
            )
            gaps = Gaps([*gaps.terms, *own.terms], centres, units, weights, gaps.width)
            crossed = replace(crossed, gaps=gaps, scores=torch.cat([crossed.scores, scores], 1))
        return super()._budgeted(crossed, family, outputs, folds)

    def _placed_for(self, folds: Folds) -> Placed:
        """Fits the prototypes without each fold, and on all rows."""
        latent = self.sample.table.latent[folds.scored]
        own = Folds(folds.assignment[folds.scored], folds.count)
        pairs = [_scored(*self._fit(rows), latent) for rows in folds.training()]
        likeness, scores = (own.pick(torch.stack(x)) for x in zip(*pairs, strict=True))
        return Placed(*self._fit(torch.ones_like(folds.held)), likeness, scores)

    def _fit(self, rows: Tensor) -> tuple[Prototypes, list[Term]]:
        prototypes, relevance = self._placer.fit(rows)
        return prototypes, [Likeness(), *([] if relevance is None else [relevance])]

    def _newcomers(self, likeness: Tensor, targets: Tensor) -> Newcomers | None:
        """Gives each class with a name and hardly a row the most reach that spares the others."""
        sample = self.sample
        is_new = sample.is_named() & (sample.totals() < ENOUGH_OF_A_CLASS)
        likeness, targets = likeness[~is_new[targets]], targets[~is_new[targets]]
        if not is_new.any() or not len(likeness):
            return None
        best = likeness[:, ~is_new].amax(1, keepdim=True).clamp(min=1e-3)
        ratios = likeness / best
        rivalry = torch.maximum(
            ratios.quantile(1 - TAKEN / sample.classes, dim=0),
            group_means(ratios, targets, sample.classes).amax(0) + CLEARANCE,
        )
        most = MOST_GAIN if sample.names and sample.names.scales is None else MOST_TOWER_GAIN
        return Newcomers(is_new / rivalry.clamp(min=1 / most), float(best.quantile(FLOOR_QUANTILE)))


@dataclass(frozen=True)
class FromNames(WithNames):
    """Classes and evidence from the prototypes alone. The decoder is zero."""

    def folds(self) -> Folds:
        """A class keeps its name without any of its rows, so even its only row can be held out."""
        table = self.sample.table
        if len(table) < rows_needed(DEFAULT_FALSE_ALARM):
            return Folds(torch.full_like(table.owners, -1), 0)
        bundles = bundles_of([table.keys, table.groups])
        count = min(FOLDS, int(bundles.max()) + 1)
        dealt = deal(bundles, table.targets, count, self.context.random)
        return Folds(dealt, count) if count > 1 else Folds(dealt - 1, 0)

    def candidates(self, families: list[Family], folds: Folds) -> list[Candidate]:
        placed, family, sample = self._placed_for(folds), families[0], self.sample
        gaps, scores = weighed(placed.terms, self._familiar_scores(placed, folds), SHARES, None)
        worth = len(sample.table) + int(NAME_ROWS * sample.classes)
        crossed = CrossFit(None, gaps, scores, worth, None, None)
        evidence, scale = crossed.evidence(family, self.context)[0], self._scale()
        log_evidence = evidence.log_budget + evidence.flow.forward(gaps.of_scores(placed.scores))
        outputs, log_loss = scale * placed.likeness, 0.0
        if folds.count:
            relative = log_evidence - family.log_prior_evidence
            log_loss = fit_spread(family, outputs, sample.strata[folds.scored], relative)
        width = sample.table.latent.shape[1]
        zeros = torch.zeros(sample.classes, width)
        decoder = Affine(zeros, zeros[:, 0], zeros[0], torch.ones(width))
        network = NamedNetwork(width, family, decoder, evidence, placed.prototypes, (1.0, scale))
        return [Candidate(network, outputs, log_evidence, log_loss)]

    def _fit(self, rows: Tensor) -> tuple[Prototypes, list[Term]]:
        prototypes, terms = super()._fit(rows)
        if (strays := self.sample.strays) is not None:
            terms.append(
                StrayLikeness(prototypes.centre, seen_from(prototypes.centre, strays.latent))
            )
        return prototypes, terms

    def _familiar_scores(self, placed: Placed, folds: Folds) -> Tensor:
        """The terms' scores of familiar inputs: held-out rows, relevant unlabelled ones, or a guess."""
        if folds.count:
            return placed.scores
        if self._placer.crowd is not None and (unlabelled := self.sample.unlabelled) is not None:
            scores = _scored(placed.prototypes, placed.terms, unlabelled.latent)[1]
            return scores[scores[:, 1] >= scores[:, 1].quantile(0.25)]
        common = self._common_cosine()
        deviations = torch.special.ndtri(torch.linspace(0.01, 0.99, 99))
        likeness = common + (1 - common) * (USUAL_LIKENESS + LIKENESS_UNIT * deviations)
        return torch.nn.functional.pad(likeness[:, None], (0, len(placed.terms) - 1))

    def _common_cosine(self) -> float:
        """The cosine that an input has with a name that does not fit it."""
        names = self.sample.names
        if self._placer.is_centred or names is None or names.scales is not None or len(names) < 2:
            return 0.0
        count, total = len(names), directions(names.latent).sum(0).square().sum()
        return min(max(float(total - count) / (count * count - count), 0.0), 0.99)

    def _scale(self) -> float:
        """Log odds per unit of cosine: a two-tower model's own, or else a usual one."""
        names = self.sample.names
        if self._placer.is_centred or names is None:
            return CENTRED_SCALE
        if names.scales is not None:
            return float(names.scales[0])
        return PLAIN_SCALE / (1 - self._common_cosine())


def _scored(prototypes: Prototypes, terms: list[Term], latent: Tensor) -> tuple[Tensor, Tensor]:
    """The latents' (N, C) cosines to the classes, and the terms' (N, T) scores."""
    likeness = prototypes.forward(latent)
    return likeness, scores_of(
        terms, Views.of(None, latent, None, None)._replace(likeness=likeness)
    )
