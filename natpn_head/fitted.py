"""Everything that `predict` needs. Verbs build a new one aside, and swap it in at the end."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from natpn_head.calibration import Calibration
from natpn_head.families import FAMILIES
from natpn_head.labels import Labels
from natpn_head.network import PosteriorNetwork
from natpn_head.part import Part
from natpn_head.rows import Reading, Scores, mean_over_positions
from natpn_head.shift import ShiftSignal


class FittedHead(Part):
    # A random projection of the latent, which `drift` watches.
    sketching: Tensor

    def __init__(
        self,
        labels: Labels,
        network: PosteriorNetwork,
        shift: ShiftSignal | None,
        calibration: Calibration,
    ) -> None:
        super().__init__()
        self.labels, self.network, self.shift, self.calibration = (
            labels,
            network,
            shift,
            calibration,
        )
        self.declare("sketching")

    def settings(self) -> dict[str, Any]:
        return {
            "labels": self.labels.settings(),
            "network": self.network.settings(),
            "shift": self.shift and self.shift.settings(),
            "calibration": self.calibration.settings(),
        }

    @classmethod
    def build(cls, settings: dict[str, Any]) -> Self:
        family = FAMILIES[settings["network"]["family"]["name"]]
        return cls(
            family.labels(**settings["labels"]),
            PosteriorNetwork.build(settings["network"]),
            settings["shift"] and ShiftSignal(**settings["shift"]),
            Calibration(**settings["calibration"]),
        )

    def score(self, reading: Reading) -> Scores:
        with torch.autocast(reading.latent.device.type, enabled=False):
            estimate, log_evidence = self.network(reading.latent, reading.logits)
            return Scores(
                estimate=estimate,
                log_evidence=log_evidence,
                value=self.network.value(estimate, log_evidence, reading.logits),
                shift=None if self.shift is None else self.shift(reading.statistics()),
                mask=reading.mask,
            )

    def score_nothing(self, has_logits: bool) -> Scores:
        """Scores of no rows, in the shapes that rows would have."""
        rows, like = (0, 1) if self.labels.per_position else (0,), self.sketching
        logits = like.new_zeros(*rows, self.network.family.stages[0]) if has_logits else None
        estimate, log_evidence = self.network(like.new_zeros(*rows, self.network.width), logits)
        value = self.network.value(estimate, log_evidence, logits)
        return Scores(estimate=estimate, log_evidence=log_evidence, value=value).map(Tensor.cpu)

    def with_signals(self, scores: Scores, reading: Reading) -> Scores:
        """Adds what `drift` compares, one row per input."""
        latent = reading.latent.to(self.sketching.dtype).nan_to_num(0, 0, 0)
        if reading.mask is not None:
            latent = mean_over_positions(latent, reading.mask)
        return replace(
            scores,
            sketch=latent @ self.sketching,
            input_statistics=reading.input_statistics,
            early_statistics=reading.early_statistics,
        )
