"""`fit`, and the steps that every verb which fits has in common."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from natpn_head.backends import CANNOT_TRAIN, OnnxBackbone
from natpn_head.basics import limits
from natpn_head.basics.notices import warn
from natpn_head.calibration import DEFAULT_FALSE_ALARM, Calibration, rows_needed, sharpened
from natpn_head.data.rows import Batch
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.groups import group_keys
from natpn_head.families import families_for
from natpn_head.fitting.context import Context
from natpn_head.fitting.exits import with_exits
from natpn_head.fitting.fit import Fit, fit_head
from natpn_head.fitting.gathering.collect import Job, collect
from natpn_head.fitting.gathering.memory import Memory, no_keys
from natpn_head.fitting.gathering.naming import read_names, with_unlabelled, without_rows
from natpn_head.fitting.gathering.row_ids import RowIds
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.gathering.strays import with_strays
from natpn_head.fitting.rare_classes import class_offsets_of
from natpn_head.fitting.recipes import recipe_for
from natpn_head.fitting.training.joint import train_jointly
from natpn_head.fitting.weaknesses import warn_of_weaknesses
from natpn_head.labels import Label, Labels
from natpn_head.layouts import LAYOUTS, TASK_LAYOUTS, WHOLE, Layout
from natpn_head.state import FitState, Staleness
from natpn_head.verbs.naming import check_names_apply, warn_of_doubtful_names, with_named_classes


@dataclass(frozen=True)
class Request:
    """The arguments of `fit` or `update`, with the inputs as a source.

    `columns` names the features, where they came in a frame. `read` gives the source's batches
    in the encoder's place, where other machines run the backbone.
    """

    source: Source
    run: Pass
    labels: Any = None
    groups: Any = None
    ids: Any = None
    unfamiliar: Any = None
    train_backbone: bool | int = False
    columns: list[str] | None = None
    read: Callable[[Source, Pass], Iterator[Batch]] | None = None
    names: Any = None
    order: list[Label] | None = None

    def ordered(self, known: Labels) -> Labels:
        """The label set in the order that was asked for, or in a longer one that the labels have."""
        asked, own = self.order, self.source.label_order
        if asked and own:
            shared = set(asked) & set(own)
            if [x for x in asked if x in shared] != [x for x in own if x in shared]:
                raise ValueError(
                    f"order is {asked}, but the labels' own is {own}. Drop one of them."
                )
        is_longer = own and set(own) >= {*(asked or ()), *known.classes}
        return known.in_order(own if is_longer or not (asked or known.classes) else asked)


def fit(encoder: Encoder, earlier: FitState | None, context: Context, request: Request) -> FitState:
    """Fits from scratch. An `earlier` state only tells which inputs the backbone was trained on."""
    if request.train_backbone and isinstance(encoder, OnnxBackbone):
        raise ValueError(CANNOT_TRAIN)
    recipe_for(context).check(context.settings, bool(request.train_backbone))
    if request.names is not None:
        return _fit_with_names(encoder, earlier, context, request)
    layout, known, rows = _first_labels(encoder, context, request)
    job = job_of(encoder, context, request, layout, grown(layout, known, rows), rows is not None)
    strays = stray_source(encoder, context, request.unfamiliar, request.columns)
    trained, is_tuned = (no_keys(), False) if earlier is None else _training_of(earlier, encoder)
    own: dict[str, Any] = {"layout": layout, "columns": request.columns}
    if not request.train_backbone:
        sample = collect(job, (request.read or encoder.batches)(job.source, job.run))
        sample = with_trained_rows(with_strays(sample, encoder, strays, job.run), trained)
        fitted = fit_head(sample, job.labels, context)
        return state_of(fitted, encoder, context, None, trained=trained, is_tuned=is_tuned, **own)
    blocks = None if request.train_backbone is True else request.train_backbone
    with train_jointly(encoder, job, context, blocks) as (network, sample, keys):
        trained = torch.cat([trained, keys]).unique()
        sample = with_strays(sample, encoder, strays, replace(job.run, cache_dir=None))
        sample = with_trained_rows(sample, trained)
        fitted = fit_head(sample, job.labels, context, network, jointly=True)
        return state_of(fitted, encoder, context, None, trained=trained, is_tuned=True, **own)


def _fit_with_names(
    encoder: Encoder, earlier: FitState | None, context: Context, request: Request
) -> FitState:
    """Fits on names, with labelled rows, unlabelled inputs or neither."""
    check_names_apply(encoder, context, request.train_backbone)
    layout: Layout = WHOLE
    known, rows = families_for(context.task)[0].labels(), None
    if request.source.count() or request.labels is not None:
        layout, known, rows = _first_labels(encoder, context, request)
        known = known if rows is None else known.learn(*layout.item_labels(known, rows))
    known, words = with_named_classes(request.names, known, layout)
    known.check_fittable("Give more names.")
    strays = stray_source(encoder, context, request.unfamiliar, request.columns)
    job = job_of(encoder, context, request, layout, known, rows is not None)
    # The first input tells a two-tower model which tower is for the inputs.
    for item, _ in islice(job.source, 1):
        list(encoder.batches(encoder.source([item], request.columns), Pass(1, False, layout)))
    sample = without_rows(read_names(encoder, words, known, job.run), len(known.classes))
    if job.has_labels:
        sample = collect(job, encoder.batches(job.source, job.run), sample)
    elif job.source.count():
        sample = with_unlabelled(sample, job, encoder.batches(job.source, job.run))
    warn_of_doubtful_names(encoder, sample, known, is_first_fit=True)
    trained, is_tuned = (no_keys(), False) if earlier is None else _training_of(earlier, encoder)
    sample = with_trained_rows(with_strays(sample, encoder, strays, job.run), trained)
    own = {"layout": layout, "columns": request.columns, "trained": trained, "is_tuned": is_tuned}
    return state_of(fit_head(sample, known, context), encoder, context, None, **own)


def _first_labels(
    encoder: Encoder, context: Context, request: Request
) -> tuple[Layout, Labels, list[Any] | None]:
    """The layout, the label set that a fit starts from, and each input's label if they have any."""
    kind, source = families_for(context.task)[0].labels, request.source
    layout = TASK_LAYOUTS.get(context.task) or LAYOUTS.get(context.settings.layout or "")
    names = encoder.output_names()
    are_optional = (names is not None and not request.train_backbone) or request.names is not None
    rows = labels_to_learn(layout or WHOLE, request, kind(own_names=names), are_optional)
    first, known = next(iter(source))[0], kind(names=source.label_names)
    layout = layout or encoder.find_layout(first, known, rows or [])
    if names is None:
        return layout, request.ordered(known), rows
    if not names:  # the classifier's outputs are only numbered, so one input must show how many
        (batch,) = encoder.batches(encoder.source([first], None), Pass(1, False, layout))
        assert batch.items.logits is not None
        names = list(range(batch.items.logits.shape[-1]))
    known = known.adopt(names, rows and layout.item_labels(known, rows)[0])
    return layout, request.ordered(known), rows


