"""`update` and `remove_labels`: a new fit on the remembered rows, changed."""

from dataclasses import replace
from typing import Any

import torch

from natpn_head.basics.notices import listed, warn
from natpn_head.encoding.groups import group_keys
from natpn_head.fitting.fit import fit_head
from natpn_head.fitting.gathering.collect import collect
from natpn_head.fitting.gathering.naming import read_names, with_names, with_unlabelled
from natpn_head.fitting.gathering.row_ids import checked_ids, rows_of
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.gathering.strays import with_strays
from natpn_head.labels import ClassLabels, Labels, as_rows
from natpn_head.labels.names import Naming
from natpn_head.state import FitState
from natpn_head.verbs import fit
from natpn_head.verbs.naming import check_names_apply, warn_of_doubtful_names, with_named_classes
from natpn_head.verbs.scorers import OneScorer


def update(scorer: OneScorer, request: fit.Request) -> FitState:
    """Adds the request's rows and strays to the remembered ones, and fits on them all."""
    encoder, source, sample = scorer.encoder, request.source, remembered(scorer, "update")
    known, layout, context = scorer.labels, scorer.layout, scorer.context()
    strays = fit.stray_source(encoder, context, request.unfamiliar, scorer.state.columns)
    run = replace(request.run, layout=layout)
    if request.names is not None:
        check_names_apply(encoder, context, False)
    has_inputs = source.count() or (strays is None and request.names is None)
    rows, job = None, None
    if has_inputs:
        are_optional = encoder.keeps_classifier or sample.names is not None
        rows = fit.labels_to_learn(
            layout, request, known, are_optional or request.names is not None
        )
        known = fit.grown(layout, request.ordered(replace(known, names=source.label_names)), rows)
    if request.names is not None:
        known, words = with_named_classes(request.names, known, layout)
    if has_inputs:
        job = fit.job_of(encoder, context, request, layout, known, rows is not None, sample)
    both = sample = renumbered(sample, scorer.labels, known)
    if request.names is not None:
        both = with_names(both, read_names(encoder, words, known, run))
    stray_ids = stray_groups = None
    if job is not None and both.names is not None and rows is None:
        both = with_unlabelled(both, job, encoder.batches(source, job.run))
    elif job is not None:
        both = collect(job, encoder.batches(source, job.run), both)
    elif strays is not None:
        stray_ids = None if _is_empty(request.ids) else checked_ids(strays, request.ids)
        stray_groups = None if _is_empty(request.groups) else group_keys(strays, request.groups)
    both = with_strays(both, encoder, strays, run, stray_ids, stray_groups)
    if request.names is not None:
        warn_of_doubtful_names(encoder, both, known, is_first_fit=False)
    state = refit(scorer, both, known, run.progress)
    _report_changes(sample, both)
    return state


def renumbered(sample: Sample, old: Labels, new: Labels) -> Sample:
    """The sample for a label set that has grown. A new grade may come between the old ones."""
    sample = sample.with_more_classes(len(new.classes) - len(old.classes))
    if new.classes[: len(old.classes)] == old.classes:
        return sample
    places = {label: place for place, label in enumerate(dict.fromkeys(old.classes + new.classes))}
    return sample.keeping(torch.tensor([places[label] for label in new.classes]))


def _is_empty(values: Any) -> bool:
    return values is None or not as_rows(values)


def _report_changes(before: Sample, after: Sample) -> None:
    """Warns of the remembered rows that an update replaced, made strays of, or contradicts."""
    is_added = after.table.owners >= before.table.next_owner()
    old, added, stayed = before.table, after.table.take(is_added), after.table.take(~is_added)
    old_rows, added_ids = rows_of(old), {str(row.id) for row in rows_of(added)}
    if replaced := [row.id for row in old_rows if str(row.id) in added_ids]:
        warn(
            f"update replaced {len(replaced):,} remembered row{'s' * (len(replaced) > 1)} of the "
            f"same id or input: {listed(replaced, 5)}. To add a row beside one, give it a new id."
        )
    strays = set() if after.strays is None else set(after.strays.keys.tolist())
    if moved := [row.id for row in old_rows if row.key in strays]:
        warn(
            f"update moved {len(moved):,} remembered row{'s' * (len(moved) > 1)} to the known "
            f"strays, as unfamiliar has the same input: {listed(moved, 5)}."
        )
    if after.classes:
        held = set(zip(stayed.keys.tolist(), stayed.targets.tolist(), strict=True))
        repeats = added.take(torch.isin(added.keys, stayed.keys) & added.labelled)
        pairs = zip(repeats.keys.tolist(), repeats.targets.tolist(), strict=True)
        if count := len({key for key, label in pairs if (key, label) not in held}):
            warn(
                f"The head has {count:,} of these inputs under another label, and now keeps both. "
                "To correct a row, pass its id in ids=, or use relabel."
            )


def remove_labels(scorer: OneScorer, labels: Any) -> FitState:
    """Drops these classes and their rows, and fits again."""
    known = scorer.labels
    scorer.family.require_target("remove_labels")
    if not isinstance(known, ClassLabels) or scorer.encoder.keeps_classifier:
        raise ValueError(
            "Only classes that the head learnt can be removed, not real targets or those of "
            "a kept classifier. Attach without keep_classifier, and fit the classes you want."
        )
    given = as_rows(list(labels) if isinstance(labels, set) else labels)
    removed = set(map(known.index_of, map(Naming(None, known, learns=False).label, given)))
    kept = [index for index in range(len(known.classes)) if index not in removed]
    known.only(kept).check_fittable(scorer.layout.one_class_advice)
    sample = remembered(scorer, "remove_labels").keeping(torch.tensor(kept))
    sample = replace(sample, seen=sample.seen if sample.spill else sample.keys())
    return refit(scorer, sample, known.only(kept))


def remembered(scorer: OneScorer, verb: str) -> Sample:
    """The rows to fit again on. It refuses if a fit on them would lose what the head knows."""
    scorer.check_weights()
    sample = scorer.state.memory.sample(verb)
    lost = sample.strata[sample.table.labelled].bincount(minlength=max(sample.classes, 1)) == 0
    lost &= ~sample.is_named()
    if lost.any() and not (scorer.encoder.keeps_classifier or scorer.labels.are_optional):
        names = scorer.labels.only(lost.nonzero()[: sample.classes, 0].tolist()).classes
        raise RuntimeError(
            f"The last refresh had no labelled rows{f' of {listed(names)}' * bool(names)}, so "
            f"{verb} would lose what the head knows. Call refresh with labelled rows of every kind."
        )
    return sample


def refit(scorer: OneScorer, sample: Sample, labels: Labels, progress: bool = False) -> FitState:
    """The state that a fit on these rows gives. Classes left with no row or name are dropped."""
    state, context = scorer.state, scorer.context(progress)
    if sample.classes and not scorer.encoder.keeps_classifier:
        has_rows = (sample.strata.bincount(minlength=sample.classes) > 0) | sample.is_named()
        if gone := labels.only((~has_rows).nonzero()[:, 0].tolist()).classes:
            kept = has_rows.nonzero()[:, 0]
            sample = sample.keeping(kept)
            labels = fit.grown(scorer.layout, labels.only(kept.tolist()), None)
            warn(f"No row has the label {listed(gone)} any more, so the head forgets it.")
    if state.calibration.guaranteed:
        warn("This voids the guarantees of calibrate, but keeps its rates. Calibrate again.")
    fitted = fit_head(fit.with_trained_rows(sample, state.memory.trained), labels, context)
    return fit.state_of(fitted, scorer.encoder, context, state)
