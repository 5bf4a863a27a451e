"""How much of a batch is of no known kind, though most such inputs are not flagged one by one.

Each input gets two scores, which are standard normal and nearly independent if it is familiar: its
familiarity, and how far the batch outnumbers the training rows around it. The batch is a mixture
of that and of a component whose means are lower. The posterior is worked out on a grid.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from natpn_head.basics.precision import float32_by_default, full_products
from natpn_head.calibration.drift import Estimate
from natpn_head.calibration.error_bound import design_effect
from natpn_head.data.rows import at_most
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.review.space import Space, nearest
from natpn_head.review.traffic import Traffic

NEIGHBOURS = 15
MIN_REFERENCE, REFERENCE_PER_INPUT, MAX_ROWS = 30, 3, 3000
# Hidden classes of texts and pictures had mean scores of −0.8 to −1.8, and deviations of 0.6 to 1.
TYPICAL_MEAN, MEAN_SPREAD, DEVIATION = -1.5, 0.4, 0.9
EVIDENCE_MEANS, CROWDING_MEANS = (-3.3, -0.6, 10), (-2.7, -0.3, 7)
# The few new inputs that look familiar lower the median crowding of those by up to this much.
CROWDING_SLACK = 0.1
# What the grid leaves out: the error in the share is this over the root of the reference rows,
# and this part of the share itself.
REFERENCE_ERROR, MODEL_ERROR = 0.7, 0.17
DEVIATIONS_90 = 1.645
# Two errors that no batch can show. Known classes in a new style pass for new ones, and new classes
# that lie among the known ones are missed. `benchmarks/drift.py --only margins` fits both.
STYLE_MARGIN, MISSED_MARGIN = 0.14, 0.22


@dataclass(frozen=True)
class Novelty:
    """The share of new inputs with its deviation, and each input's chance of being one."""

    share: float
    deviation: float
    chances: Tensor
    # How many deviations a new class is expected to lie from the familiar inputs.
    separation: float

    def margins(
        self, style: float = STYLE_MARGIN, missed: float = MISSED_MARGIN
    ) -> tuple[float, float]:
        """How far the share's 90% interval reaches below it, and above it."""
        noise = DEVIATIONS_90 * self.deviation
        unseen = missed * math.sqrt(self.share) / self.separation**2
        return math.hypot(noise, style * (1 - self.share)), math.hypot(noise, unseen)


@float32_by_default()
@full_products()
def novelty_of(traffic: Traffic, sample: Sample | None, recentres: bool = False) -> Novelty:
    """Estimates the share of new items, and each one's chance of being new.

    Without a `sample` it goes by familiarity alone. `recentres` discounts a change of style.
    """
    reference = len(traffic.calibration.evidence)
    evidence = torch.special.ndtri(traffic.prediction.familiarity.float() - 0.5 / (reference + 1))
    means = torch.linspace(*EVIDENCE_MEANS)
    # The prior has heavy tails, since junk lies much further out than a new class.
    log_prior = -1.5 * (((means - _typical_mean(traffic)) / MEAN_SPREAD).square() / 2).log1p()
    # By chance, the reference rows all lie a little high or low.
    offsets = torch.linspace(-1.5, 1.5, 4) / math.sqrt(max(reference, 1))
    crowding = None if sample is None else _crowding(traffic, sample)
    # Only the second score can tell an offset of all familiar inputs from a share of new ones.
    others = torch.ones(1, len(traffic))
    if crowding is None:
        offsets = torch.zeros(1)
    else:
        crowding = _recentred(crowding, evidence) if recentres else crowding
        others = _ratios(crowding, torch.linspace(*CROWDING_MEANS))
    some = at_most(len(traffic), MAX_ROWS)
    own = torch.stack([_ratios(evidence - offset, means, DEVIATION) for offset in offsets])
    ratios = (own[:, :, None] * others).flatten(0, 2)
    ratios[:, ~traffic.readable] = 1e9
    of_offsets = -0.5 * (evidence[some] - offsets[:, None]).square().sum(1)
    of_offsets -= 0.5 * (1.5 * offsets / offsets[-1].clamp(min=1e-9)).square()
    log_prior = (of_offsets[:, None] + log_prior).flatten().repeat_interleave(len(others))
    shares, counted = torch.linspace(0, 1, 51), ratios[:, some]
    fits = torch.stack([(1 - share + share * counted).log().sum(1) for share in shares])
    posterior = (fits + log_prior).flatten().softmax(0).view_as(fits)
    share = float(posterior.sum(1) @ shares)
    variance = float(posterior.sum(1) @ (shares - share).square())
    variance += REFERENCE_ERROR**2 / max(reference, 1) + (MODEL_ERROR * share * (1 - share)) ** 2
    odds = share * (posterior.sum(0) @ ratios)
    chances = odds / (odds + max(1 - share, 1e-9))
    return Novelty(share, math.sqrt(variance), chances, -_typical_mean(traffic))


