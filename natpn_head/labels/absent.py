"""The labels of task="anomaly": there are none, since every row is a good example."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from natpn_head.basics.notices import listed, warn
from natpn_head.labels.base import Label, Labels, Where, is_missing

NO_LABELS = (
    'task="anomaly" takes no labels, since every input is a good example. Leave them out, and '
    "give bad examples as unfamiliar=."
)


class NoLabels(Labels):
    """Every row's target is 0, and users never see it."""

    has_targets = False

    def check_fittable(self) -> None:
        if self.per_position:
            raise ValueError(
                'task="anomaly" judges whole inputs, so it takes neither pooling="none" nor features '
                "with positions. Pool them; for a map of a picture, attach the backbone as it is."
            )

    def looks_per_position(self, rows: list[Any]) -> bool:
        return False

    def adopt(self, names: list[Label], rows: list[Any] | None) -> Self:
        raise ValueError(NO_LABELS)

    def decode(self, values: Tensor) -> Any:
        return [None] * len(values)

    def _learn(self, values: list[Any], where: Where) -> Self:
        return self

    def _encode(self, values: list[Any], where: Where) -> Tensor:
        return torch.zeros(len(values), dtype=torch.long)


def check_all_good(labels: list[Any], were_passed: bool) -> None:
    """One label for all rows says nothing. Several may mean that bad examples are among them."""
    kinds = list({repr(x): x for x in labels if not is_missing(x)}.values())
    if were_passed and (len(kinds) > 1 or any(np.ndim(x) for x in kinds)):
        raise ValueError(NO_LABELS)
    if len(kinds) > 1:
        warn(
            f'These inputs carry the labels {listed(kinds, 3)}, and task="anomaly" takes them all '
            "to be good. Leave out any bad ones."
        )
