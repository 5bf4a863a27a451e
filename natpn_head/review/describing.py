"""Describes groups: their central inputs, and the words that set them apart from other traffic."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import regex  # type: ignore[import-untyped]
import torch
from torch import Tensor

from natpn_head.basics.scripts import UNSPACED_LETTER, WORD_CHARACTER
from natpn_head.data.rows import at_most
from natpn_head.review.results import Discovery, Group

EXAMPLES, KEYWORDS, MAX_TEXTS = 5, 5, 20_000
# A keyword without spaces grows while this share of its texts agree, up to so many characters.
AGREEMENT, LONGEST = 0.8, 12

_LETTER = rf"{UNSPACED_LETTER}\p{{M}}*+"
_SPACED = rf"(?:(?!{UNSPACED_LETTER})(?:{WORD_CHARACTER}|_))"
_WORD = regex.compile(rf"{_SPACED}{{2,}}")
_TWO_LETTERS = regex.compile(_LETTER * 2)


def described(groups: Tensor, gaps: Tensor, display: Callable[[list[int]], list[Any]]) -> Discovery:
    """Each group's size, examples and keywords. `display` gives the texts or pictures of rows."""
    order, sizes = gaps.argsort(stable=True), groups[groups >= 0].bincount().tolist()
    examples = [_central(order[groups[order] == group], gaps) for group in range(len(sizes))]
    texts: dict[int, str] = {}
    if examples and isinstance(display(examples[0][:1])[0], str):
        rows = sorted(set(at_most(len(groups), MAX_TEXTS).tolist()).union(*examples))
        texts = {row: x for row, x in zip(rows, display(rows), strict=True) if isinstance(x, str)}
    words = _keywords(list(texts.values()), groups[list(texts)].tolist(), len(sizes))
    found = [
        Group(group, sizes[group], rows, words[group], [texts[row] for row in rows if row in texts])
        for group, rows in enumerate(examples)
    ]
    return Discovery(found, groups.tolist())


def _central(members: Tensor, gaps: Tensor) -> list[int]:
    """The first few members, which come sorted by their gap. Copies of one input count once."""
    is_other = torch.cat([torch.tensor([True]), gaps[members].diff() > 0])
    return members[is_other][:EXAMPLES].tolist()


def _keywords(texts: list[str], groups: list[int], count: int) -> list[list[str]]:
    """Per group, the words with the most weight in its divergence from all the texts."""
    from sklearn.feature_extraction.text import CountVectorizer

    texts = [unicodedata.normalize("NFC", text).replace("İ", "i").lower() for text in texts]
    counter = CountVectorizer(
        binary=True, stop_words="english", tokenizer=_terms, token_pattern=None
    )
    try:
        has_word = counter.fit_transform(texts)
    except ValueError:  # there is no word at all
        return [[] for _ in range(count)]
    words, found = counter.get_feature_names_out(), []
    for group in range(count):
        inside = np.array(groups) == group
        own, others = (np.asarray(has_word[rows].sum(0))[0] for rows in (inside, ~inside))
        shares = own / max(inside.sum(), 1)
        weights = shares * np.log((shares + 1e-9) / ((others + 0.01) / ((~inside).sum() + 1)))
        ranked = np.argsort(-weights, kind="stable")
        ranked = ranked[(weights[ranked] > 0) & (own[ranked] > 1)]
        members = [text for text, is_member in zip(texts, inside, strict=True) if is_member]
        found.append(_best_words(words[ranked].tolist(), members))
    return found


def _terms(text: str) -> list[str]:
    """A text's words and, in scripts without spaces, each two neighbouring letters."""
    words = [word for word in _WORD.findall(text) if word[0].isalpha()]
    return [*words, *_TWO_LETTERS.findall(text, overlapped=True)]


def _best_words(terms: list[str], texts: list[str]) -> list[str]:
    """The first few terms, with each two letters grown into the phrase that `texts` share."""
    words: list[str] = []
    for term in terms:
        if len(words) == KEYWORDS:
            break
        if not _TWO_LETTERS.fullmatch(term):
            words.append(term)
        elif not any(term in word for word in words):
            words.append(_grown(term, texts))
    return words


def _grown(phrase: str, texts: list[str]) -> str:
    """Adds letters at either end of a phrase, while most of the texts that have it agree."""
    texts = [text for text in texts if phrase in text]
    for before, after in (("", _LETTER), (_LETTER, "")):
        while len(phrase) < LONGEST:
            longer = regex.compile(before + regex.escape(phrase) + after)
            counts = Counter(found for text in texts for found in set(longer.findall(text)))
            best = max(sorted(counts), key=counts.__getitem__, default="")
            if counts[best] < AGREEMENT * len(texts):
                break
            phrase = best
    return phrase
