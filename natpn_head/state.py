"""Everything that fitting gives. No verb changes a state: each returns a new one."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.basics.precision import full_products
from natpn_head.calibration import Calibration
from natpn_head.data.rows import Reading, Scores, statistics_of
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.fingerprint import Watch
from natpn_head.fitting.memory import Memory
from natpn_head.labels import Labels
from natpn_head.network import PosteriorNetwork, ShiftSignal


class FitState(Part):
    """A module, so that it follows `.to()` and shows in `state_dict`, but a frozen one.

    Only its weights and the backbone's can still change, in a user's own loop. `watches` notice.
    """

    sketching: Tensor

    def __init__(
        self,
        labels: Labels,
        network: PosteriorNetwork,
        shift: ShiftSignal | None,
        calibration: Calibration,
        sketching: Tensor,
        memory: Memory,
        columns: list[str] | None = None,
        is_tuned: bool = False,
        was_saved_stale: bool = False,
        watches: tuple[Watch, ...] = (),
    ) -> None:
        super().__init__()
        self.labels, self.network, self.shift = labels, network, shift
        self.calibration, self.memory = calibration, memory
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
        """On the encoder's device, and taking its present weights and ours as the fitted ones."""
        with torch.inference_mode(False):
            self.to(encoder.device, encoder.dtype)
        return self.replace(watches=(Watch(self._weights()), Watch(encoder.weights())))

    def backbone_changed(self, encoder: Encoder, thorough: bool = True) -> bool:
        return encoder.has_changed(self.watches[1], thorough)

    def latents_moved(self, encoder: Encoder, thorough: bool = True) -> bool:
        """Whether the remembered latents may no longer be what the backbone gives."""
        return self.backbone_changed(encoder, thorough) or (self.was_saved_stale and self.is_tuned)

    def head_changed(self, thorough: bool = True) -> bool:
        changed = self.watches[0].has_changed(self.network, self._weights, thorough)
        return changed or self.was_saved_stale

    def score(self, reading: Reading, with_votes: bool = True) -> Scores:
        # An exporter cannot trace a lock, and its graph is in float32 anyway.
        with (
            nullcontext() if torch.compiler.is_compiling() else full_products(reading.latent.device)
        ):
            scores = self.network.score(reading, with_votes)
            shift = None if self.shift is None else self.shift(statistics_of(reading))
            return replace(scores, shift=shift)

    def _weights(self) -> dict[str, Tensor]:
        return dict(self.network.named_parameters())
