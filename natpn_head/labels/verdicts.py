"""The labels of task="answers": whether an answer is right, once its reference was judged."""

from typing import Any, Self

import torch
from torch import Tensor

from natpn_head.labels.base import Label, Labels, Where, in_row


class Verdicts(Labels):
    """True for a right answer. Without any, a head keeps the model's own probability."""

    are_optional = True

    def adopt(self, names: list[Label], rows: list[Any] | None) -> Self:
        return self

    def decode(self, values: Tensor) -> Any:
        return values.tolist()

    def learn(self, values: list[Any], where: Where = in_row) -> Self:
        return self

    def encode(self, values: list[Any], where: Where = in_row) -> Tensor:
        for place, value in enumerate(values):
            if not isinstance(value, int | float) or value not in (0, 1):
                raise ValueError(
                    f"The label of {where(place)} is {value!r:.60}. Give True or False here; to have "
                    "an answer judged again, pass its input and reference to update."
                )
        return torch.tensor(values, dtype=torch.bool)
