"""`update` and `remove_labels`: a new fit on the remembered rows, changed."""

from dataclasses import replace
from typing import Any

import torch

from natpn_head.basics.notices import listed, warn
from natpn_head.encoding.batches import Pass
from natpn_head.families.no_target import no_target
from natpn_head.fitting.collect import collect
from natpn_head.fitting.fit import fit_head
from natpn_head.fitting.row_ids import RowIds
from natpn_head.fitting.sample import Sample
from natpn_head.fitting.strays import with_strays
from natpn_head.labels import ClassLabels, Labels, as_rows
from natpn_head.labels.names import Naming
from natpn_head.state import FitState
from natpn_head.verbs.fit import grown, job_of, labels_to_learn, pinning, state_of, stray_source
from natpn_head.verbs.scorers import OneScorer


def update(
    scorer: OneScorer, inputs: Any, labels: Any, groups: Any, ids: Any, unfamiliar: Any, run: Pass
) -> FitState:
    encoder, sample, source = scorer.encoder, remembered(scorer, "update"), scorer.source(inputs)
    known, context = scorer.labels, scorer.context()
    strays = stray_source(encoder, context, known, unfamiliar, scorer.state.columns)
    if source.count() or strays is None:
        rows = labels_to_learn(source, labels, known, encoder.keeps_classifier)
        known = grown(replace(known, names=source.label_names), rows)
        job = job_of(encoder, context, source, known, rows is not None, groups, run)
        job = replace(job, ids=RowIds.of(source, inputs, ids, sample))
        sample = sample.with_more_classes(len(known.classes) - len(scorer.labels.classes))
        sample = collect(job, encoder.batches(source, job.run), sample)
    return refit(scorer, with_strays(sample, encoder, strays, run), known, run.progress)


def remove_labels(scorer: OneScorer, labels: Any) -> FitState:
    known = scorer.labels
    if not known.has_targets:
        no_target("remove_labels")
    if not isinstance(known, ClassLabels) or scorer.encoder.keeps_classifier:
        raise ValueError(
            "Only classes that the head learnt can be removed, not real targets or those of "
            "a kept classifier. Attach without keep_classifier, and fit the classes you want."
        )
    given = as_rows(list(labels) if isinstance(labels, set) else labels)
    removed = set(map(known.index_of, map(Naming(None, known, learns=False).label, given)))
    kept = [index for index in range(len(known.classes)) if index not in removed]
    known.only(kept).check_fittable()
    sample = remembered(scorer, "remove_labels").keeping(torch.tensor(kept))
    sample = replace(sample, seen=sample.seen if sample.spill else sample.table.keys.unique())
    return refit(scorer, sample, known.only(kept))


def remembered(scorer: OneScorer, verb: str) -> Sample:
    """The rows to fit again on. It refuses if a fit on them would lose what the head knows."""
    scorer.check_weights()
    sample = scorer.state.memory.sample(verb)
    lost = sample.strata[sample.table.labelled].bincount(minlength=max(sample.classes, 1)) == 0
    if lost.any() and not scorer.encoder.keeps_classifier:
        names = scorer.labels.only(lost.nonzero()[: sample.classes, 0].tolist()).classes
        raise RuntimeError(
            f"The last refresh had no labelled rows{f' of {listed(names)}' * bool(names)}, so "
            f"{verb} would lose what the head knows. Call refresh with labelled rows of every kind."
        )
    return sample


def refit(scorer: OneScorer, sample: Sample, labels: Labels, progress: bool = False) -> FitState:
    """The state that a fit on these rows gives. Classes that have no row left are dropped."""
    state, context = scorer.state, scorer.context(progress)
    if sample.classes and not scorer.encoder.keeps_classifier:
        has_rows = sample.strata.bincount(minlength=sample.classes) > 0
        if gone := labels.only((~has_rows).nonzero()[:, 0].tolist()).classes:
            kept = has_rows.nonzero()[:, 0]
            sample, labels = sample.keeping(kept), grown(labels.only(kept.tolist()), None)
            warn(f"No row has the label {listed(gone)} any more, so the head forgets it.")
    if state.calibration.guaranteed:
        warn("This voids the guarantees of calibrate, but keeps its rates. Calibrate again.")
    trained = state.memory.trained
    fitted = fit_head(pinning(sample, trained), labels, context)
    return state_of(fitted, scorer.encoder, context, trained, state.columns, state.is_tuned, state)
