"""`predict`, `embed` and `drift`: the verbs that need no labels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from natpn_head.basics.limits import share
from natpn_head.basics.notices import warn
from natpn_head.calibration.drift import MAX_DRIFT_ROWS, Drift, compare, signals_of
from natpn_head.data.rows import at_most, join_padded
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.groups import group_keys
from natpn_head.prediction import Prediction
from natpn_head.review.novelty import estimates
from natpn_head.review.traffic import Traffic
from natpn_head.state import FitState
from natpn_head.verbs.scorers import Scorer

# Reading every weight costs as much as a few inputs, so fewer than this get only a glance at them.
THOROUGH_FROM = 512


def predict(scorer: Scorer, inputs: Any, run: Pass) -> Prediction:
    source = scorer.source(inputs)
    is_long = source.size is None or source.size >= THOROUGH_FROM
    scorer.check_weights(tolerates_stale=True, thorough=is_long)
    if source.shuffled:
        warn("This DataLoader shuffles, so the predictions are not in its data set's order.")
    return scorer.prediction(scorer.score(source, run), source.index)


def embed(encoder: Encoder, state: FitState | None, inputs: Any, run: Pass) -> Tensor:
    if state is not None:
        run = replace(run, per_position=state.labels.per_position)
    parts, order = [], []
    for batch in encoder.batches(encoder.source(inputs, state.columns if state else None), run):
        latent, mask = batch.reading.latent, batch.reading.mask
        parts.append((latent if mask is None else latent * mask[..., None]).cpu())
        order += batch.indices
    if not parts:
        return torch.zeros(0, state.network.width if state else 0)
    return join_padded(parts)[torch.tensor(order).argsort()]


def drift(scorer: Scorer, inputs: Any, groups: Any, level: float, run: Pass) -> Drift:
    scorer.check_weights(tolerates_stale=True)
    level = share("level", level)
    if not scorer.calibration.signal_widths:
        raise RuntimeError("drift has no rows to compare with. Call calibrate first.")
    is_whole = not scorer.labels.per_position
    source, calibration = scorer.source(inputs), scorer.calibration
    grouped = group_keys(source, groups, allows_missing=True)
    scores = scorer.score(source, replace(run, keyed=True), latents=is_whole)
    if not len(scores):
        raise ValueError("drift needs a batch of inputs, and there are none.")
    scores = replace(scores, groups=grouped).take(at_most(len(scores), MAX_DRIFT_ROWS))
    signals = signals_of(scorer.family, scores)
    found = compare(calibration.reference_signals(), signals, level, calibration.guaranteed)
    if not is_whole:
        return found
    first = scorer.members[0]
    sample = None if first.state.latents_moved(first.encoder) else first.state.memory.kept
    unfamiliar_share, accuracy = estimates(Traffic(scorer.prediction(scores)), sample)
    return replace(found, unfamiliar_share=unfamiliar_share, accuracy=accuracy)
