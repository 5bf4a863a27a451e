"""The labels of task="anomaly": there are none, since every row is a good example."""

from typing import Any, Self

import torch
from torch import Tensor

from natpn_head.labels.base import Label, Labels, Where, in_row

NO_LABELS = (
    'task="anomaly" takes no labels, since every input is a good example. Leave them out, and '
    "give bad examples as unfamiliar=."
)


class NoLabels(Labels):
    """Every row's target is 0, and users never see it."""

    def adopt(self, names: list[Label], rows: list[Any] | None) -> Self:
        raise ValueError(NO_LABELS)

    def decode(self, values: Tensor) -> Any:
        return [None] * len(values)

    def learn(self, values: list[Any], where: Where = in_row) -> Self:
        return self

    def encode(self, values: list[Any], where: Where = in_row) -> Tensor:
        return torch.zeros(len(values), dtype=torch.long)
