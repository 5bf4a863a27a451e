"""`fit`, and the steps that every verb which fits has in common."""

import itertools
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from natpn_head.backends import CANNOT_TRAIN, OnnxBackbone
from natpn_head.basics import limits
from natpn_head.basics.notices import warn
from natpn_head.calibration import DEFAULT_FALSE_ALARM, Calibration, rows_needed, sharpened
from natpn_head.data.frames import feature_columns
from natpn_head.data.placements import STRETCHED
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.groups import group_keys
from natpn_head.families import families_for
from natpn_head.families.no_target import no_target
from natpn_head.fitting.allowances import allowances_of
from natpn_head.fitting.collect import Job, collect
from natpn_head.fitting.context import Context
from natpn_head.fitting.fit import Fit, fit_head
from natpn_head.fitting.joint import train_jointly
from natpn_head.fitting.memory import Memory, no_keys
from natpn_head.fitting.recipes import RECIPES
from natpn_head.fitting.row_ids import RowIds
from natpn_head.fitting.sample import Sample
from natpn_head.fitting.strays import with_strays
from natpn_head.fitting.weaknesses import warn_of_weaknesses
from natpn_head.labels import Labels
from natpn_head.state import FitState

# Of its area; less than this was cropped.
WHOLE_PICTURE = 0.97


def fit(
    encoder: Encoder,
    earlier: FitState | None,
    context: Context,
    inputs: Any,
    labels: Any,
    groups: Any,
    ids: Any,
    unfamiliar: Any,
    train_backbone: bool | int,
    run: Pass,
) -> FitState:
    """Of an `earlier` state, only what it knows of the backbone's training carries over."""
    if train_backbone and isinstance(encoder, OnnxBackbone):
        raise ValueError(CANNOT_TRAIN)
    columns = feature_columns(inputs, labels)
    source = encoder.source(inputs, columns)
    kind = families_for(context.task)[0].labels
    if not kind.has_targets:
        _check_anomaly_fit(encoder, context, source, train_backbone)
    blank = kind(own_names=encoder.output_names())
    rows = labels_to_learn(source, labels, blank, encoder.keeps_classifier and not train_backbone)
    known = replace(encoder.new_labels(kind, source, rows), names=source.label_names)
    if known.per_position and rows is not None:
        _check_masks_fit(encoder, source)
    job = job_of(encoder, context, source, grown(known, rows), rows is not None, groups, run)
    job = replace(job, ids=RowIds.of(source, inputs, ids))
    strays = stray_source(encoder, context, job.labels, unfamiliar, columns)
    trained, is_tuned = no_keys(), False
    if earlier is not None:
        trained, is_tuned = earlier.memory.trained, earlier.is_tuned
        if (encoder.thaw is not None or is_tuned) and earlier.latents_moved(encoder):
            trained, is_tuned = torch.cat([trained, earlier.memory.seen()]).unique(), True
    if not train_backbone:
        sample = collect(job, encoder.batches(source, job.run))
        sample = pinning(with_strays(sample, encoder, strays, job.run), trained)
        return state_of(
            fit_head(sample, job.labels, context), encoder, context, trained, columns, is_tuned
        )
    blocks = None if train_backbone is True else train_backbone
    with train_jointly(encoder, job, context, blocks) as (network, sample, keys):
        trained = torch.cat([trained, keys]).unique()
        sample = with_strays(sample, encoder, strays, replace(job.run, cache_dir=None))
        fitted = fit_head(pinning(sample, trained), job.labels, context, network, jointly=True)
        return state_of(fitted, encoder, context, trained, columns, is_tuned=True)


def _check_anomaly_fit(
    encoder: Encoder, context: Context, source: Source, train_backbone: bool | int
) -> None:
    if train_backbone:
        no_target("train_backbone")
    if RECIPES[context.settings.recipe].trains_density or context.settings.budget != "calibrated":
        no_target("the paper's recipe or budget")
    for item, _ in itertools.islice(source, 1):
        placement = encoder.placement_of(item, per_position=False)
        if placement is not None and (seen := placement.share_seen()) < WHOLE_PICTURE:
            warn(
                f"This processor crops away {1 - seen:.0%} of a picture. A defect there cannot be "
                "found, and the map is 0 there. Resize the whole picture, unless that is meant."
            )


def _check_masks_fit(encoder: Encoder, source: Source) -> None:
    for item, _ in itertools.islice(source, 1):
        placement = encoder.placement_of(item, per_position=True)
        if placement is not None and placement.affine != STRETCHED:
            warn(
                "This processor crops, pads or turns a picture, but its mask is only resized, so the "
                "two may not line up. Unless your masks had the same done to them, use a processor "
                "that resizes the whole picture."
            )


