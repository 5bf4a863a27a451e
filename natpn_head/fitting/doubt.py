"""How far a prediction may move with more rows, from how far fits on two halves disagree."""

import torch
from torch import Tensor

from natpn_head.families import Family

# From the halves' disagreement to the gap between a fit on all rows and one on many more, which
# includes the bias of the penalty. benchmarks/credible.py fits them on training splits.
DOUBT_FACTORS = {"classes": 0.85, "numbers": 0.7}


@torch.no_grad()
def doubt_of(family: Family, halves: Tensor, whole: Tensor, log_evidence: Tensor) -> Tensor:
    """A deviation on the family's open scale, per target.

    `halves` (2, N, outputs) and `whole` (N, outputs) are fits' outputs for rows that none saw.
    """
    estimate = family.link(whole)
    value = family.value(estimate, log_evidence)
    first, second = (family.opened(family.link(half), log_evidence, value) for half in halves)
    variance = family.open_gap(first, second).square() + family.unsettled(estimate, log_evidence)
    return DOUBT_FACTORS["classes" if family.tempered else "numbers"] * variance.mean(0).sqrt()
