"""Class-conditional offsets of the threshold, for classes with few rows.

A rare class rightly has less evidence. Under one threshold it would bear most false alarms.
"""

import torch
from torch import Tensor

from natpn_head.fitting.fit import Fit

# A class is rare with at most this share of the rows that a typical row's class has.
RARE_SHARE = 0.5
# In deviations, where the default threshold lies.
TAIL = 1.645
# A class's own held-out rows count against this many that follow the trend of all rare classes.
TREND_ROWS = 2.0


def class_offsets_of(fitted: Fit) -> Tensor | None:
    """(2, C): what to add to the log evidence of each class, and its log rarity. None if none is rare."""
    sample, rows = fitted.sample, fitted.held_out
    targets = sample.strata[fitted.rows]
    if not sample.classes or len(rows) < 2:
        return None
    totals = sample.totals().clamp(min=1)
    rarity = (totals[targets].median() / totals).log()
    is_rare = (-rarity).exp() <= RARE_SHARE
    common = rows.log_evidence[~is_rare[targets]]
    if not is_rare[targets].any() or len(common) < 2:
        return None

    def mean_by_class(values: Tensor, trend: Tensor) -> Tensor:
        sums = torch.zeros(sample.classes).index_add_(0, targets, values)
        return (sums + TREND_ROWS * trend) / (counts + TREND_ROWS)

    counts = targets.bincount(minlength=sample.classes)
    lacks, theirs = common.mean() - rows.log_evidence, (rarity * is_rare)[targets]
    lack = mean_by_class(lacks, rarity * (lacks @ theirs) / (theirs @ theirs))
    variance = mean_by_class((lacks - lack[targets]).square(), common.var().expand_as(lack))
    # With few rows the class's mean is unsure too, which widens its tail.
    deviation = (variance * (1 + 1 / counts.clamp(min=1))).sqrt()
    class_offsets = (lack + TAIL * (deviation - common.std())).clamp(min=0)
    return torch.stack([class_offsets, rarity]) * is_rare