def labels_to_learn(
    source: Source, labels: Any, known: Labels, are_optional: bool
) -> list[Any] | None:
    rows = source.find_labels(labels, known)
    if not source.count():
        raise ValueError("There are no inputs to fit on.")
    limits.check_rows(source.count())
    if rows is None and known.has_targets and not are_optional:
        raise ValueError(
            "The labels are missing. Pass one for each input; only a frozen model attached "
            'with keep_classifier=True can do without. For good examples only, use task="anomaly".'
        )
    return rows


def stray_source(
    encoder: Encoder, context: Context, labels: Labels, unfamiliar: Any, columns: list[str] | None
) -> Source | None:
    if unfamiliar is None:
        return None
    if labels.per_position:
        raise ValueError(
            "unfamiliar takes whole inputs, and this head predicts per token or pixel."
        )
    if RECIPES[context.settings.recipe].trains_density or context.settings.budget != "calibrated":
        raise ValueError(
            "One normalized density cannot learn from unfamiliar; use the default config."
        )
    return encoder.source(unfamiliar, columns)


def grown(known: Labels, rows: list[Any] | None) -> Labels:
    """With the new classes among these rows' labels, which are all checked."""
    learned = known if rows is None else known.learn(rows)
    learned.check_fittable()
    limits.check_classes(len(learned.classes))
    return learned


def job_of(
    encoder: Encoder,
    context: Context,
    source: Source,
    labels: Labels,
    has_labels: bool,
    groups: Any,
    run: Pass,
) -> Job:
    grouped, has_labels = group_keys(source, groups), has_labels or not labels.has_targets
    statistics = context.settings.shift_signal and not labels.per_position
    run = replace(run, keyed=True, per_position=labels.per_position, statistics=statistics)
    return Job(context.task, source, labels, has_labels, encoder.for_fitting(run, source), grouped)


def pinning(sample: Sample, trained: Tensor) -> Sample:
    """Never holds out the rows that the backbone was trained on, if enough others are left."""
    pinned = torch.isin(sample.table.keys, trained) | sample.table.pinned
    if (~pinned).sum() >= rows_needed(DEFAULT_FALSE_ALARM):
        return replace(sample, table=replace(sample.table, pinned=pinned))
    if (pinned != sample.table.pinned).any():
        warn(
            "These rows were in fit. If the backbone was trained on them too, new inputs will "
            "look unfamiliar too often: add rows that it never saw, or calibrate on such rows."
        )
    return sample


def state_of(
    fitted: Fit,
    encoder: Encoder,
    context: Context,
    trained: Tensor,
    columns: list[str] | None,
    is_tuned: bool,
    earlier: FitState | None = None,
) -> FitState:
    """The one place where a fit becomes a state. It has no guarantees.

    It keeps what `calibrate` set in an `earlier` one, as far as that can carry over.
    """
    if not encoder.shifts_matter():
        fitted = replace(fitted, shift=None, held_out=replace(fitted.held_out, shift=None))
    network, held_out, rate, factor = fitted.network, fitted.held_out, DEFAULT_FALSE_ALARM, None
    if earlier is not None and len(held_out) >= rows_needed(earlier.calibration.false_alarm):
        rate = earlier.calibration.false_alarm
    if earlier is not None and (factor := earlier.calibration.sharpening) is not None:
        # The same temperature in all, though the family's own part of it may have changed.
        factor *= float((network.family.log_spread - earlier.network.family.log_spread.cpu()).exp())
    held_out = replace(held_out, estimate=sharpened(held_out.estimate, factor))
    calibration = Calibration.of(network.family, held_out, rate, allowances_of(fitted))
    calibration = calibration.replace(doubt=fitted.doubt, precision=encoder.precision())
    if earlier is not None:
        floor = float(earlier.calibration.floors[2])
        calibration = calibration.replace(sharpening=factor).with_confidence_floor(floor)
    warn_of_weaknesses(fitted)
    if context.progress and len(families_for(context.task, context.settings.count_family)) > 1:
        print(f"Chose the {network.family.name} family by held-out likelihood.", file=sys.stderr)
    parts = (fitted.labels, network, fitted.shift, calibration, fitted.sketching)
    memory = Memory(fitted.sample.for_memory(context.device), trained)
    return FitState(*parts, memory, columns, is_tuned).bound_to(encoder)
