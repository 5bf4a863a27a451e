"""Scored items, as the review methods and `evaluate` look at them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_head.calibration import Calibration
from natpn_head.data.rows import Arranged, Inputs, Scores, item_keys
from natpn_head.families import Family
from natpn_head.labels import Labels
from natpn_head.layouts.base import plain_locations
from natpn_head.network import NO_EVIDENCE
from natpn_head.prediction import Prediction


@dataclass(frozen=True)
class Traffic:
    """Items' scores, the inputs that own them, and the head's parts that give the scores a meaning."""

    scores: Scores
    inputs: Inputs
    labels: Labels
    family: Family
    calibration: Calibration

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, index: Any) -> "Traffic":
        return replace(self, scores=self.scores.take(index))

    @cached_property
    def prediction(self) -> Prediction:
        """What `predict` would give if each item were an input."""
        own = self.inputs.take(self.scores.owners)
        rows = Arranged(**self.scores.outputs(), truncated=own.truncated, placements=own.placements)
        return Prediction(rows, self.labels, self.family, self.calibration)

    @property
    def values(self) -> list[Any]:
        if self.scores.answers is not None:
            return list(self.prediction.value)
        return plain_values(self.labels, self.scores.value)

    @property
    def locations(self) -> list[Any]:
        return plain_locations(self.scores.locations, len(self))

    @property
    def readable(self) -> Tensor:
        """A mask of the items whose latents are finite."""
        return self.scores.log_evidence > NO_EVIDENCE / 2

    @property
    def latent(self) -> Tensor:
        """(N, D), with zeros for the items that are not `readable`."""
        return torch.where(self.readable[:, None], self.scores.reading().latent.float(), 0.0)

    @property
    def keys(self) -> Tensor:
        """The hash of each item's input."""
        assert self.scores.keys is not None
        return self.scores.keys

    @property
    def strata(self) -> Tensor:
        """The predicted classes; all 0 where items do not have one class each."""
        return self.scores.value if self.family.strata else torch.zeros_like(self.keys)

    def has_decision(self, name: str) -> Tensor:
        return torch.from_numpy(np.array(self.prediction.decision, dtype=str) == name)

    def distinct(self) -> tuple[Tensor, Tensor]:
        """The index of the first of each set of copies, and every item's place among those."""
        keys = item_keys(self.keys, self.scores.locations).numpy()
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        order = first.argsort()
        return torch.from_numpy(first[order]), torch.from_numpy(order.argsort()[inverse])


def plain_values(labels: Labels, values: Tensor) -> list[Any]:
    """Targets or predictions, as the user's own labels or as Python numbers."""
    decoded = labels.decode(values)
    return list(decoded.tolist() if isinstance(decoded, Tensor) else decoded)
