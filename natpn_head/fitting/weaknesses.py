"""Warns where a fit worked but its result is weak."""

from torch import Tensor

from natpn_head.basics.limits import MIN_SPREAD
from natpn_head.basics.notices import listed, warn
from natpn_head.calibration import DEFAULT_FALSE_ALARM, rows_needed
from natpn_head.fitting.fit import Fit

# Too few rows to set a rare class's offset, if the usual class has this many times more.
FEW_ROWS, RARER = 10, 10


def warn_of_weaknesses(head: Fit) -> None:
    """Warns of too few held-out rows, constant features, tiny classes and missing targets."""
    sample, table, held_out = head.sample, head.sample.table, len(head.held_out)
    if held_out < (needed := rows_needed(DEFAULT_FALSE_ALARM)):
        warn(
            f"Only {held_out} rows could be held out, and it takes {needed} for familiarity to "
            f"reach {DEFAULT_FALSE_ALARM}: no input will be called unfamiliar. Add rows or groups."
        )
    if (table.latent.amax(0) - table.latent.amin(0) <= MIN_SPREAD).all():
        warn("The features are constant, so the head cannot tell inputs apart. Check the inputs.")
    if sample.classes and table.logits is None:
        single = [head.labels.classes[i] for i in (sample.totals() == 1).nonzero()[:, 0]]
        if single:
            warn(
                f"These classes have a single row: {listed(single)}. Their inputs will often be "
                "missed or called unfamiliar. Add rows."
            )
        totals = sample.totals()
        is_rare = (
            (totals > 1) & (totals < FEW_ROWS) & (RARER * totals <= totals[sample.strata].median())
        )
        if rare := head.labels.only(is_rare.nonzero()[:, 0].tolist()).classes:
            warn(
                f"These classes have under {FEW_ROWS} rows, far fewer than the others: {listed(rare)}. "
                "Their inputs will often be missed or called unfamiliar. Add rows."
            )
    if head.labels.are_optional:
        _warn_of_verdicts(table.targets[table.labelled])
    if not head.network.family.tempered and not table.labelled.any():
        warn(
            "Without targets the noise cannot be measured, so intervals are as wide as the "
            "predictions' own spread. Pass targets to fit or calibrate."
        )


def _warn_of_verdicts(right: Tensor) -> None:
    """Warns if no answer was judged, or too few were right or wrong to learn what sets them apart."""
    count, total = int(right.sum()), len(right)
    if not total:
        warn(
            "Without references, confidence is the model's own probability, which is not "
            "calibrated. Pass references to fit or update."
        )
    elif min(count, total - count) < FEW_ROWS:
        warn(
            f"{count:,} of these {total:,} answers are right as a whole, so the head learns little "
            "of what sets the wrong ones apart. Add rows, or check the references and the judge."
        )