def _training_of(state: FitState, encoder: Encoder) -> tuple[Tensor, bool]:
    """The hashes of the inputs that the backbone may have been trained on, and whether it was."""
    staleness = state.staleness(encoder)
    if staleness is Staleness.BACKBONE_TRAINED or (staleness.latents_moved and state.is_tuned):
        return torch.cat([state.memory.trained, state.memory.seen()]).unique(), True
    return state.memory.trained, state.is_tuned


def labels_to_learn(
    layout: Layout, request: Request, known: Labels, are_optional: bool
) -> list[Any] | None:
    """Each input's label. Raises if there are no inputs, too many, or no labels that are needed."""
    rows = layout.find_labels(request.source, request.labels, known)
    if not request.source.count():
        raise ValueError("There are no inputs to fit on.")
    limits.check_rows(request.source.count())
    if rows is None and not (are_optional or known.are_optional):
        raise ValueError(
            "The labels are missing. Pass one for each input; only a frozen model attached "
            "with keep_classifier=True can do without. To start from the classes' names, pass "
            'names=. For good examples only, use task="anomaly".'
        )
    return rows


def stray_source(
    encoder: Encoder, context: Context, unfamiliar: Any, columns: list[str] | None
) -> Source | None:
    """The inputs given as `unfamiliar`. Raises if the recipe cannot learn from them."""
    if unfamiliar is None:
        return None
    if recipe_for(context).trains_density:
        raise ValueError("The paper's recipe cannot learn from unfamiliar; use the default config.")
    return encoder.source(unfamiliar, columns)


