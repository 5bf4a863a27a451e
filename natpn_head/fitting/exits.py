"""Fits the early exits, and lets held-out rows choose their depths and their bars."""

import math
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TypeVar

import scipy
import torch
from torch import Tensor

from natpn_head.basics.notices import warn
from natpn_head.basics.precision import full_products
from natpn_head.calibration import DEFAULT_FALSE_ALARM, sharpened
from natpn_head.calibration.cascade import Cascade, Exit, answers_where
from natpn_head.data.rows import Outputs, Reading, Scores
from natpn_head.encoding.gates import Depth
from natpn_head.evidence import TERMS
from natpn_head.evidence.strays import KnownStrays
from natpn_head.fitting.context import Context, training_modes
from natpn_head.fitting.fit import Fit
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.recipes import ClosedForm
from natpn_head.network import PosteriorNetwork

AnyReading = TypeVar("AnyReading", bound=Reading)

# Under this share of inputs may get another value, or be accepted where the whole head would refuse
# them. RISK is how often a true share that high may pass the held-out rows' test.
MOST_CHANGED, RISK = 0.005, 0.25
FEWEST_ROWS = math.ceil(math.log(RISK) / math.log1p(-MOST_CHANGED))
# No training row shows how many strays a lower bar would let out; benchmarks/exits.py compares bars.
LEAST_FAMILIARITY = 0.25
# Higher ones, for an exit that finds rows familiar which the whole head refuses.
STRICTER = (0.4, 0.6)
# An exit is asked about every input, so it is kept small.
SHARES, MOST_CENTRES = {"closeness": 0.5, "vote": 0.5}, 512
# Tried from the strictest on. All exits share one, since so few changed rows cannot choose two.
CONFIDENCE_BARS = (1 - torch.logspace(-3, math.log10(0.15), 32)).tolist()
# As shares of the backbone's work: what asking an exit costs, and the least gain that is worth having.
EXIT_COST, LEAST_SAVING = 0.03, 0.05
# An exit past this share of the blocks could save little.
DEEPEST = 0.75


@dataclass(frozen=True)
class _Candidate:
    """A small head on one layer, with its answers for the held-out rows."""

    layer: int
    depth: Depth
    network: PosteriorNetwork
    answers: Outputs
    confidence: Tensor
    least_evidence: float = math.inf

    def from_familiarity(self, bar: float) -> "_Candidate":
        return replace(self, least_evidence=float(self.answers.log_evidence.quantile(bar)))

    def meets(self, bar: float) -> Tensor:
        return (self.confidence >= bar) & (self.answers.log_evidence >= self.least_evidence)


@training_modes()
def with_exits(fitted: Fit, depths: list[Depth], context: Context) -> tuple[Scores, Cascade | None]:
    """The held-out rows' first answers, and the exits. Warns, and gives none, if no input can leave."""
    whole = fitted.held_out
    if cause := _obstacle(fitted):
        return _without_exits(whole, cause)
    places = [(i, x) for i, x in enumerate(depths) if x.block <= DEEPEST * x.blocks]
    candidates = [_candidate(fitted, *place, context) for place in places]
    levels = [
        [x.from_familiarity(bar) for x in candidates] for bar in (LEAST_FAMILIARITY, *STRICTER)
    ]
    choices = [own for level in levels for count in (1, 2) for own in combinations(level, count)]
    trials = [(*_lowest_bar(own, whole), own) for own in choices]
    saving, bar, chosen = max(trials, key=lambda trial: trial[0], default=(0.0, 1.0, ()))
    if saving < LEAST_SAVING:
        return _without_exits(whole, "the earlier blocks too seldom show what the answer will be")
    exits, first = [], whole
    for own, leaves in zip(chosen, _leavers(chosen, bar), strict=True):
        factor = _matching_factor(own, whole, leaves)
        early = replace(own.answers, estimate=sharpened(own.answers.estimate, factor))
        first = answers_where(leaves, early, first)
        bars, share = torch.tensor([bar, own.least_evidence]), float(leaves.float().mean())
        exits.append(Exit(own.layer, *own.depth[:2], own.network, bars, factor, share))
    return first, Cascade(exits)


def _obstacle(fitted: Fit) -> str | None:
    """Why no exit can be fitted on these rows, if there is a reason."""
    sample = fitted.sample
    if sample.names is not None and (sample.rests_on_names or not sample.totals().all()):
        return "some classes have a name and too few rows"
    if (count := len(fitted.held_out)) < FEWEST_ROWS:
        return (
            f"it takes {FEWEST_ROWS} held-out rows to show that this is safe, and there are {count}"
        )
    return None


