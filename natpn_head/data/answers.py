"""A model's own answers, which travel beside the tensors as rows of bytes."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

# Columns of `Reading.own_scores`: the log odds that the model itself gives an answer, and a number
# that is positive unless the place is padding.
OWN_LOG_ODDS, PRESENCE = 0, 1


class Answer(NamedTuple):
    """What a model said, as JSON. `parts` are its entities, words or boxes, if its kind has any."""

    value: Any
    location: tuple[int, ...] | None = None
    parts: "list[Answer] | None" = None


@runtime_checkable
class Judge(Protocol):
    """An adapter whose backbone answers, and that can tell whether it did so rightly."""

    def carries_answer(self, item: Any) -> bool:
        """Whether an input comes with an answer that was made elsewhere."""

    def check_reference(self, item: Any, reference: Any) -> None:
        """Raises if no answer to this input could be compared with this reference."""

    def verdicts(self, item: Any, answer: Answer, reference: Any) -> tuple[bool, list[bool]]:
        """Whether the answer is right, and each of its parts; an empty list if that is not known."""

    def decoding(self) -> str:
        """A short text that changes with any setting on which the answers depend."""


def packed_answers(answers: Sequence[Answer]) -> Tensor:
    """(N, bytes), padded with zeros."""
    texts = np.array([json.dumps(answer).encode() for answer in answers], bytes)
    return torch.from_numpy(texts.view(np.uint8).reshape(len(texts), texts.itemsize))


def unpacked_answers(packed: Tensor) -> list[Answer]:
    return [_answer(*json.loads(row.tobytes().rstrip(b"\0"))) for row in packed.cpu().numpy()]


def _answer(value: Any, location: list[int] | None, parts: list[Any] | None) -> Answer:
    own = None if parts is None else [_answer(*part) for part in parts]
    return Answer(value, None if location is None else tuple(location), own)
