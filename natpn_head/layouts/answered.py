"""The layout of task="answers": each input has an answer, which is judged by its reference."""

from typing import Any

import torch
from torch import Tensor

from natpn_head.data.answers import unpacked_answers
from natpn_head.data.rows import Batch
from natpn_head.data.source import Source
from natpn_head.labels import Labels
from natpn_head.labels.base import Where, in_row
from natpn_head.layouts.base import Layout, Targets
from natpn_head.layouts.whole import WholeInputs

NEEDS_A_MODEL = (
    'task="answers" judges the answers of a model, and features have none. Use attach(model, '
    'task="answers").'
)


class AnsweredInputs(WholeInputs):
    """A label is a reference, which gives targets only once the model has answered."""

    name = "answered"
    read_padded = Layout.read_padded

    def find_labels(
        self, source: Source, given: Any, known: Labels, learns: bool = True
    ) -> list[Any] | None:
        if source.judge is None:
            raise ValueError(NEEDS_A_MODEL)
        if given is None:  # a judge needs each input again, by its place
            source.make_indexable()
        if (rows := source.find_labels(given)) is None:
            return None
        source.make_indexable()
        # A user's judge gets them as they were given, and not as plain lists.
        source.labels = list(given) if isinstance(given, list | tuple) else rows
        # Beside given answers, 1 and 0 are thumbs up and down, unless there are other numbers too.
        numbers = {row: x for row, x in enumerate(rows) if isinstance(x, int | float)}
        for row in numbers if set(numbers.values()) <= {0, 1} else ():
            if source.judge.carries_answer(source[row][0]):
                source.labels[row] = bool(numbers[row])
        for index, (item, reference) in enumerate(source):
            try:
                source.judge.check_reference(item, reference)
            except ValueError as error:
                raise ValueError(f"Row {index}: {error}") from error
        return source.labels

    def item_labels(self, known: Labels, rows: list[Any]) -> tuple[list[Any], Where]:
        return [], in_row

    def targets(self, known: Labels, source: Source) -> Targets:
        def of(batch: Batch) -> tuple[Tensor, ...]:
            packed, scores = batch.items.answers, batch.items.own_scores
            assert source.judge is not None
            assert packed is not None
            assert scores is not None
            right = torch.zeros(len(packed), dtype=torch.bool)
            parts = torch.zeros(len(packed), scores.shape[1] - 1, dtype=torch.int8)
            answers = zip(batch.inputs.indices.tolist(), unpacked_answers(packed), strict=True)
            for row, (index, answer) in enumerate(answers):
                item, reference = source[index]
                try:
                    right[row], each = source.judge.verdicts(item, answer, reference)
                except ValueError as error:
                    raise ValueError(f"Row {index}: {error}") from error
                parts[row, : len(each)] = 2 * torch.tensor(each) - 1
            return right, torch.ones_like(right), parts

        return of
