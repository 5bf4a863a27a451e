"""Everything that fitting gives. No verb changes a state: each returns a new one."""

from dataclasses import replace
from enum import IntEnum
from typing import Any, Self

import torch
from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.basics.precision import full_products
from natpn_head.calibration import Calibration
from natpn_head.calibration.cascade import Cascade, settled
from natpn_head.data.rows import Outputs, Reading, statistics_of
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.fingerprint import Watch
from natpn_head.fitting.gathering.memory import Memory
from natpn_head.labels import Labels
from natpn_head.layouts import Layout
from natpn_head.network import PosteriorNetwork, ShiftSignal


class Staleness(IntEnum):
    """How far the weights have moved since the fit. Each level includes those before it."""

    FRESH = 0
    # The head was trained, so its density and thresholds are out of date.
    HEAD_TRAINED = 1
    # The backbone was trained, so the remembered latents are out of date too.
    BACKBONE_TRAINED = 2
    # The backbone has other weights, though it was never unfrozen.
    OTHER_BACKBONE = 3

    @property
    def latents_moved(self) -> bool:
        return self >= Staleness.BACKBONE_TRAINED


class FitState(Part):
    """All that a fit gives, frozen. As a module, it follows `.to()` and shows in `state_dict`.

    Only its weights and the backbone's can still change, in a user's own loop. `watches` notice.
    """

    sketching: Tensor

    def __init__(
        self,
        labels: Labels,
        layout: Layout,
        network: PosteriorNetwork,
        shift: ShiftSignal | None,
        calibration: Calibration,
        sketching: Tensor,
        memory: Memory,
        columns: list[str] | None = None,
        is_tuned: bool = False,
        was_saved_stale: bool = False,
        cascade: Cascade | None = None,
        watches: tuple[Watch, ...] = (),
    ) -> None:
        super().__init__()
        self.labels, self.layout, self.network, self.shift = labels, layout, network, shift
        self.calibration, self.memory, self.cascade = calibration, memory, cascade
        self.keep(sketching=sketching)
        self.columns = columns  # of the frame that it was fitted on
        self.is_tuned = is_tuned  # whether the backbone has been trained since it was attached
        self.was_saved_stale = was_saved_stale
        self.watches = watches  # of the network and of the backbone

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "watches") and name != "training" and name in self.arguments():
            raise AttributeError(f"A state is frozen; use replace({name}=...).")
        super().__setattr__(name, value)

    def bound_to(self, encoder: Encoder) -> Self:
        """The state on the encoder's device, which takes the present weights as the fitted ones."""
        with torch.inference_mode(False):
            self.to(encoder.device, encoder.dtype)
        return self.replace(watches=(Watch(self._weights()), Watch(encoder.weights())))

    def staleness(self, encoder: Encoder, thorough: bool = True) -> Staleness:
        """Compares the weights with the fitted ones: all of them if `thorough`, else a few."""
        if encoder.has_changed(self.watches[1], thorough):
            return Staleness.BACKBONE_TRAINED if encoder.unfreezer else Staleness.OTHER_BACKBONE
        if self.was_saved_stale:
            return Staleness.BACKBONE_TRAINED if self.is_tuned else Staleness.HEAD_TRAINED
        changed = self.watches[0].has_changed(self.network, self._weights, thorough)
        return Staleness.HEAD_TRAINED if changed else Staleness.FRESH

    def score(self, reading: Reading, with_votes: bool = True) -> Outputs:
        """The whole head's outputs for a reading, with the shift signal's score."""
        with full_products(reading.latent.device):
            scores = self.network.score(reading, with_votes)
            shift = None if self.shift is None else self.shift(statistics_of(reading))
            return replace(scores, shift=shift)

    def answer(self, reading: Reading) -> Outputs:
        """`score`, with an exit's answer for each row that would have left there."""
        return self.with_early_answers(self.score(reading), reading)

    def with_early_answers(self, whole: Outputs, reading: Reading) -> Outputs:
        """The whole head's outputs, replaced where a row of the reading would have left early."""
        if self.cascade is None or reading.layers is None:
            return whole
        with full_products(reading.latent.device):
            first = self.cascade.first_answers(whole, reading.layers)
            return settled(first, whole, self.network.family, self.calibration)

    def _weights(self) -> dict[str, Tensor]:
        return dict(self.network.named_parameters())
