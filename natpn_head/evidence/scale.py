"""Turns terms into log evidence, on a scale that held-out rows fix."""

import math

import torch
from torch import Tensor

from natpn_head.density.moments import tame_deviation
from natpn_head.evidence.weighted_sum import Evidence

# A typical input has this many times the prior's evidence after 1,000 training rows. The factor
# grows with the root of their number, and is never under the least.
TYPICAL_EVIDENCE, LEAST_TYPICAL = 240.0, 8.0
# The prior has as much evidence as an input this many deviations under the typical one, or as the
# held-out rows at this quantile, whichever is less.
REACH, LOW_QUANTILE = 3.6, 0.01


def weighed(
    evidence: Evidence, held_out: Tensor, shares: dict[str, float], rows: int
) -> tuple[Evidence, Tensor]:
    """With the weights and offset that give log(n/n₀); and the terms' held-out (N, T) scores then."""
    columns = [term.settle(x) for term, x in zip(evidence.terms, held_out.T, strict=True)]
    units = torch.stack([term.unit(x) for term, x in zip(evidence.terms, columns, strict=True)])
    weights = torch.tensor([shares.get(term.name, term.share) for term in evidence.terms])
    weights, held_out = weights / weights.sum() / units, torch.stack(columns, 1)
    scores = held_out @ weights
    median, low = scores.quantile(torch.tensor([0.5, LOW_QUANTILE]))
    reach = torch.maximum(median - low, REACH * tame_deviation(scores)).clamp(min=1.0)
    typical = math.log(max(TYPICAL_EVIDENCE * math.sqrt(rows / 1000), LEAST_TYPICAL))
    is_penalty = torch.tensor([not term.share for term in evidence.terms])
    weights = torch.where(is_penalty, 1.0, typical / reach * weights)
    return evidence.replace(weights=weights, offset=typical * (1 - median / reach)), held_out
