"""`calibrate`: thresholds from fresh rows, with guarantees."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from natpn_head.basics.limits import share
from natpn_head.basics.notices import listed, warn
from natpn_head.basics.precision import full_products
from natpn_head.calibration import Calibration, rows_needed, sharpened
from natpn_head.calibration.cascade import Cascade, second_answers, settled
from natpn_head.calibration.error_bound import check_enough_inputs, confidence_floor
from natpn_head.calibration.thresholds import ACCEPT, NO_CONFIDENCE_FLOOR, alarms_allowed
from natpn_head.data.rows import Scored, Scores
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.groups import group_keys
from natpn_head.families import Family
from natpn_head.fitting.estimating.decoder import smoothed_mean
from natpn_head.network import NO_EVIDENCE
from natpn_head.verbs.scorers import Scorer, layers

# How seldom a random sample may be said to lack a class.
CHANCE_OF_LACK = 0.01


def calibrate(
    scorer: Scorer,
    inputs: Any,
    labels: Any,
    groups: Any,
    false_alarm: float,
    max_error: float | None,
    run: Pass,
) -> Calibration:
    """A new calibration from these inputs. Without labels, it keeps the earlier one's conformal scores."""
    scorer.check_weights()
    false_alarm, source = share("false_alarm", false_alarm), scorer.source(inputs)
    labelled = scorer.layout.has_known_labels(source, labels, scorer.labels)
    grouped = group_keys(source, groups)
    if max_error is not None:
        max_error = share("max_error", max_error)
        scorer.family.require_target("max_error")
        if not scorer.family.tempered:
            raise ValueError("max_error counts wrong labels; for these targets use interval().")
        if not labelled:
            raise ValueError("max_error needs the rows' labels; pass them too.")
    if (count := scorer.layout.count_items(source)) is not None:
        _require_rows(false_alarm, count, "rows")
    given, whole = _at_full_depth(scorer, source, run, labelled)
    scores = whole = replace(whole, groups=None if grouped is None else grouped[whole.owners])
    if (cascade := scorer.members[0].state.cascade) is not None:
        scores = _first_answers(cascade, whole)
    family, earlier = scorer.family.on_cpu(), scorer.calibration.on_cpu()
    _require_readable(scores, false_alarm)
    factor, is_kept = earlier.sharpening, all(m.encoder.keeps_classifier for m in scorer.members)
    if labelled and (is_kept or scorer.has_only_names()) and family.tempered:
        factor = _sharpening(family, scores)
    elif scorer.has_only_names() and not len(earlier.nonconformity):
        warn("These inputs set the threshold. Without their labels, confidence stays uncalibrated.")
    scores, whole = (replace(x, estimate=sharpened(x.estimate, factor)) for x in (scores, whole))
    assert given.keys is not None
    firsts = torch.from_numpy(np.unique(given.keys.numpy(), return_index=True)[1])
    is_distinct = torch.isin(scores.owners, firsts)
    _require_rows(false_alarm, int(is_distinct.sum()), "distinct rows")
    offsets = earlier.class_offsets
    calibration = Calibration.of(family, scores, false_alarm, offsets, guaranteed=True)
    if max_error is not None:
        answers = [scores] if cascade is None else [scores, second_answers(scores, whole)]
        both = [[own.take(is_distinct) for own in answers], answers]
        calibration = _with_error_bound(family, calibration, both, max_error)
    if cascade is not None:  # label sets and drift meet the answers that stand
        standing = settled(scores, whole, family, calibration)
        ranked = {"evidence": calibration.evidence, "floors": calibration.floors}
        calibration = Calibration.of(family, standing, false_alarm, offsets, True).replace(**ranked)
    calibration = calibration.replace(standard_error=earlier.standard_error)
    if grouped is None:
        calibration = calibration.replace(design_effects=earlier.design_effects)
    if not labelled:
        kept = {"nonconformity": earlier.nonconformity, "outcomes": earlier.outcomes}
        per_draw = max(calibration.per_draw, earlier.per_draw)
        calibration = calibration.replace(per_draw=per_draw, **kept)
    _warn_of_weak_rows(scorer, given.keys, scores)
    if (draws := int(len(scores) / calibration.per_draw)) < rows_needed(false_alarm):
        warn(
            f"These rows are so related that they are worth about {draws} independent ones, and "
            f"false_alarm={false_alarm} takes {rows_needed(false_alarm)}. The rates are approximate."
        )
    device = scorer.calibration.floors.device
    calibration = calibration.replace(precision=scorer.precision())
    return calibration.replace(max_error=max_error, sharpening=factor).to(device)


def _at_full_depth(scorer: Scorer, source: Source, run: Pass, labelled: bool) -> Scored:
    """The scores that the inputs get without any exits, with the layers that those would read."""
    columns, first = [scorer.targets(source)] if labelled else [], scorer.members[0]
    if first.state.cascade is None:
        return scorer.study(source, run, *columns)
    return first.with_state(first.state.replace(cascade=None)).study(source, run, layers, *columns)


@torch.no_grad()
@full_products()
def _first_answers(cascade: Cascade, whole: Scores) -> Scores:
    """`Cascade.first_answers` on the CPU, a part of the rows at a time."""
    cascade, parts = cascade.on_cpu(), map(whole.take, torch.arange(len(whole)).split(2048))
    return Scores.join([cascade.first_answers(x, torch.as_tensor(x.layers)) for x in parts])


