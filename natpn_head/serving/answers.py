"""Answers several requests with one call of `predict`."""

import itertools
from dataclasses import dataclass
from typing import Any

from natpn_head.backends import BackendError
from natpn_head.predictor import Predictor
from natpn_head.serving.body import Group

EXPLAINED = ("reason", "signals", "neighbours")


@dataclass(frozen=True)
class Question:
    """One request's inputs, and the group of each. `size` is that of its body, in bytes."""

    inputs: list[Any]
    groups: list[Group]
    explains: bool
    size: int


@dataclass(frozen=True)
class Answer:
    """One request's records, and the places of its inputs that were cut."""

    records: list[dict[str, Any]]
    truncated: list[int]
    # Of the head that gave all these records, if it was loaded from a folder.
    version: str | None = None


def is_bad_input(found: object) -> bool:
    """Whether this is an error that the client can mend, and not a failure of the server."""
    return isinstance(found, ValueError) and not isinstance(found, BackendError)


def answer_each(
    model: Predictor, batch_size: int, questions: list[Question]
) -> list[Answer | Exception]:
    """Gives each question its answer or its error. A batch that fails is tried again in halves."""
    try:
        return list(_answer_together(model, batch_size, questions))
    except Exception as error:
        if len(questions) == 1:
            return [error]
    halves = questions[: len(questions) // 2], questions[len(questions) // 2 :]
    return [found for half in halves for found in answer_each(model, batch_size, half)]


def _answer_together(model: Predictor, batch_size: int, questions: list[Question]) -> list[Answer]:
    inputs = [item for question in questions for item in question.inputs]
    prediction = model.predict(inputs, batch_size=batch_size, progress=False)
    records, cut = prediction.to_records(), prediction.truncated.tolist()
    asks = [question.explains for question in questions for _ in question.inputs]
    if any(asks):
        wanted = list(itertools.compress(inputs, asks))
        explained = list(itertools.compress(records, asks))
        found = model.explain(wanted, batch_size=batch_size, progress=False)
        for entry, why in zip(found, found.to_records(), strict=True):
            own, record = {name: why[name] for name in EXPLAINED}, explained[entry.owner or 0]
            if entry.location is None:
                record |= own
            else:
                record.setdefault("items", []).append({"location": entry.location} | own)
    ends = itertools.accumulate((len(question.inputs) for question in questions), initial=0)
    return [
        Answer(records[start:stop], [row for row, is_cut in enumerate(cut[start:stop]) if is_cut])
        for start, stop in itertools.pairwise(ends)
    ]
