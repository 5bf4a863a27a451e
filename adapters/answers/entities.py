"""The entities that a tagger finds in a text, grouped by transformers' own pipeline."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch

from natpn_adapters.answers.kind import Answered, is_a, with_extras
from natpn_adapters.answers.summaries import (
    Tokens,
    beside,
    distributions,
    summarised,
    with_neighbours,
)
from natpn_adapters.answers.windows import Passage, Read, Windowed
from natpn_adapters.answers.wording import checked_text
from natpn_adapters.hugging_face import sources
from natpn_adapters.hugging_face.texts import TEXT_COLUMNS
from natpn_adapters.items import column_of
from natpn_head.basics.notices import listed, warn
from natpn_head.data.answers import Answer
from natpn_head.labels.base import is_sequence, plain

STRATEGIES = ("first", "simple", "average", "max")
TYPE_NAMES = ("entity_group", "label", "type", "entity")

Entity = tuple[int, int, str]


class Entities(Windowed):
    """An entity is right if the reference has its characters and type, and a text if all agree."""

    name = "entities"
    defaults: ClassVar = {"aggregation_strategy": "first"}

    @classmethod
    def answers_with(cls, model: Any) -> bool:
        return is_a(model, "ForTokenClassification") and model.main_input_name == "input_ids"

    @cached_property
    def pipeline(self) -> Any:
        """Only its grouping is used. It must leave the model where it is."""
        device = None if getattr(self.model, "hf_device_map", None) else self.model.device
        with sources.quietly():
            kind = sources.library().TokenClassificationPipeline
            return kind(model=self.model, tokenizer=self.processor, device=device)

    def check_settings(self) -> None:
        super().check_settings()
        if (strategy := self.setting("aggregation_strategy")) not in STRATEGIES:
            raise ValueError(
                f"aggregation_strategy={strategy!r} is unknown; use one of {STRATEGIES}."
            )

    def is_one_object(self, value: Any) -> bool:
        words = column_of(value, TEXT_COLUMNS[2:]) if isinstance(value, Mapping) else None
        return isinstance(words, list) and all(isinstance(word, str) for word in words)

    def display(self, item: Any) -> str:
        return _text_and_words(item)[0]

    def encode(self, item: Any) -> Passage:
        return self.passage(_text_and_words(item)[0])

    def answer(self, rows: Sequence[Passage]) -> list[Answered]:
        return list(map(self._grouped, rows, self.read(rows)))

    def expected(self, item: Any, reference: Any) -> set[Entity]:
        (text, words), given = _text_and_words(item), plain(reference)
        entries: list[Any] = [plain(x) for x in given] if is_sequence(given) else [None]
        if entries and all(isinstance(x, str) for x in entries):
            found = _tagged(entries, words)
        else:
            found = {_span(entry, text, reference) for entry in entries}
        own = {_type_of(name) for name in self.model.config.id2label.values()}
        if unknown := sorted({kind for *_, kind in found} - own):
            warn(
                f"The model has no entity type {listed(unknown[:1])}, so it can only be wrong about "
                f"those. If you mean one of {listed(sorted(own - {'O'}))}, rename it."
            )
        return found

    def judge(self, answer: Answer, expected: set[Entity]) -> tuple[bool, list[bool]]:
        said = [(x["start"], x["end"], _type_of(x["entity_group"])) for x in answer.value]
        return set(said) == expected, [entity in expected for entity in said]

    def _grouped(self, row: Passage, read: Read) -> Answered:
        from transformers.pipelines.token_classification import AggregationStrategy

        log_probs, numbers = distributions(read.logits)
        is_mark = np.array([place not in row.own for place in range(len(numbers))])
        given = (row.tensors["input_ids"].numpy(), log_probs.exp().cpu().numpy(), row.offsets)
        each = self.pipeline.gather_pre_entities(
            row.text, *given, is_mark, AggregationStrategy.NONE
        )
        strategy = AggregationStrategy(self.setting("aggregation_strategy"))
        value = [
            own | {"score": float(own["score"])}
            for own in (self.pipeline.aggregate(each, strategy) if each else [])
            if own["entity_group"] != "O"
        ]
        spans = [(own["start"], own["end"]) for own in value]
        edges, offsets = torch.tensor([(-1, len(row.text) + 1), *spans]), torch.tensor(row.offsets)
        members = (offsets[:, 0] < edges[:, 1:]) & (offsets[:, 1] > edges[:, :1])
        members &= torch.from_numpy(~is_mark)
        members[~members.any(1)] = True
        members, tokens = members.to(numbers.device), Tokens(read.states, numbers)
        whole = float(numbers[[x["index"] for x in each if not x["is_subword"]], 0].sum())
        own = torch.tensor([whole, *(math.log(x["score"]) for x in value)])
        inputs = read.states.mean(0)
        layers, scores = summarised(tokens, members, with_neighbours(tokens, members, inputs), own)
        doubt = ((beside(members) * numbers[:, 1]).amax(1) + 1e-4).log()
        scores = with_extras(scores, doubt, math.log1p(len(value)), scores[0, 3])
        answer = Answer(value, parts=list(map(Answer, value, spans)))
        return Answered(answer, inputs, layers, scores)


def _text_and_words(item: Any) -> tuple[str, list[tuple[int, int]]]:
    """An input's text, in which given words are joined by spaces, and where each word lies."""
    given = column_of(item, TEXT_COLUMNS)
    if not isinstance(given, list | tuple | np.ndarray):
        text = checked_text(given, "text")
        return text, [word.span() for word in re.finditer(r"\S+", text)]
    words = [checked_text(plain(word), "word") for word in given]
    starts = np.cumsum([0, *(len(word) + 1 for word in words)]).tolist()
    spans = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
    return checked_text(" ".join(words), "text"), spans


def _type_of(tag: str) -> str:
    """A tag's type in capitals, without its prefix: "PER" for "B-per"."""
    return re.sub(r"^[BIESLU]-", "", tag.strip().upper())


def _tagged(tags: list[str], words: list[tuple[int, int]]) -> set[Entity]:
    """The entities that one tag per word marks, in the BIO scheme or one like it."""
    if len(tags) != len(words):
        raise ValueError(f"This reference has {len(tags)} tags for {len(words)} words. Tag each.")
    found: list[Entity] = []
    before = "O"
    for tag, (start, end) in zip((x.strip().upper() for x in tags), words, strict=True):
        is_open = _type_of(before) == _type_of(tag) and not re.match(r"[ELSU]-", before)
        if tag != "O":
            start = found.pop()[0] if is_open and not re.match(r"[BSU]-", tag) else start
            found.append((start, end, _type_of(tag)))
        before = tag
    return set(found)


def _span(entry: Any, text: str, reference: Any) -> Entity:
    """One entity of a reference, from a dict or from (start, end, type)."""
    if isinstance(entry, Mapping):
        entry = [entry.get("start"), entry.get("end"), column_of(entry, TYPE_NAMES)]
    start, end, kind = entry if isinstance(entry, list) and len(entry) == 3 else [None] * 3
    if not (isinstance(start, Integral) and isinstance(end, Integral) and isinstance(kind, str)):
        raise ValueError(
            f'This reference is {reference!r:.60}. Give a list of {{"start": ..., "end": ..., '
            '"label": ...}, or a tag per word, such as "B-PER".'
        )
    if not 0 <= int(start) < int(end) <= len(text):
        raise ValueError(
            f"The entity from {start} to {end} is not within the text's {len(text)} characters."
        )
    return int(start), int(end), _type_of(kind)
