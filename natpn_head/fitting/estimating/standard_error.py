"""The standard error of a prediction, from how far a fit on half the rows lies from one on most."""

import torch
from torch import Tensor

from natpn_head.families import Family

# From the gap to a fit on half the rows, to the gap between a fit on all rows and one on many more, which
# includes the bias of the penalty. benchmarks/credible.py fits them on training splits.
ERROR_FACTORS = {"classes": 0.95, "numbers": 1.15}


@torch.no_grad()
def standard_error_of(family: Family, half: Tensor, whole: Tensor, log_evidence: Tensor) -> Tensor:
    """One standard error per target, on the scale of `Family.opened`.

    `half` and `whole` are the (N, outputs) of fits on half and on most rows, which saw none of
    these.
    """
    estimate = family.link(whole)
    value = family.value(estimate, log_evidence)
    first, second = (family.opened(x, log_evidence, value) for x in (family.link(half), estimate))
    variance = family.open_gap(first, second).square() + family.unsettled(estimate, log_evidence)
    # With one row's worth of the prior's, lest a few easy rows show no error at all.
    variance = (variance.sum(0) + family.prior_deviation() ** 2) / len(variance)
    return ERROR_FACTORS["classes" if family.tempered else "numbers"] * variance.sqrt()
