"""Scored inputs, as the review verbs look at them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_head.labels import Labels
from natpn_head.network import NO_EVIDENCE
from natpn_head.prediction import Prediction


@dataclass(frozen=True)
class Traffic:
    """A prediction of whole inputs, whose scores kept their latents and keys."""

    prediction: Prediction

    def __len__(self) -> int:
        return len(self.prediction)

    def take(self, index: Tensor) -> "Traffic":
        return Traffic(self.prediction[index])

    @property
    def readable(self) -> Tensor:
        return self.prediction.log_evidence > NO_EVIDENCE / 2

    @property
    def latent(self) -> Tensor:
        """(N, D), with zeros for the rows that are not `readable`."""
        latent = self.prediction._scores.reading().latent
        return torch.where(self.readable[:, None], latent.float(), 0.0)

    @property
    def keys(self) -> Tensor:
        keys = self.prediction._scores.keys
        assert keys is not None
        return keys

    @property
    def strata(self) -> Tensor:
        """The predicted classes; all 0 where rows do not have one class each."""
        has_one = self.prediction._family.strata
        return self.prediction._scores.value if has_one else torch.zeros_like(self.keys)

    @property
    def is_unfamiliar(self) -> Tensor:
        return torch.from_numpy(np.array(self.prediction.decision, dtype=str) == "unfamiliar")

    def distinct(self) -> tuple[Tensor, Tensor]:
        """The first of each set of copies, and every row's place among those."""
        _, first, inverse = np.unique(self.keys.numpy(), return_index=True, return_inverse=True)
        order = first.argsort()
        return torch.from_numpy(first[order]), torch.from_numpy(order.argsort()[inverse])


def plain_values(labels: Labels, values: Tensor) -> list[Any]:
    """Targets or predictions, as the user's own labels or as Python numbers."""
    decoded = labels.decode(values)
    return list(decoded.tolist() if isinstance(decoded, Tensor) else decoded)
