"""`evaluate`: metrics on labelled rows, beside the baselines'."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from natpn_head.basics.notices import listed, warn
from natpn_head.data.rows import Scores
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.evaluation import Evaluation
from natpn_head.evaluation.alarms import assess_alarms
from natpn_head.evaluation.assess import assess
from natpn_head.evaluation.findings import UNFAMILIAR, Findings, findings_of
from natpn_head.labels import ClassLabels
from natpn_head.review.suspects import audit_of
from natpn_head.review.traffic import Traffic
from natpn_head.verbs.scorers import OneScorer, Scorer


def evaluate(scorer: Scorer, inputs: Any, labels: Any, unfamiliar: Any, run: Pass) -> Evaluation:
    scorer.check_weights(tolerates_stale=True)
    if scorer.members == [scorer]:  # the baselines need the memory; say so before the slow work
        scorer.members[0].state.memory.sample("evaluate")
    source, run = scorer.source(inputs), replace(run, keyed=True)
    if source.shuffled and labels is None:
        source.make_indexable()
    is_known = _known_rows(scorer, source, labels)
    sources = [source] if unfamiliar is None else [source, scorer.source(unfamiliar)]
    parts = [scorer.score(each, run, each is source, latents=True, layers=True) for each in sources]
    if not len(parts[-1]):
        raise ValueError("unfamiliar is empty. Pass some inputs, or leave it out.")
    scores = parts[0].take(is_known)
    if seen := scorer.overlap(scores):
        warn(f"{seen} of these {len(scores)} rows were also in fit; that flatters the figures.")
    strays = [part for part in (parts[0].take(~is_known), *parts[1:]) if len(part)]
    others = Scores.join(strays) if strays else None
    display = partial(_display, scorer, sources)
    findings = _findings(scorer, parts, is_known, display)
    comparison, places = scorer.compare(scores, others), is_known.nonzero()[:, 0]
    if not scorer.labels.has_targets:
        return assess_alarms(scorer.prediction, scores, others, comparison, display, findings)
    return assess(scorer.prediction, scores, others, comparison, display, places, findings)


def _known_rows(scorer: Scorer, source: Source, labels: Any) -> Tensor:
    """A mask of the rows whose class the head has. The others get a stand-in for their label."""
    known = scorer.labels
    rows = source.find_labels(labels, known, learns=False) if source.count() else None
    if source.count() and not known.has_targets:
        return torch.ones(source.count(), dtype=torch.bool)
    if not rows:
        raise ValueError(
            f"evaluate needs at least one input{', and a label for each' * known.has_targets}."
        )
    is_known = [True] * len(rows)
    if isinstance(known, ClassLabels) and scorer.family.strata and not known.per_position:
        is_known = known.knows(rows)
    # With no known label at all, they are more likely spelt in another way.
    if all(is_known) or not any(is_known):
        known.check_known(rows)
        return torch.tensor(is_known)
    new = list(dict.fromkeys(str(x) for x, has in zip(rows, is_known, strict=True) if not has))
    warn(
        f"The head does not know the labels {listed(new)}, so their {is_known.count(False)} rows "
        "count as unfamiliar inputs."
    )
    source.labels = [x if has else known.classes[0] for x, has in zip(rows, is_known, strict=True)]
    return torch.tensor(is_known)


def _display(scorer: Scorer, sources: list[Source], rows: list[int]) -> list[Any]:
    """The sources' rows are numbered one after the other."""
    shown: dict[int, Any] = {}
    start = 0
    for source in sources:
        own = [row for row in rows if start <= row < start + source.count()]
        # A loader that shuffles would give other inputs now.
        if own and not source.shuffled:
            found = scorer.members[0].encoder.display(source, [row - start for row in own])
            shown |= zip(own, found, strict=True)
        start += source.count()
    return [shown.get(row) for row in rows]


def _findings(
    scorer: Scorer, parts: list[Scores], is_known: Tensor, display: Callable[[list[int]], list[Any]]
) -> Findings:
    if scorer.labels.per_position:
        return Findings()
    first, traffic = scorer.members[0], Traffic(scorer.prediction(Scores.join(parts)))
    sample = None if first.state.latents_moved(first.encoder) else first.state.memory.kept
    classes, targets = torch.full((len(traffic),), UNFAMILIAR), parts[0].targets
    assert targets is not None
    classes[is_known.nonzero()[:, 0]] = targets[is_known] if scorer.family.strata else 0
    findings = findings_of(traffic, classes, sample, display)
    if sample is not None and isinstance(scorer, OneScorer):
        family, context = scorer.family.on_cpu(), scorer.context()
        findings.audit = partial(audit_of, sample, scorer.labels, family, context)
    return findings
