"""Warns where a fit worked but its result is weak."""

from dataclasses import replace

import scipy
from torch import Tensor

from natpn_head.basics.limits import MIN_SPREAD
from natpn_head.basics.notices import listed, warn
from natpn_head.calibration import DEFAULT_FALSE_ALARM, rows_needed
from natpn_head.fitting.estimating.prototypes import FEWEST_UNLABELLED, Placer
from natpn_head.fitting.fit import Fit

# Too few rows to set a rare class's offset, if the usual class has this many times more.
FEW_ROWS, RARER = 10, 10
# Names are poor if their accuracy goes less than this share of the way from chance to 1.
POOR_NAMES = 0.4
NO_THRESHOLD = (
    "This head knows its classes by their names, and has no held-out rows. Its confidence is not "
    "calibrated, and it has no threshold, so no input is called unfamiliar. Call calibrate with "
    "on-topic inputs; their labels, if you have them, calibrate the confidence too."
)


def warn_of_weaknesses(head: Fit) -> None:
    """Warns of too few held-out rows, constant features, tiny classes and missing targets."""
    sample, table, held_out = head.sample, head.sample.table, len(head.held_out)
    if sample.names is not None:
        _warn_of_names(head)
    if sample.rests_on_names:
        return
    if held_out < (needed := rows_needed(DEFAULT_FALSE_ALARM)):
        warn(
            f"Only {held_out} rows could be held out, and it takes {needed} for familiarity to "
            f"reach {DEFAULT_FALSE_ALARM}: no input will be called unfamiliar. Add rows or groups."
        )
    if (table.latent.amax(0) - table.latent.amin(0) <= MIN_SPREAD).all():
        warn("The features are constant, so the head cannot tell inputs apart. Check the inputs.")
    if sample.classes and table.logits is None:
        totals = sample.totals() * ~sample.is_named()
        single = [head.labels.classes[i] for i in (totals == 1).nonzero()[:, 0]]
        if single:
            warn(
                f"These classes have a single row: {listed(single)}. Their inputs will often be "
                "missed or called unfamiliar. Add rows."
            )
        usual = sample.totals()[sample.strata].median()
        is_rare = (totals > 1) & (totals < FEW_ROWS) & (RARER * totals <= usual)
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


def _warn_of_names(head: Fit) -> None:
    """Warns of a head without a threshold, of inputs that it cannot use yet, and of poor names."""
    sample, placer = head.sample, Placer(replace(head.sample, unlabelled=None))
    unlabelled = 0 if sample.unlabelled is None else len(sample.unlabelled.keys.unique())
    if not len(head.held_out):
        warn(NO_THRESHOLD)
    if 0 < unlabelled < FEWEST_UNLABELLED:
        warn(f"Unlabelled inputs count from {FEWEST_UNLABELLED} on, and there are {unlabelled}.")
    if len(sample.table) and not placer.is_centred and unlabelled < FEWEST_UNLABELLED:
        warn("These rows are of few classes. They are remembered, and count once more have rows.")
    named = placer.is_named.nonzero()[:, 0]
    is_judged = placer.is_named[sample.strata]
    if len(named) > 1 and (count := int(is_judged.sum())) >= FEW_ROWS:
        guesses = named[(placer.rows @ placer.words[named].T).argmax(1)]
        right, chance = int((guesses == sample.strata)[is_judged].sum()), 1 / len(named)
        if scipy.stats.binom.cdf(right, count, chance + POOR_NAMES * (1 - chance)) < 0.05:
            warn(
                f"The names alone class only {right / count:.0%} of these rows rightly. This "
                "backbone may not match names with inputs: use a sentence encoder, or for pictures "
                "a two-tower model. Or describe each class in names={label: description}."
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
