"""A model's state, as a head on the latent alone would have it."""

from dataclasses import replace
from typing import Any

from natpn_head.data.rows import STATISTICS
from natpn_head.encoding.encoder import Encoder
from natpn_head.fitting.fit import fit_head
from natpn_head.state import FitState
from natpn_head.verbs.fit import state_of
from natpn_head.verbs.scorers import OneScorer


def head_alone(scorer: OneScorer, encoder: Encoder) -> FitState:
    """The state without what only the backbone gives. If it read earlier layers, it is fitted again."""
    state, calibration, memory = scorer.state, scorer.calibration, scorer.state.memory
    if scorer.encoder.keeps_classifier:
        raise ValueError("A kept classifier is part of the backbone, so no head can stand alone.")
    if (kept := memory.kept) is not None:
        unread: dict[str, Any] = dict.fromkeys(["layers", *STATISTICS.values()])
        strays = kept.strays and replace(kept.strays, layers=None)
        kept = replace(kept, table=replace(kept.table, **unread), strays=strays, patches=None)
        memory = replace(memory, kept=kept)
    if state.network.reads_layers() or state.network.reads_patches():
        scorer.check_weights()
        fitted = fit_head(memory.sample("head"), state.labels, context := scorer.context())
        return state_of(fitted, encoder, context, state, columns=None, is_tuned=False)
    widths = [(name, width) for name, width in calibration.signal_widths if name not in STATISTICS]
    calibration = calibration.replace(
        signals=calibration.signals[..., : sum(width for _, width in widths)],
        signal_widths=widths,
        guaranteed=scorer.guarantees() is not None and state.shift is None,
        precision=None,
    )
    state = state.replace(shift=None, calibration=calibration, memory=memory, columns=None)
    return state.replace(is_tuned=False, was_saved_stale=scorer.is_stale()).bound_to(encoder)
