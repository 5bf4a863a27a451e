"""Texts as the default judges compare them: words, without letter case or punctuation."""

import unicodedata
from numbers import Real
from typing import Any

import regex  # type: ignore[import-untyped]

from natpn_head.basics.limits import MAX_FIELD
from natpn_head.basics.scripts import UNSPACED_LETTER, WORD_CHARACTER
from natpn_head.labels.base import is_missing, is_sequence, plain

WORD = regex.compile(rf"{UNSPACED_LETTER}|(?:(?!{UNSPACED_LETTER}){WORD_CHARACTER})+")
# "Don't" is one word, and "1,000" is "1000".
JOINED = regex.compile(r"['’]|(?<=\d),(?=\d{3})")


def words_of(text: str) -> list[str]:
    return list(WORD.findall(JOINED.sub("", unicodedata.normalize("NFKC", text).casefold())))


def content_words(text: str) -> list[str]:
    """The words without English articles, unless nothing else is left. Bare symbols count as words."""
    words = words_of(text) or text.split()
    return [word for word in words if word not in ("a", "an", "the")] or words


def accepted_texts(reference: Any, may_be_empty: bool = False) -> list[list[str]]:
    """The words of each accepted answer, from a string, a list of them or a data set's "answers"."""
    if isinstance(reference, dict) and "text" in reference:
        reference = reference["text"]
    given = plain(reference)
    texts = [plain(x) for x in given] if is_sequence(given) else [given]
    if may_be_empty:
        texts = [x for x in texts if x != ""]
    is_valid = all(isinstance(x, str | Real) and not is_missing(x) for x in texts)
    if not is_valid or not (texts or may_be_empty):
        none = ", which is empty if there is no answer" * may_be_empty
        raise ValueError(
            f"This reference is {reference!r:.60}. Give a string or a list of accepted ones{none}; "
            "or attach with your own judge=."
        )
    return [content_words(x if isinstance(x, str) else f"{x:.15g}") for x in texts]


def checked_text(value: Any, what: str) -> str:
    """A user's string, or an error that names `what` it should have been."""
    if not isinstance(value, str):
        raise ValueError(f"This {what} is {value!r:.60}. Give a string.")
    if len(value) > MAX_FIELD:
        raise ValueError(f"This {what} is over the limit of {MAX_FIELD:,} characters. Split it.")
    return value.encode(errors="replace").decode()