def novelty_of_batch(traffic: Traffic, sample: Sample | None) -> Novelty:
    """`novelty_of` for traffic as it comes, in which copies and a group's rows are no further proof."""
    first, places = traffic.distinct()
    distinct = traffic.take(first)
    novelty = novelty_of(distinct, sample, recentres=True)
    chances, variance = novelty.chances, novelty.deviation**2
    if (groups := distinct.scores.groups) is not None:
        variance *= design_effect(distinct.prediction.familiarity.numpy(), groups.numpy())
    # A popular input weighs more in the share, and so does the chance that it was misjudged.
    excess = places.bincount() / len(places) - 1 / len(first)
    share = min(max(novelty.share + float(excess @ chances), 0.0), 1.0)
    variance += float(excess.square() @ (chances * (1 - chances)))
    return replace(novelty, share=share, deviation=math.sqrt(variance), chances=chances[places])


@float32_by_default()
@full_products()
def estimates(traffic: Traffic, sample: Sample | None) -> tuple[Estimate | None, Estimate | None]:
    """The unfamiliar share of a batch, and the accuracy on it; None for that without labelled rows."""
    calibration, confidence = traffic.calibration, traffic.prediction.confidence
    novelty = novelty_of_batch(traffic, sample)
    below, above = novelty.margins()
    share = _estimate(novelty.share, below, above)
    if confidence is None or calibration.outcomes is None:
        return share, None
    claimed, actual = calibration.outcomes.mean(0).tolist()
    errs = traffic.family.errs_when_unfamiliar
    weights = (1 - errs * novelty.chances).clamp(min=1e-9)
    # Among the familiar inputs: as at calibration, but for a change in how sure the head is.
    right = min(max(actual + float(weights @ confidence.float() / weights.sum()) - claimed, 0), 1)
    copies = traffic.distinct()[1].bincount().double()
    rows = (len(calibration.outcomes), float(copies.sum() ** 2 / copies.square().sum()))
    variance = sum((right * (1 - right) + 1 / count) / count for count in rows)
    if not errs:  # of an unfamiliar input, the answer may be right or wrong
        noise = DEVIATIONS_90 * math.sqrt(variance)
        margins = (math.hypot(x * share.value, noise) for x in (right, 1 - right))
        return share, _estimate(right, *margins)
    noise = DEVIATIONS_90 * (1 - novelty.share) * math.sqrt(variance)
    margins = (math.hypot(right * margin, noise) for margin in (above, below))
    return share, _estimate((1 - novelty.share) * right, *margins)


def _recentred(crowding: Tensor, evidence: Tensor) -> Tensor:
    """Takes off the crowding that even the most familiar items have, as it comes from a change of style."""
    familiar = crowding[evidence > 0]
    if len(familiar) < MIN_REFERENCE:
        return crowding
    return crowding - min(float(familiar.median()) + CROWDING_SLACK, 0)


