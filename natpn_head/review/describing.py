"""Describes groups: their central inputs, and the words that set them apart from other traffic."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_head.data.rows import at_most
from natpn_head.review.results import Discovery, Group

EXAMPLES, KEYWORDS, MAX_TEXTS = 5, 5, 20_000


def described(groups: Tensor, gaps: Tensor, display: Callable[[list[int]], list[Any]]) -> Discovery:
    """`display` gives the texts or pictures at some positions."""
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
    """Copies lie equally far, and count once."""
    is_other = torch.cat([torch.tensor([True]), gaps[members].diff() > 0])
    return members[is_other][:EXAMPLES].tolist()


def _keywords(texts: list[str], groups: list[int], count: int) -> list[list[str]]:
    """Per group, the words with the most weight in its divergence from all the texts."""
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(binary=True, stop_words="english", token_pattern=r"\b[^\W\d_]\w+")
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
        best = np.argsort(-weights, kind="stable")[:KEYWORDS]
        found.append([str(words[word]) for word in best if weights[word] > 0 and own[word] > 1])
    return found
