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
    slope, offset = slope_and_offset(held_out @ weights, rows)
    is_penalty = torch.tensor([not term.share for term in evidence.terms])
    weights = torch.where(is_penalty, 1.0, slope * weights)
    return evidence.replace(weights=weights, offset=offset), held_out


def slope_and_offset(held_out: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """From a score whose deviation is about 1, and which is higher where familiar, to log(n/n₀)."""
    median, low = held_out.quantile(torch.tensor([0.5, LOW_QUANTILE]))
    reach = torch.maximum(median - low, REACH * tame_deviation(held_out)).clamp(min=1.0)
    typical = math.log(max(TYPICAL_EVIDENCE * math.sqrt(rows / 1000), LEAST_TYPICAL))
    return typical / reach, typical * (1 - median / reach)
