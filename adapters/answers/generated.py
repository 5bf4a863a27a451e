"""Text that a decoder-only or an encoder-decoder model writes after a prompt or a chat."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from natpn_adapters.answers.decoding import Decoded, Decoder, check_generation
from natpn_adapters.answers.kind import Answered, Kind
from natpn_adapters.answers.summaries import summarised
from natpn_adapters.answers.wording import accepted_texts, checked_text, content_words
from natpn_adapters.hugging_face.texts import NO_LIMIT, positions_of, tokenizing
from natpn_adapters.items import field_of
from natpn_head.adapter import Encoded
from natpn_head.data.answers import Answer, packed_answers, unpacked_answers

PROMPT_NAMES = ("prompt", "messages", "text")
# What `generate` adds where nothing sets a length.
USUAL_NEW_TOKENS = 20
# Settings that count or read a prompt's padding, unless they have these values.
SEE_PADDING = {"max_length": 0, "min_length": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}


class GeneratedText(Kind):
    """An answer is right if it holds a reference's words, in order and side by side."""

    name = "generated text"

    @classmethod
    def answers_with(cls, model: Any) -> bool:
        return bool(model.can_generate() and model.main_input_name == "input_ids")

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.model, self.settings)

    def check_settings(self) -> None:
        check_generation(self.model, self.settings)

    def is_one_object(self, value: Any) -> bool:
        if isinstance(value, Mapping):
            prompt = _field(value, *PROMPT_NAMES)
            return isinstance(prompt, str) or _is_chat(prompt)
        return _is_chat(value)

    def carries_answer(self, item: Any) -> bool:
        return isinstance(item, Mapping) and _field(item, "answer") is not None

    def display(self, item: Any) -> str:
        prompt = _field(item, *PROMPT_NAMES) if isinstance(item, Mapping) else item
        return str(prompt[-1].get("content") if _is_chat(prompt) else prompt)

    def encode(self, item: Any) -> Encoded:
        prompt = _field(item, *PROMPT_NAMES) if isinstance(item, Mapping) else item
        if not (is_chat := _is_chat(prompt)) and not isinstance(prompt, str):
            raise ValueError(
                f"This input is {item!r:.60}. Give a prompt, a list of chat messages, or "
                '{"prompt": ..., "answer": ...}.'
            )
        text = checked_text(self._templated(prompt) if is_chat else prompt, "prompt")
        if not (ids := self._ids(text, not is_chat)):
            raise ValueError("This prompt is empty. Give it some words.")
        tensors, new = {"input_ids": torch.tensor(ids)}, self._most_new_tokens(len(ids))
        if self.carries_answer(item):
            answer = checked_text(_field(item, "answer"), "answer")
            new = len(own := self._answer_ids(text, ids, answer, not is_chat))
            tensors["answer"] = packed_answers([Answer([answer, own])])[0]
        self._check_room(len(ids), new)
        return Encoded(tensors)

    def batch_key(self, row: Encoded) -> Any:
        settings = {name: self.decoder.setting(name) for name in SEE_PADDING}
        if self.decoder.setting("max_new_tokens"):
            settings["max_length"] = None
        sees_padding = any(x not in (None, SEE_PADDING[name]) for name, x in settings.items())
        is_fixed = sees_padding and not self.decoder.has_encoder
        return "answer" in row.tensors, is_fixed and len(row.tensors["input_ids"])

    def answer(self, rows: Sequence[Encoded]) -> list[Answered]:
        if "answer" in rows[0].tensors:
            return list(map(self._followed, rows))
        prompts = [row.tensors["input_ids"] for row in rows]
        marks = [self.decoder.setting("pad_token_id"), *self.decoder.end_marks, 0]
        padding = next(mark for mark in marks if mark is not None)
        side = "right" if self.decoder.has_encoder else "left"
        batch = {
            "input_ids": torch.nn.utils.rnn.pad_sequence(prompts, True, padding, side),
            "attention_mask": torch.nn.utils.rnn.pad_sequence(
                list(map(torch.ones_like, prompts)), True, 0, side
            ),
        }
        more: dict[str, Any] = {"pad_token_id": padding}
        if self.decoder.setting("stop_strings"):
            more["tokenizer"] = self.processor
        placed = {name: x.to(self.model.device) for name, x in batch.items()}
        return [
            _answered(self.processor.decode(own.ids, skip_special_tokens=True), own)
            for own in self.decoder.generate(placed, **more)
        ]

    def expected(self, item: Any, reference: Any) -> list[list[str]]:
        return accepted_texts(reference)

    def judge(self, answer: Answer, expected: list[list[str]]) -> tuple[bool, list[bool]]:
        said = f" {' '.join(content_words(answer.value))} "
        return any(f" {' '.join(words)} " in said for words in expected), []

    def _followed(self, row: Encoded) -> Answered:
        """Reads an answer that was made elsewhere."""
        text, ids = unpacked_answers(row.tensors["answer"][None])[0].value
        start = row.tensors["input_ids"].tolist()
        if self.decoder.has_encoder:
            first = self.decoder.setting("decoder_start_token_id")
            start = [self.decoder.setting("bos_token_id") if first is None else first]
        return _answered(text, self.decoder.follow(self.arguments([row.tensors]), start, ids))

    def _templated(self, messages: Any) -> Any:
        if not self.processor.chat_template:
            raise ValueError("This model has no chat template. Give the prompt as a string.")
        from jinja2 import TemplateError

        try:
            options = {"tokenize": False, "add_generation_prompt": True}
            return self.processor.apply_chat_template(list(messages), **options)
        except (TemplateError, TypeError) as error:
            raise ValueError(
                f"The model's chat template refuses these messages: {error}"
            ) from error

    def _ids(self, text: str, has_marks: bool, role: str = "text") -> list[int]:
        with tokenizing:
            found = self.processor(**{role: text}, add_special_tokens=has_marks, verbose=False)
        return list(found["input_ids"])

    def _answer_ids(self, prompt: str, ids: list[int], answer: str, has_marks: bool) -> list[int]:
        """The tokens with which the model would have written an answer, without the end mark."""
        if self.decoder.has_encoder:
            return [
                x for x in self._ids(answer, True, "text_target") if x not in self.decoder.end_marks
            ]
        both = self._ids(prompt + answer, has_marks)
        return both[len(ids) :] if both[: len(ids)] == ids else self._ids(answer, False)

    def _most_new_tokens(self, prompt: int) -> int:
        new, total = map(self.decoder.setting, ("max_new_tokens", "max_length"))
        if new or not total:
            return int(new or USUAL_NEW_TOKENS)
        return int(total if self.decoder.has_encoder else max(total - prompt, 1))

    def _check_room(self, prompt: int, answer: int) -> None:
        """Raises if a prompt and its answer do not fit into the model's window."""
        window = positions_of(self.model)
        usual = window if window < NO_LIMIT else min(self.processor.model_max_length, NO_LIMIT)
        limit = min(self.max_length or usual, window)
        if (prompt if self.decoder.has_encoder else prompt + answer) > limit or answer > window:
            more = "or attach with a greater max_length=" if limit < window else "or the answer"
            raise ValueError(
                f"This prompt has {prompt:,} tokens and its answer up to {answer:,}, but the model's "
                f"window is {limit:,}. Shorten the prompt, {more}."
            )


def _answered(text: str, own: Decoded) -> Answered:
    members = torch.ones(1, len(own.tokens.states), dtype=torch.bool)
    return Answered(Answer(text), own.inputs, *summarised(own.tokens, members, own.inputs[None]))


def _field(item: Mapping[str, Any], *names: str) -> Any:
    """The first of these fields that a row has, in any letter case. A frame's gap is None."""
    found = field_of(item, names)
    return None if isinstance(found, float) and math.isnan(found) else found


def _is_chat(value: Any) -> bool:
    is_list = isinstance(value, list | tuple | np.ndarray) and len(value) > 0
    return is_list and all(isinstance(x, Mapping) and "role" in x for x in value)