def _typical_mean(traffic: Traffic) -> float:
    """The normal score expected of a new class, from how well the known ones part from each other."""
    outcomes = traffic.calibration.outcomes
    if outcomes is None or not traffic.family.strata:
        return TYPICAL_MEAN
    return -float((1.2 * torch.special.ndtri(outcomes[:, 1].mean())).clamp(0.8, 1.8))


def _estimate(value: float, below: float, above: float) -> Estimate:
    return Estimate(value, max(value - below, 0.0), min(value + above, 1.0))


def _ratios(scores: Tensor, means: Tensor, deviation: float = 1.0) -> Tensor:
    """(means, N) likelihood ratios of new to familiar. A lower score never counts against new."""
    peaks = means[:, None] / max(1 - deviation**2, 1e-6)
    scores = torch.maximum(scores.clamp(-4, 4), peaks)
    as_new = (scores - means[:, None]) / deviation
    return (0.5 * (scores.square() - as_new.square())).exp() / deviation


def _crowding(traffic: Traffic, sample: Sample) -> Tensor | None:
    """A normal score per item, which is low where its neighbours are other traffic, not training rows."""
    random = Generator().manual_seed(0)
    first = traffic.distinct()[0]
    first = first[traffic.readable[first]]
    first = first[at_most(len(first), MAX_ROWS)]
    wanted = min(max(REFERENCE_PER_INPUT * len(first), 10 * MIN_REFERENCE), MAX_ROWS)
    rows = _like_the_batch(sample, traffic, wanted, random)
    if len(rows) < MIN_REFERENCE or len(first) < NEIGHBOURS:
        return None
    latent = torch.cat([sample.table.latent[rows], traffic.latent[first]])
    keys = torch.cat([sample.table.keys[rows], traffic.keys[first]])
    unit = sample.is_embedding()
    # An embedding is whitened on both together, so that neither side has been seen more closely.
    seen = latent if unit else latent[: len(rows)]
    space = Space.fit(seen, torch.zeros(len(seen), dtype=torch.long), unit)
    pooled, weights = space.points(latent), 1 / torch.arange(3.0, NEIGHBOURS + 3)

    def crowded(points: Tensor, own_keys: Tensor) -> Tensor:
        around = nearest(points, pooled, NEIGHBOURS, (own_keys, keys))[1]
        return (around >= len(rows)).float() @ weights

    usual = crowded(pooled[: len(rows)], keys[: len(rows)]).sort().values
    own = crowded(space.points(traffic.latent), traffic.keys)
    ranks = torch.searchsorted(usual, own) + torch.searchsorted(usual, own, right=True)
    scores: Tensor = -torch.special.ndtri((ranks + 1) / (2 * len(usual) + 2))
    return scores


def _like_the_batch(sample: Sample, traffic: Traffic, wanted: int, random: Generator) -> Tensor:
    """Draws training rows in the batch's mix of classes, so that a busy known class does not look new."""
    rows = (~sample.table.was_trained_on).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=random)]
    strata, classes = sample.strata[rows], max(sample.classes, 1)
    held = strata.bincount(minlength=classes).float()
    seen = traffic.strata[traffic.prediction.familiarity > 0.3].bincount(minlength=classes).float()
    if not len(rows) or classes < 2 or not seen.any():
        return rows[:wanted]
    expected = (seen.sum() * held / held.sum()).clamp(min=1e-6)
    # Only as much of the gap is believed as chance does not explain.
    misfit = float(((seen - expected).square() / expected)[held > 0].sum())
    belief = max(1 - (classes - 1 + math.sqrt(2 * classes)) / max(misfit, 1e-9), 0)
    factors = 1 + belief * (seen / expected - 1)
    chances = (factors / factors[strata].quantile(0.95).clamp(min=1e-6))[strata]
    return rows[torch.rand(len(rows), generator=random) < chances][:wanted]
