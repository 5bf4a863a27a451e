"""`predict`, `embed` and `drift`: the verbs that need no labels."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from natpn_head.basics.limits import share
from natpn_head.basics.notices import warn
from natpn_head.calibration.drift import MAX_DRIFT_ROWS, Drift, compare, signals_of
from natpn_head.data.rows import Scored, at_most, join_padded
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.groups import group_keys
from natpn_head.fitting.weaknesses import NO_THRESHOLD
from natpn_head.prediction import Prediction
from natpn_head.review.novelty import estimates
from natpn_head.state import FitState
from natpn_head.verbs.scorers import Scorer, latents

# Reading every weight costs as much as a few inputs, so fewer than this get only a spot check.
THOROUGH_FROM = 512
# Only calls this short pay for a packed copy of the weights, since only they gain from it.
FEW_INPUTS = 4


def predict(scorer: Scorer, inputs: Any, run: Pass) -> Prediction:
    """Scores the inputs' items, and puts them back into their inputs."""
    source = scorer.source(inputs)
    is_long = source.size is None or source.size >= THOROUGH_FROM
    scorer.check_weights(tolerates_stale=True, thorough=is_long)
    if not len(scorer.calibration.evidence) and scorer.has_only_names():
        warn(NO_THRESHOLD)
    if source.shuffled:
        warn("This DataLoader shuffles, so the predictions are not in its data set's order.")
    is_short = source.size is not None and source.size <= FEW_INPUTS
    with scorer.for_few_inputs() if is_short else nullcontext():
        return scorer.prediction(scorer.score(source, run), source.index)


def embed(encoder: Encoder, state: FitState | None, inputs: Any, run: Pass) -> Tensor:
    """The items' latents, put back into their inputs."""
    run = run if state is None else replace(run, layout=state.layout)
    parts, order = [], []
    for batch in encoder.batches(encoder.source(inputs, state.columns if state else None), run):
        parts.append(run.layout.spread(batch.items.latent.cpu(), batch.items, batch.inputs))
        order.append(batch.inputs.indices)
    if not parts:
        return torch.zeros(0, state.network.width if state else 0)
    return join_padded(parts)[torch.cat(order).argsort()]


def drift(scorer: Scorer, inputs: Any, groups: Any, level: float, run: Pass) -> Drift:
    """Tests a batch against the calibration rows, and estimates its unfamiliar share and accuracy."""
    scorer.check_weights(tolerates_stale=True)
    level = share("level", level)
    if not scorer.calibration.signal_widths:
        raise RuntimeError("drift has no rows to compare with. Call calibrate first.")
    source, calibration, sample = scorer.source(inputs), scorer.calibration, scorer.remembered()
    grouped = group_keys(source, groups, allows_missing=True)
    # The estimates take items to be independent, which the parts of an input are not.
    compares = sample is not None and sample.table.locations is None
    given, scores = scorer.study(source, run, *[latents] * compares)
    if not len(scores):
        raise ValueError("drift needs a batch of inputs, and there are none.")
    scores = replace(scores, groups=None if grouped is None else grouped[scores.owners])
    scores = scores.take(torch.isin(scores.owners, at_most(len(given), MAX_DRIFT_ROWS)))
    signals = signals_of(scorer.family, scores)
    found = compare(calibration.reference_signals(), signals, level, calibration.guaranteed)
    if scores.locations is not None:
        return found
    unfamiliar_share, accuracy = estimates(scorer.traffic(Scored(given, scores)), sample)
    return replace(found, unfamiliar_share=unfamiliar_share, accuracy=accuracy)