def grown(layout: Layout, known: Labels, rows: list[Any] | None) -> Labels:
    """The label set with the new classes among these inputs' labels, which are all checked."""
    learned = known if rows is None else known.learn(*layout.item_labels(known, rows))
    learned.check_fittable(layout.one_class_advice)
    limits.check_classes(len(learned.classes))
    return learned


def job_of(
    encoder: Encoder,
    context: Context,
    request: Request,
    layout: Layout,
    labels: Labels,
    has_labels: bool,
    earlier: Sample | None = None,
) -> Job:
    """Checks the groups, inputs and ids of a request, whose rows follow an `earlier` sample."""
    source, statistics = request.source, context.settings.shift_signal
    grouped = group_keys(source, request.groups)
    run = replace(request.run, keyed=True, layout=layout, statistics=statistics)
    run, ids = encoder.for_fitting(run, source), RowIds.of(source, request.ids, earlier)
    return Job(context.task, source, labels, has_labels, run, grouped, ids)


def with_trained_rows(sample: Sample, trained: Tensor) -> Sample:
    """Marks the rows with these hashes, which are then never held out, if enough others are left."""
    marked = torch.isin(sample.table.keys, trained) | sample.table.was_trained_on
    if (~marked).sum() >= rows_needed(DEFAULT_FALSE_ALARM):
        return replace(sample, table=replace(sample.table, was_trained_on=marked))
    if (marked != sample.table.was_trained_on).any():
        warn(
            "These rows were in fit. If the backbone was trained on them too, new inputs will "
            "look unfamiliar too often: add rows that it never saw, or calibrate on such rows."
        )
    return sample


def state_of(
    fitted: Fit, encoder: Encoder, context: Context, earlier: FitState | None, **own: Any
) -> FitState:
    """Makes a state of a fit, without guarantees.

    An `earlier` state gives it the rates that `calibrate` set, as far as they can carry over. It
    also gives `layout`, `columns`, `is_tuned` and the memory's `trained`, unless `own` has them.
    """
    if not encoder.shifts_matter():
        fitted = replace(fitted, shift=None, held_out=replace(fitted.held_out, shift=None))
    network, held_out, rate, factor = fitted.network, fitted.held_out, DEFAULT_FALSE_ALARM, None
    cascade = None
    if (depths := encoder.depths()) is not None:
        held_out, cascade = with_exits(fitted, depths, context)
    if earlier is not None and len(held_out) >= rows_needed(earlier.calibration.false_alarm):
        rate = earlier.calibration.false_alarm
    if earlier is not None and encoder.keeps_classifier:
        factor = earlier.calibration.sharpening
    if earlier is not None and factor is not None:
        # The same temperature in all, though the family's own part of it may have changed.
        factor *= float((network.family.log_spread - earlier.network.family.log_spread.cpu()).exp())
    held_out = replace(held_out, estimate=sharpened(held_out.estimate, factor))
    calibration = Calibration.of(network.family, held_out, rate, class_offsets_of(fitted))
    error, precision = fitted.standard_error, encoder.precision()
    calibration = calibration.replace(standard_error=error, precision=precision)
    if earlier is not None:
        kept = {name: getattr(earlier, name) for name in ("layout", "columns", "is_tuned")}
        own = kept | {"trained": earlier.memory.trained} | own
        floor = float(earlier.calibration.floors[2])
        calibration = calibration.replace(sharpening=factor).with_confidence_floor(floor)
        calibration = calibration.replace(part_floor=earlier.calibration.part_floor)
    warn_of_weaknesses(fitted)
    if context.progress and len(families_for(context.task, context.settings.count_family)) > 1:
        print(f"Chose the {network.family.name} family by held-out likelihood.", file=sys.stderr)
    if context.progress and cascade is not None:
        said = (f"{x.share:.0%} after block {x.block} of {x.blocks}" for x in cascade.exits)
        print(f"Held-out rows leave early: {' and '.join(said)}.", file=sys.stderr)
    memory = Memory(fitted.sample.for_memory(context.device), own.pop("trained"))
    own |= {"labels": fitted.labels, "shift": fitted.shift, "sketching": fitted.sketching}
    state = FitState(
        network=network, calibration=calibration, memory=memory, cascade=cascade, **own
    )
    return state.bound_to(encoder)
