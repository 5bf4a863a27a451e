"""Transcripts of sounds and of pictures of text, whose parts are their words."""

import difflib
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import regex  # type: ignore[import-untyped]
import torch
from torch import Tensor

from natpn_adapters.answers.decoding import Decoder, check_generation
from natpn_adapters.answers.kind import Answered, Kind, is_a, with_extras
from natpn_adapters.answers.pictures import picture_in
from natpn_adapters.answers.summaries import (
    Tokens,
    at_depths,
    beside,
    distributions,
    mean_of,
    stacked,
    summarised,
    with_neighbours,
)
from natpn_adapters.answers.wording import words_of
from natpn_adapters.hugging_face import media, sounds
from natpn_head.adapter import Encoded
from natpn_head.basics.scripts import UNSPACED_LETTER
from natpn_head.data.answers import Answer

SPOKEN_WORD = regex.compile(rf"{UNSPACED_LETTER}\p{{P}}*|(?:(?!{UNSPACED_LETTER})\S)+")
# A character of UTF-8 may be spread over this many tokens.
LONGEST_CHARACTER = 4
# A frame that is a blank with a greater probability says nothing of the word before it.
SURE_BLANK = 0.99
# Shorter sounds leave a recogniser's convolutions without a frame.
SHORTEST_SECONDS = 0.05


class Transcript(Kind):
    """A word is right if it lines up with the reference, and a transcript if it has the same words."""

    name = "transcripts"

    @classmethod
    def needs(cls, model: Any) -> str:
        return "picture and text" if model.main_input_name == "pixel_values" else "sound and text"

    def is_one_object(self, value: Any) -> bool:
        return self.model.main_input_name != "pixel_values" and sounds.is_sound_with_rate(value)

    def display(self, item: Any) -> Any:
        return picture_in(item) if self.model.main_input_name == "pixel_values" else None

    def encode(self, item: Any) -> Encoded:
        if self.model.main_input_name == "pixel_values":
            return media.encode_picture(self.processor.image_processor, picture_in(item), False)
        extractor = self.processor.feature_extractor
        row = media.encode_waveform(extractor, item)
        samples = row.tensors.get("input_values")
        if samples is not None and len(samples) < SHORTEST_SECONDS * extractor.sampling_rate:
            raise ValueError(f"This sound is under {SHORTEST_SECONDS} s long. Give a longer one.")
        return row

    def expected(self, item: Any, reference: Any) -> list[str]:
        if not isinstance(reference, str):
            raise ValueError(
                f'This reference is {reference!r:.60}. Give the true text as a string, or "" if '
                "there is none."
            )
        return words_of(reference)

    def judge(self, answer: Answer, expected: list[str]) -> tuple[bool, list[bool]]:
        each = [words_of(part.value) for part in answer.parts or []]
        said = [word for own in each for word in own]
        blocks = difflib.SequenceMatcher(None, said, expected, False).get_matching_blocks()
        matched = {start + step for start, _, size in blocks for step in range(size)}
        edges = itertools.pairwise(itertools.accumulate(map(len, each), initial=0))
        return said == expected, [matched.issuperset(range(*own)) for own in edges]


class GeneratedTranscript(Transcript):
    """Of a model that writes token by token, as Whisper and TrOCR do."""

    @classmethod
    def answers_with(cls, model: Any) -> bool:
        return bool(model.can_generate() and model.config.is_encoder_decoder)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.model, self.settings)

    def check_settings(self) -> None:
        is_whisper = hasattr(self.model, "detect_language")
        check_generation(self.model, self.settings, ["language", "task"] * is_whisper)

    def answer(self, rows: Sequence[Encoded]) -> list[Answered]:
        found = []
        for own in self.decoder.generate(self.arguments([row.tensors for row in rows])):
            # A token's letters show beside the tokens before it, which may hold a character's start.
            ends = range(len(own.ids))
            before = [own.ids[max(end - LONGEST_CHARACTER, 0) : end] for end in ends]
            letters = [
                _letters(self._text([*earlier, token])) - _letters(self._text(earlier))
                for earlier, token in zip(before, own.ids, strict=True)
            ]
            letters = [*letters, 0][: len(own.tokens.states)]
            found.append(_by_word(self._text(own.ids), letters, own.tokens, own.inputs))
        return found

    def _text(self, ids: list[int]) -> str:
        return str(self.processor.tokenizer.decode(ids, skip_special_tokens=True))


class CtcTranscript(Transcript):
    """Of a model that labels each frame of a sound, as wav2vec 2.0 does."""

    @classmethod
    def answers_with(cls, model: Any) -> bool:
        return is_a(model, "ForCTC")

    def answer(self, rows: Sequence[Encoded]) -> list[Answered]:
        batch, tokenizer = self.arguments([row.tensors for row in rows]), self.processor.tokenizer
        output, found = self.model(**batch, output_hidden_states=True), []
        layers = stacked(at_depths(output.hidden_states[1:]))
        for logits, states in zip(output.logits, layers, strict=True):
            ids, numbers = logits.argmax(-1), distributions(logits)[1]
            is_blank = ids == tokenizer.pad_token_id
            is_new = ~is_blank & (ids.diff(prepend=ids.new_tensor([-1])) != 0)
            sizes = {x: _letters(tokenizer.decode([x])) for x in set(ids.tolist())}
            letters = ids.new_tensor([sizes[x] for x in ids.tolist()]) * is_new
            counts = ~is_blank | (numbers[:, 0].exp() < SURE_BLANK) | is_blank.all()
            tokens = Tokens(states[counts], numbers[counts])
            text = tokenizer.decode(ids.tolist())
            found.append(_by_word(text, letters[counts].tolist(), tokens, states.mean(0)))
        return found


def _letters(text: str) -> int:
    return len("".join(text.split()))


def _by_word(text: str, letters: list[int], tokens: Tokens, inputs: Tensor) -> Answered:
    """Shares the tokens out among the text's words, by how many `letters` each token added."""
    words = list(SPOKEN_WORD.finditer(text))
    sizes, added = torch.tensor([len(x[0]) for x in words]), torch.tensor(letters).clamp(min=0)
    ends, reached = sizes.cumsum(0)[:, None], added.cumsum(0)
    reached = reached * _letters(text) / reached[-1].clamp(min=1)
    # A token without letters belongs to the word before it.
    members = (reached > ends - sizes[:, None]) & (reached - added.clamp(min=1) < ends)
    members = torch.cat([torch.ones(1, len(letters), dtype=torch.bool), members])
    members[~members.any(1)] = True
    members = members.to(tokens.states.device)
    layers, scores = summarised(tokens, members, with_neighbours(tokens, members, inputs))
    doubt = (mean_of(tokens.numbers[:, 1], beside(members)) + 1e-4).log()
    lengths = torch.cat([sizes.sum()[None], sizes]).log1p()
    scores = with_extras(scores, doubt, lengths, scores[0, 3], scores[0, 1])
    parts = [Answer(word[0], word.span()) for word in words]
    return Answered(Answer(text, parts=parts), inputs, layers, scores)
