"""A model's state, as a head on the latent alone would have it."""

from dataclasses import replace

from natpn_head.encoding.encoder import Encoder
from natpn_head.state import FitState
from natpn_head.verbs.scorers import OneScorer


def head_alone(scorer: OneScorer, encoder: Encoder) -> FitState:
    state, calibration = scorer.state, scorer.calibration
    if scorer.encoder.keeps_classifier:
        raise ValueError("A kept classifier is part of the backbone, so no head can stand alone.")
    memory = state.memory
    if state.shift is not None:
        # Features have no statistics to shift, so the decisions are not the calibrated ones.
        widths = calibration.signal_widths[
            : len(calibration.signal_widths) - len(state.shift.names)
        ]
        signals = calibration.signals[..., : sum(width for _, width in widths)]
        calibration = calibration.replace(signals=signals, signal_widths=widths, guaranteed=False)
    if memory.kept is not None:
        table = replace(memory.kept.table, input_statistics=None, early_statistics=None)
        memory = replace(memory, kept=replace(memory.kept, table=table))
    state = state.replace(shift=None, calibration=calibration, memory=memory, columns=None)
    return state.replace(is_tuned=False, was_saved_stale=scorer.is_stale()).bound_to(encoder)
