"""The calibrated budget: log n as an affine map of a score, fixed by held-out rows."""

import math

import torch
from torch import Tensor

from natpn_head.density.evidence import Evidence
from natpn_head.families import Family
from natpn_head.training.spread import fit_spread

# The median row gets this many times the prior's evidence; the low quantile gets just as much.
MEDIAN_EVIDENCE, LOW_QUANTILE = 1000.0, 0.002
# That quantile of a normal score, in deviations: few rows cannot show it themselves.
NORMAL_REACH = 2.9
# A log density that varies less is flat, and its noise is not to be magnified.
MIN_DEVIATION = 0.5
# Where targets are nearly free of noise, even a 0.1% share of the prior spoils predictions.
# Evidence is then raised by a factor, if that gains this many nats on held-out rows.
LIFTS, MIN_LIFT_GAIN = (30.0, 1000.0, 30_000.0), 0.05


def weigh_terms(evidence: Evidence, terms: Tensor, shares: dict[str, float]) -> None:
    """Sets the weights and the offset so that (rows, T) held-out `terms` give log(n/n₀)."""
    names = evidence.term_names
    if "logits" in names:
        evidence.logit_ceiling = terms[:, names.index("logits")].max()
    deviations = _deviation(terms).clamp(min=MIN_DEVIATION)
    weights = torch.tensor([shares.get(name, 0.0) for name in names])
    weights = weights / weights.sum() / deviations
    scores = terms @ weights
    median, low = scores.quantile(torch.tensor([0.5, LOW_QUANTILE]))
    reach = (median - low).clamp(min=1.0)
    if len(scores) * LOW_QUANTILE < 1:
        reach = torch.maximum(reach, NORMAL_REACH * _deviation(scores))
    slope = math.log(MEDIAN_EVIDENCE) / reach
    evidence.weights = slope * weights
    if "length" in names:
        evidence.weights[names.index("length")] = 1.0
    evidence.offset = math.log(MEDIAN_EVIDENCE) - slope * median


def fit_lift_and_spread(
    family: Family, outputs: Tensor, targets: Tensor, relative_evidence: Tensor
) -> tuple[float, float]:
    """Fits the spread; returns the log of the lift, and the held-out log loss."""
    best = (0.0, fit_spread(family, outputs, targets, relative_evidence))
    for lift in () if family.tempered else map(math.log, LIFTS):
        before = family.log_spread
        loss = fit_spread(family, outputs, targets, relative_evidence + lift)
        if loss > best[1] - MIN_LIFT_GAIN:
            family.log_spread = before
            break
        best = (lift, loss)
    return best


def _deviation(values: Tensor) -> Tensor:
    """The standard deviation along rows, with the outer 1% pulled in."""
    low, high = values.quantile(torch.tensor([0.01, 0.99]), dim=0)
    return values.clamp(low, high).std(0, correction=0)
