"""What a kind of answer must do: read inputs, run the model, and judge what it said."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from natpn_head.adapter import Encoded
from natpn_head.data.answers import Answer
from natpn_head.data.rows import join_padded

# The tensors of a row that only tell it from other rows, or that the kind reads itself.
NOT_ARGUMENTS = ("digest", "answer", "size")


@dataclass(frozen=True)
class Answered:
    """An answer, the (4, W) views of its input, and `summarised` of it and then of its parts."""

    answer: Answer
    inputs: Tensor
    layers: Tensor
    scores: Tensor


@dataclass
class Kind(ABC):
    """A model, its processor and its settings. `max_length` is the user's limit in tokens, if any."""

    model: Any
    processor: Any
    settings: Mapping[str, Any]
    max_length: int | None

    name: ClassVar[str]
    # The settings that `generation=` may change.
    defaults: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    @abstractmethod
    def answers_with(cls, model: Any) -> bool:
        """Whether this model gives answers of this kind."""

    @classmethod
    def needs(cls, model: Any) -> str:
        """Which processor the model takes, as a key of `sources.PROCESSORS`."""
        return "text"

    @abstractmethod
    def encode(self, item: Any) -> Encoded: ...

    @abstractmethod
    def answer(self, rows: Sequence[Any]) -> list[Answered]:
        """Runs the model on rows of one `batch_key`."""

    @abstractmethod
    def expected(self, item: Any, reference: Any) -> Any:
        """A reference in the form that `judge` takes. Raises if it is of no form that it knows."""

    @abstractmethod
    def judge(self, answer: Answer, expected: Any) -> tuple[bool, list[bool]]:
        """Whether the answer is right, and whether each of its parts is."""

    def setting(self, name: str) -> Any:
        return self.settings.get(name, self.defaults.get(name))

    def check_settings(self) -> None:
        for name, value in self.settings.items():
            if name not in self.defaults:
                known = f"; it takes {list(self.defaults)}" * bool(self.defaults)
                raise ValueError(f"generation= has no setting {name!r} for {self.name}{known}.")
            if type(value) is not type(usual := self.defaults[name]):
                raise ValueError(f"generation= has {name}={value!r}. Give a value like {usual!r}.")

    def batch_key(self, row: Encoded) -> Any:
        """By default only rows of one shape share a batch, since padding may change an answer."""
        return [(name, x.shape) for name, x in row.tensors.items()]

    def is_one_object(self, value: Any) -> bool:
        """Whether a list, tuple or dict is one input, and not several."""
        return False

    def carries_answer(self, item: Any) -> bool:
        """Whether an input brings an answer that was made elsewhere."""
        return False

    def display(self, item: Any) -> Any:
        """A text or a picture that shows an input in a report."""
        return None

    def arguments(self, rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """The rows' tensors as a batch on the model's device, padded with zeros on the right."""
        names = [name for name in rows[0] if name not in NOT_ARGUMENTS]
        batch = {name: join_padded([row[name][None] for row in rows]) for name in names}
        return {
            name: x.to(self.model.device, self.model.dtype if x.is_floating_point() else None)
            for name, x in batch.items()
        }


def is_a(model: Any, ending: str) -> bool:
    """Whether the name of the model's class, or of one of its bases, ends so."""
    return any(kind.__name__.endswith(ending) for kind in type(model).__mro__)


def with_extras(scores: Tensor, *extras: Any) -> Tensor:
    """(K, S) scores, followed by further columns, each of one number or of K."""
    columns = [torch.as_tensor(x).to(scores).expand(len(scores)) for x in extras]
    return torch.cat([scores, torch.stack(columns, 1)], 1)
