"""Turns terms into log evidence, on a scale that held-out rows fix."""

import math

import torch
from torch import Tensor

from natpn_head.evidence.weighted_sum import Evidence

# The median row gets this many times the prior's evidence; the low quantile gets just as much.
MEDIAN_EVIDENCE, LOW_QUANTILE = 1000.0, 0.002
# Where that quantile of a normal score lies, in deviations. It stands in when rows are too few.
NORMAL_REACH = 2.9
# A log density that varies less is flat, and its noise is not to be magnified.
MIN_DEVIATION = 0.5


def weighed(evidence: Evidence, held_out: Tensor, shares: dict[str, float]) -> Evidence:
    """With the weights and the offset at which the terms' (rows, T) scores give log(n/n₀)."""
    for term, column in zip(evidence.terms, held_out.T, strict=True):
        term.settle(column)
    weights = torch.tensor([shares.get(term.name, term.share) for term in evidence.terms])
    weights = weights / weights.sum() / _deviation(held_out).clamp(min=MIN_DEVIATION)
    scores = held_out @ weights
    median, low = scores.quantile(torch.tensor([0.5, LOW_QUANTILE]))
    reach = (median - low).clamp(min=1.0)
    if len(scores) * LOW_QUANTILE < 1:
        reach = torch.maximum(reach, NORMAL_REACH * _deviation(scores))
    slope = math.log(MEDIAN_EVIDENCE) / reach
    is_added_whole = torch.tensor([not term.share for term in evidence.terms])
    weights = torch.where(is_added_whole, 1.0, slope * weights)
    return evidence.replace(weights=weights, offset=math.log(MEDIAN_EVIDENCE) - slope * median)


def _deviation(values: Tensor) -> Tensor:
    """The standard deviation along rows, with the outer 1% pulled in."""
    low, high = values.quantile(torch.tensor([0.01, 0.99]), dim=0)
    return values.clamp(low, high).std(0, correction=0)
