"""The stretch of a context that answers a question."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.nn import functional

from natpn_adapters.answers.kind import Answered, is_a, with_extras
from natpn_adapters.answers.summaries import DEPTHS, SOME, Tokens, distributions, summarised
from natpn_adapters.answers.windows import Passage, Read, Windowed
from natpn_adapters.answers.wording import accepted_texts, checked_text, content_words
from natpn_adapters.items import column_of
from natpn_head.data.answers import Answer

# How many tokens on each side of a span are searched for the question's.
NEARBY = 16


class Span(Windowed):
    """A span is right if its words have an F1 over a half with a reference's, or both are empty."""

    name = "spans"
    defaults: ClassVar = {"max_answer_len": 30, "handle_impossible_answer": False}

    @classmethod
    def answers_with(cls, model: Any) -> bool:
        return is_a(model, "ForQuestionAnswering") and model.main_input_name == "input_ids"

    def check_settings(self) -> None:
        super().check_settings()
        if self.setting("max_answer_len") < 1:
            raise ValueError("generation= has a max_answer_len under 1. Allow some tokens.")

    def display(self, item: Any) -> str:
        return "\n".join(_question_and_context(item))

    def encode(self, item: Any) -> Passage:
        if not (row := self.passage(*_question_and_context(item))).own:
            raise ValueError("This context is empty. Give the text that may hold the answer.")
        return row

    def answer(self, rows: Sequence[Passage]) -> list[Answered]:
        return list(map(self._best, rows, self.read(rows)))

    def expected(self, item: Any, reference: Any) -> list[list[str]]:
        return accepted_texts(reference, may_be_empty=True)

    def judge(self, answer: Answer, expected: list[list[str]]) -> tuple[bool, list[bool]]:
        said = Counter(content_words(answer.value))
        shared = [((said & Counter(words)).total(), len(words)) for words in expected]
        is_near = any(4 * both > said.total() + size for both, size in shared)
        return is_near if expected else not said, []

    def _best(self, row: Passage, read: Read) -> Answered:
        """The span whose start and end logits have the greatest sum."""
        first, ids = row.own.start, row.tensors["input_ids"]
        logits = read.logits[first : row.own.stop].T
        longest = min(self.setting("max_answer_len"), len(row.own))
        ends = functional.pad(logits[1], (0, longest - 1), value=-math.inf).unfold(0, longest, 1)
        start, length = divmod(int((logits[0, :, None] + ends).argmax()), longest)
        edges, both = torch.tensor([start, start + length]), [0, 1]
        # The first token stands for "no answer".
        nothing = read.opening[first + start]
        lead = float((logits[both, edges] - nothing).sum())
        log_probs, numbers = distributions(torch.cat([logits, nothing[:, None]], 1))
        numbers[:, 0] = log_probs[both, edges]
        left, right = row.offsets[first + start][0], row.offsets[first + start + length][1]
        text = row.text[left:right]
        left, text = left + len(text) - len(text.lstrip()), text.strip()
        answer = Answer(text, (left, left + len(text)))
        if lead < 0 and self.setting("handle_impossible_answer"):
            answer, numbers[:, 0] = Answer(""), log_probs[:, -1]
        tokens = Tokens(read.states[first + edges], numbers)
        question = read.states[: max(first, 1)].mean(0, keepdim=True)
        layers, scores = summarised(tokens, torch.ones(1, 2, dtype=torch.bool), question)
        asked, context = ids[1 : max(first - 1, 2)], ids[first : row.own.stop]
        # The question's words that the context lacks often show that it holds no answer.
        lacking = ~torch.isin(asked, context)
        lacking |= ~lacking.any()
        layers[:, : len(DEPTHS)] += read.states[1 : 1 + len(asked)][lacking].mean(0)
        near = context[max(start - NEARBY, 0) : start + length + NEARBY]
        pairs = (asked, context), (asked, near), (context[start : start + length + 1], asked)
        repeated = [torch.isin(*pair).float().mean() for pair in pairs]
        scores = with_extras(scores, lead, math.log1p(length), math.log1p(first), *repeated)
        # Half the input's views are the question's, which a long context would drown.
        inputs = read.states.mean(0)
        inputs[SOME] = question[0, SOME]
        return Answered(answer, inputs, layers, scores)


def _question_and_context(item: Any) -> list[str]:
    named = {name: column_of(item, [name]) for name in ("question", "context")}
    if any(value is item for value in named.values()):  # it lacks that column
        raise ValueError(f'This input is {item!r:.60}. Give {{"question": ..., "context": ...}}.')
    return [checked_text(value, name) for name, value in named.items()]