def _without_exits(whole: Scores, cause: str) -> tuple[Scores, None]:
    warn(f"No input will leave early: {cause}. Each runs the whole backbone, at no extra cost.")
    return whole, None


def _candidate(fitted: Fit, layer: int, depth: Depth, context: Context) -> _Candidate:
    """Fits a small head on one layer, with the whole head's folds and on its scale of evidence."""
    sample = _seen_at(fitted.tame, layer, depth.width)
    # Its evidence is only compared with a bar, and a radial flow would not change the order.
    plain = replace(
        context, settings=replace(context.settings, flow="radial", flow_layers=0, latent_dim=None)
    )
    shares = {term.name: 0.0 for term in TERMS if term is not KnownStrays} | SHARES
    recipe = ClosedForm(sample, fitted.labels, plain, shares=shares, most_centres=MOST_CENTRES)
    with full_products(context.device):
        own = recipe.best(replace(fitted.folds, halves=None))
    least = fitted.held_out.log_evidence.quantile(LEAST_FAMILIARITY)
    rise = least - own.log_evidence.quantile(LEAST_FAMILIARITY)
    evidence, family = own.network.evidence, own.network.family
    network = own.network.replace(evidence=evidence.replace(log_budget=evidence.log_budget + rise))
    estimate, log_evidence = family.link(own.outputs).detach(), own.log_evidence.detach() + rise
    answers = Outputs(estimate=estimate, log_evidence=log_evidence, value=estimate.argmax(1))
    confidence = family.confidence(estimate, log_evidence, answers.value)
    assert confidence is not None
    return _Candidate(layer, depth, network, answers, confidence)


def _seen_at(sample: Sample, layer: int, width: int) -> Sample:
    """The sample with one layer as its latent. A kept classifier's own answers become its labels."""

    def cut(rows: AnyReading) -> AnyReading:
        assert rows.layers is not None
        return replace(rows, latent=rows.layers[:, layer, :width].float(), layers=None, logits=None)

    table, logits = cut(sample.table), sample.table.logits
    targets = table.targets if logits is None else logits.argmax(1)
    table = replace(table, targets=targets, labelled=torch.ones_like(table.labelled))
    return Sample(table, sample.classes, sample.seen, strays=sample.strays and cut(sample.strays))


def _leavers(chosen: tuple[_Candidate, ...], bar: float) -> list[Tensor]:
    """For each exit, a mask of the held-out rows that leave there."""
    gone, masks = torch.tensor(False), []
    for own in chosen:
        masks.append(own.meets(bar) & ~gone)
        gone = gone | masks[-1]
    return masks


def _lowest_bar(chosen: tuple[_Candidate, ...], whole: Scores) -> tuple[float, float]:
    """The share of work that these exits save, and the lowest safe bar on their confidence."""
    is_refused = whole.log_evidence < whole.log_evidence.quantile(DEFAULT_FALSE_ALARM)
    best = (0.0, 1.0)
    for bar in CONFIDENCE_BARS:
        changed, saving, arriving = 0, 0.0, 1.0
        for own, leaves in zip(chosen, _leavers(chosen, bar), strict=True):
            changed += int((leaves & ((own.answers.value != whole.value) | is_refused)).sum())
            share = float(leaves.float().mean())
            saving += share * (1 - own.depth.block / own.depth.blocks) - arriving * EXIT_COST
            arriving -= share
        if scipy.special.bdtr(changed, len(whole), MOST_CHANGED) > RISK:
            break
        best = (saving, bar)
    return best


def _matching_factor(own: _Candidate, whole: Scores, leaves: Tensor) -> float:
    """The factor on an exit's logits that makes its leavers as confident as the whole head is of them.

    An exit on a kept classifier would otherwise give the chance to agree with it, not to be right.
    """

    def mean_confidence(rows: Outputs, factor: float) -> float:
        estimate = sharpened(rows.estimate, factor)
        found = own.network.family.confidence(estimate, rows.log_evidence, rows.value)
        assert found is not None
        return float(found.mean())

    early, wanted = own.answers.take(leaves), mean_confidence(whole.take(leaves), 1.0)
    found = scipy.optimize.minimize_scalar(
        lambda x: abs(mean_confidence(early, math.exp(x)) - wanted), bounds=(-4, 1)
    )
    return math.exp(found.x)
