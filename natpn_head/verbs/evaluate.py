"""`evaluate`: metrics on labelled rows, beside the baselines'."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from natpn_head.basics.notices import listed, warn
from natpn_head.data.answers import OWN_LOG_ODDS
from natpn_head.data.rows import Batch, Scores
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.evaluation import Evaluation
from natpn_head.evaluation.alarms import assess_alarms
from natpn_head.evaluation.answers import assess_answers
from natpn_head.evaluation.assess import assess
from natpn_head.evaluation.findings import UNFAMILIAR, Display, Findings, findings_of
from natpn_head.review.suspects import audit_of
from natpn_head.review.traffic import Traffic
from natpn_head.verbs.scorers import OneScorer, Scorer, latents

# The tasks that bring an assessment of their own.
TASK_ASSESSMENTS = {"anomaly": assess_alarms, "answers": assess_answers}


def evaluate(scorer: Scorer, inputs: Any, labels: Any, unfamiliar: Any, run: Pass) -> Evaluation:
    """Scores labelled and unfamiliar inputs, and measures the head on them beside the baselines."""
    scorer.check_weights(tolerates_stale=True)
    if scorer.members == [scorer]:  # the baselines need the memory; say so before the slow work
        scorer.members[0].state.memory.sample("evaluate")
    source = scorer.source(inputs)
    if source.shuffled and labels is None:
        source.make_indexable()
    is_known = _known_inputs(scorer, source, labels)
    sources = [source] if unfamiliar is None else [source, scorer.source(unfamiliar)]
    first = scorer.study(source, run, latents, _layers, scorer.targets(source))
    assert first.inputs.keys is not None
    if seen := scorer.overlap(first.inputs.keys[is_known]):
        warn(
            f"{seen} of these {int(is_known.sum())} rows were also in fit; that flatters the figures."
        )
    familiar = scorer.traffic(first).take(is_known[first.items.owners])
    if unfamiliar is not None:
        if not len((later := scorer.study(sources[1], run, latents, _layers)).inputs):
            raise ValueError("unfamiliar is empty. Pass some inputs, or leave it out.")
        first = first.followed_by(later)
    traffic, display = scorer.traffic(first), partial(_display, scorer, sources)
    is_familiar = torch.isin(traffic.scores.owners, is_known.nonzero())
    others = None if is_familiar.all() else traffic.take(~is_familiar)
    comparison = scorer.compare(familiar.scores, None if others is None else others.scores)
    findings = _findings(scorer, traffic, is_familiar, familiar.scores, display)
    assessment = TASK_ASSESSMENTS.get(scorer.family.task, assess)
    return assessment(familiar, others, comparison, display, findings)


def _layers(batch: Batch) -> dict[str, Any]:
    """What the baselines read: the earlier layers, and a model's own log odds of its answers."""
    own = batch.items.own_scores
    log_odds = None if own is None else own[..., OWN_LOG_ODDS]
    return {"layers": batch.items.layers, "own_log_odds": log_odds}


def _known_inputs(scorer: Scorer, source: Source, labels: Any) -> Tensor:
    """A mask of the inputs whose class the head has. The others get a stand-in for their label."""
    known, layout = scorer.labels, scorer.layout
    if not source.count():
        raise ValueError("evaluate needs at least one input.")
    if not (rows := layout.find_labels(source, labels, known, learns=False)):
        raise ValueError("evaluate needs at least one input, and a label for each.")
    is_known = layout.classes_of_inputs(known, rows) >= 0
    # With no known label at all, they are more likely spelt in another way.
    if is_known.all() or not is_known.any():
        known.encode(*layout.item_labels(known, rows))
        return is_known
    new = [str(x) for x, has in zip(rows, is_known, strict=True) if not has]
    warn(
        f"The head does not know the labels {listed(list(dict.fromkeys(new)))}, so their "
        f"{len(new)} rows count as unfamiliar inputs."
    )
    source.labels = [x if has else known.classes[0] for x, has in zip(rows, is_known, strict=True)]
    return is_known


def _display(scorer: Scorer, sources: list[Source], rows: list[int]) -> list[Any]:
    """The text or picture of each of these inputs, which are numbered through all the sources."""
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
    scorer: Scorer, traffic: Traffic, is_familiar: Tensor, familiar: Scores, display: Display
) -> Findings:
    """The report's confused pairs, new groups and suspect rows, which show whole inputs."""
    if familiar.locations is not None or familiar.targets is None:
        return Findings()
    sample, classes = scorer.remembered(), torch.full((len(traffic),), UNFAMILIAR)
    classes[is_familiar] = familiar.targets if scorer.family.strata else 0
    findings = findings_of(traffic, classes, sample, display)
    if sample is not None and isinstance(scorer, OneScorer):
        family, context = scorer.family.on_cpu(), scorer.context()
        findings.audit = partial(audit_of, sample, scorer.labels, family, context)
    return findings
