"""A kept tagger's tags on a raw text, as one tag per space-separated word.

Such a word may have several parts that the tagger tags apart: "(Angela" has two, and "anti-Merkel"
three. The word is read at the part that names an entity.
"""

import bisect
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]
from torch import Tensor

from natpn_head.adapter import Encoded
from natpn_head.basics.notices import warn
from natpn_head.basics.scripts import UNSPACED_LETTER, WORD_CHARACTER

OUTSIDE = "O"
_LETTER, _UNSPACED = regex.compile(WORD_CHARACTER), regex.compile(UNSPACED_LETTER)


class Part(NamedTuple):
    """A stretch of a word with a tag of its own, which is that of its first `token`."""

    token: int
    starts_with_letter: bool


@dataclass(frozen=True, kw_only=True)
class TaggedText(Encoded):
    """A row with the parts of each of its words, and the names of the tagger's outputs."""

    words: list[list[Part]]
    tag_names: Sequence[str]

    def positions_for(self, logits: Tensor | None) -> Tensor | None:
        """Each word's first token that is tagged as an entity, or else its usual token."""
        if logits is None or self.positions is None:
            return self.positions
        tags = [self.tag_names[best] for best in logits.argmax(-1).tolist()]
        has_entities, positions, loses_tags = OUTSIDE in self.tag_names, [], False
        for parts, usual in zip(self.words, self.positions.tolist(), strict=True):
            entities = (part.token for part in parts if tags[part.token] != OUTSIDE)
            positions.append(next(entities, usual) if has_entities else usual)
            loses_tags = loses_tags or _needs_several_tags(parts, tags, has_entities)
        if loses_tags:
            warn(
                "A text gets one tag per space-separated word, but the model tags the parts of some "
                'words differently, as in "Paris/Berlin" or a script without spaces. To get all its '
                "tags, pass each text as a list of the parts to tag, such as "
                r're.findall(r"\w+|\S", text), or list(text) for Chinese.'
            )
        return self.positions.new_tensor(positions)


def parts_of_words(text: str, start: int, encoding: Any) -> list[list[Part]]:
    """The parts of each word of `text[start:]`, from a fast tokenizer's encoding of the text."""
    spans = [found.span() for found in re.compile(r"\S+").finditer(text, start)]
    ends, owners = [end for _, end in spans], [*encoding.word_ids, None]
    words: list[list[Part]] = [[] for _ in spans]
    previous = -1
    for token, (first, last) in enumerate(encoding.offsets):
        word = bisect.bisect_right(ends, first)
        # A lone space token starts the next word only where the tokenizer counts it to that word.
        is_gap = not text[first:last].strip() and owners[token] != owners[token + 1]
        if owners[token] is None or is_gap or word == len(spans) or first < start >= last:
            continue
        at = max(first, spans[word][0])
        is_new = not words[word] or _UNSPACED.match(text[at])
        if is_new or (at > previous and _is_boundary(text[at - 1], text[at])):
            is_space_before = last <= at and _UNSPACED.match(text[at])
            words[word].append(Part(token, bool(_LETTER.match(text[at]) and not is_space_before)))
        previous = at
    return words


def usual_tokens(words: list[list[Part]]) -> list[int]:
    """Each word's first token past any punctuation. A word of no tokens borrows the one before."""
    tokens = [0]
    for parts in words:
        best = max(parts, key=lambda part: part.starts_with_letter, default=None)
        tokens.append(best.token if best else tokens[-1])
    return tokens[1:]


def _is_boundary(before: str, after: str) -> bool:
    return not (_LETTER.match(before) and _LETTER.match(after)) or bool(_UNSPACED.match(before))


def _needs_several_tags(parts: list[Part], tags: list[str], has_entities: bool) -> bool:
    """Whether a word holds two entities, or one whose edge no space or punctuation marks."""
    if not has_entities:
        return len({tags[part.token] for part in parts if part.starts_with_letter}) > 1
    entities = int(bool(parts) and tags[parts[0].token] != OUTSIDE)
    for before, after in itertools.pairwise(parts):
        tag = tags[after.token]
        if _kind(tag) != _kind(tags[before.token]) or tag.startswith(("B-", "S-", "U-")):
            if before.starts_with_letter and after.starts_with_letter:
                return True
            entities += tag != OUTSIDE
    return entities > 1


def _kind(tag: str) -> str:
    """A tag without the prefix that says where in an entity it is: "PER" for "B-PER"."""
    return re.sub(r"^[BIESLU]-", "", tag)