def _require_rows(false_alarm: float, count: int, what: str) -> None:
    """Raises if `count` rows are too few for the false-alarm rate."""
    if not alarms_allowed(false_alarm, count):
        raise ValueError(
            f"false_alarm={false_alarm} needs at least {rows_needed(false_alarm)} {what}, and "
            f"there are {count}. Add rows, or allow {1 / (count + 1):.3g}."
        )


def _require_readable(rows: Scores, false_alarm: float) -> None:
    """Warns of rows with missing values, and raises if they alone would use up the false alarms."""
    unreadable = int((rows.log_evidence < NO_EVIDENCE / 2).sum())
    found = (
        f"{unreadable:,} of these {len(rows):,} rows have missing or infinite values, and such "
        "rows are always called unfamiliar"
    )
    if unreadable and unreadable >= alarms_allowed(false_alarm, len(rows)):
        raise ValueError(
            f"false_alarm={false_alarm} cannot be guaranteed: {found}. Fill those values in, here "
            f"and in use, or allow more than {(unreadable + 1) / (len(rows) + 1):.3g}."
        )
    if unreadable:
        warn(f"{found}. They use up part of false_alarm, so fewer unfamiliar inputs are caught.")


def _sharpening(family: Family, scores: Scores) -> float:
    """The factor on the logits under which the labels are likeliest."""
    rows, targets = scores.with_labels()

    def loss(log_factor: float) -> float:
        estimate = sharpened(rows.estimate, math.exp(log_factor))
        return float(smoothed_mean(partial(family.log_loss, estimate, rows.log_evidence), targets))

    return math.exp(scipy.optimize.minimize_scalar(loss, bounds=(-5, 5), options={"xatol": 0.01}).x)


def _with_error_bound(
    family: Family, calibration: Calibration, both: list[list[Scores]], max_error: float
) -> Calibration:
    """Sets the floors of the confidence: for the items, and for any parts of answers.

    `both` are the rows' answers without and with their copies. Copies prove nothing more, but a
    frequent input that is wrong does count each time. Where only one of two floors can be proved,
    the other accepts nothing.
    """
    levels = {"answer as a whole": both}
    if (part_mask := both[0][0].part_mask) is not None and part_mask.any():
        levels["item of an answer"] = [[own.parts()] for (own,) in both]
    floors, failures = [], {}
    for name, rows in levels.items():
        try:
            if rows is not both:
                check_enough_inputs(len(rows[0][0].with_labels()[0].owners.unique()), max_error)
            floors.append(max(_confidence_floor(family, calibration, x, max_error) for x in rows))
        except ValueError as error:
            floors.append(1.0)
            failures[name] = error
    if len(failures) == len(levels):
        raise failures.popitem()[1]
    for name, reason in failures.items():
        warn(f"No {name} will be accepted. {reason}")
    # Where these answers had no parts, nothing is known of later ones'.
    floors.append(NO_CONFIDENCE_FLOOR if part_mask is None else 1.0)
    return calibration.with_confidence_floor(floors[0]).replace(part_floor=floors[1])


def _confidence_floor(
    family: Family, calibration: Calibration, answers: list[Scores], max_error: float
) -> float:
    """The confidence above which accepted items are wrong at most `max_error` of the time.

    An item gets the first of its `answers` that is accepted. It counts as wrong if any floor would
    give it a wrong one, so the bound holds whichever floor is chosen.
    """
    best, wrong = torch.tensor(-math.inf), torch.tensor(False)
    for rows, targets in map(Scores.with_labels, answers):
        confidence = family.confidence(rows.estimate, rows.log_evidence, rows.value)
        assert confidence is not None
        confidence = confidence.masked_fill(calibration.decide(rows, None) != ACCEPT, -math.inf)
        wrong = wrong | ((confidence > best) & (family.errors(rows.value, targets).long() > 0))
        best = torch.maximum(best, confidence)
    passed = best > -math.inf
    clusters = rows.clusters()[passed].numpy()
    return confidence_floor(best[passed].numpy(), wrong[passed].long().numpy(), max_error, clusters)


def _warn_of_weak_rows(scorer: Scorer, keys: Tensor, rows: Scores) -> None:
    """Warns of inputs that were in `fit`, of many copies, and of classes that no item has."""
    if seen := scorer.overlap(keys):
        warn(
            f"{seen} of these {len(keys)} rows were also in fit. Unless new inputs repeat "
            "training rows as often, the guarantees do not hold: calibrate on fresh rows."
        )
    if (distinct := len(keys.unique())) <= len(keys) / 2:
        warn(f"Only {distinct} of these {len(keys)} rows differ, so the thresholds are rough.")
    if classes := scorer.family.strata:
        sample = scorer.members[0].state.memory.comparable
        # Without labels, the predictions show which classes are there.
        found = rows.value if rows.targets is None else rows.with_labels()[1]
        totals = torch.ones(classes) if sample is None else sample.totals()
        is_due = len(found) * totals / totals.sum() >= math.log(classes / CHANCE_OF_LACK)
        is_absent = found.bincount(minlength=classes) == 0
        if (is_due & is_absent).any():
            names = scorer.labels.only(is_absent.nonzero()[:, 0].tolist()).classes
            warn(
                f"These rows lack the classes {listed(names)}, so the guarantees say nothing of "
                "their inputs. Calibrate on a random sample of what the model will meet."
            )
