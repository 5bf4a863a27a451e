"""`evaluate`: metrics on labelled rows, beside the baselines'."""

from dataclasses import replace
from functools import partial
from typing import Any

from natpn_head.basics.notices import warn
from natpn_head.encoding.batches import Pass
from natpn_head.evaluation import Evaluation
from natpn_head.evaluation.assess import assess
from natpn_head.verbs.scorers import Scorer


def evaluate(scorer: Scorer, inputs: Any, labels: Any, unfamiliar: Any, run: Pass) -> Evaluation:
    scorer.check_weights(tolerates_stale=True)
    if scorer.members == [scorer]:  # the baselines need the memory; say so before the slow work
        scorer.members[0].state.memory.sample("evaluate")
    source, run = scorer.source(inputs), replace(run, keyed=True)
    if source.shuffled and labels is None:
        source.make_indexable()
    if not source.count() or not source.has_known_labels(labels, scorer.labels):
        raise ValueError("evaluate needs at least one input, and a label for each.")
    scores = scorer.score(source, run, labelled=True, latents=True)
    if seen := scorer.overlap(scores):
        warn(f"{seen} of these {len(scores)} rows were also in fit; that flatters the figures.")
    others = None
    if unfamiliar is not None:
        others = scorer.score(scorer.source(unfamiliar), run, latents=True)
        if not len(others):
            raise ValueError("unfamiliar is empty. Pass some inputs, or leave it out.")
    display = partial(scorer.members[0].encoder.display, source)
    return assess(scorer.prediction, scores, others, scorer.compare(scores, others), display)
