"""Texts, pairs, lists of words and ready token ids, as unpadded rows."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_adapters.items import column_of
from natpn_head.adapter import Encoded

TEXT_COLUMNS = ("text", "sentence", "tokens", "words")
# Tokenizers that have no limit state a huge one.
NO_LIMIT = 1_000_000

# A fast tokenizer keeps its truncation as state, and refuses concurrent changes to it.
_tokenizing = threading.Lock()


def max_length_of(model: Any, tokenizer: Any) -> int:
    config = model.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or -1
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts from past its padding
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    limits = (positions, getattr(tokenizer, "model_max_length", NO_LIMIT), NO_LIMIT)
    return int(min(limit for limit in limits if limit > 0))


def words_of(item: Any) -> list[str] | None:
    text = column_of(item, TEXT_COLUMNS)
    if isinstance(text, str):
        return text.split()
    is_list = isinstance(text, list | tuple | np.ndarray) and all(isinstance(w, str) for w in text)
    return [str(word) for word in text] if is_list else None


def encode_texts(
    tokenizer: Any, items: Sequence[Any], limit: int, per_position: bool
) -> list[Encoded]:
    if per_position:
        return _encode_words(tokenizer, items, limit)
    pairs = [_pair(item) for item in items]
    rows: dict[int, Encoded] = {}
    for has_pair in (False, True):
        if places := [i for i, pair in enumerate(pairs) if (pair[1] is not None) == has_pair]:
            columns = [[pairs[i][side] for i in places] for side in range(1 + has_pair)]
            rows |= dict(zip(places, _tokenize(tokenizer, columns, limit)[0], strict=True))
    return [rows[place] for place in range(len(items))]


def encode_ids(tensors: dict[str, Tensor], limit: int) -> Encoded:
    """Strips the padding, on whichever side it is."""
    ids = tensors["input_ids"]
    if ids.ndim != 1 or ids.is_floating_point():
        raise ValueError(
            f"Token ids are one integer sequence per input, not {ids.dtype} {tuple(ids.shape)}."
        )
    real = tensors.get("attention_mask", torch.ones_like(ids)) != 0
    if not real.any():
        raise ValueError("This input has no tokens: its attention mask is all zeros.")
    kept = real & (real.cumsum(0) <= limit)
    stripped = {n: x[kept] if x.shape[:1] == ids.shape else x for n, x in tensors.items()}
    stripped |= {"input_ids": ids[kept].long(), "attention_mask": torch.ones_like(ids[kept]).long()}
    return Encoded(stripped, torch.where(kept, kept.cumsum(0) - 1, -1), bool((real != kept).any()))


def _pair(item: Any) -> tuple[str, str | None]:
    text = column_of(item, TEXT_COLUMNS)
    second = item.get("text_pair") if isinstance(item, Mapping) else None
    if not isinstance(text, str) or not isinstance(second, str | None):
        found = f"has the columns {list(text)}" if isinstance(text, Mapping) else f"is {item!r:.60}"
        raise ValueError(
            f'This input {found}. Give a string, or {{"text": ..., "text_pair": ...}}.'
        )
    return _well_formed(text), second and _well_formed(second)


def _well_formed(text: str) -> str:
    """Half an emoji, which JSON allows, would crash the tokenizer."""
    return str(text) if text.isascii() else text.encode(errors="replace").decode()


def _tokenize(
    tokenizer: Any, columns: list[Any], limit: int, **options: Any
) -> tuple[list[Encoded], Any]:
    options |= {"truncation": True, "return_attention_mask": True}
    with _tokenizing:
        batch = tokenizer(*columns, max_length=limit, **options)
        full = [i for i, ids in enumerate(batch["input_ids"]) if len(ids) >= limit]
        cut = set()
        if full:
            again = tokenizer(
                *([c[i] for i in full] for c in columns), max_length=limit + 1, **options
            )
            cut = {i for i, ids in zip(full, again["input_ids"], strict=True) if len(ids) > limit}
    filler = {
        "input_ids": tokenizer.eos_token_id or tokenizer.unk_token_id or 0,
        "attention_mask": 1,
    }
    tensors = {}
    for name, lists in batch.items():
        filled = [values or [filler.get(name, 0)] for values in lists]  # "" may have no token
        flat = np.fromiter(itertools.chain.from_iterable(filled), np.int64)
        tensors[name] = torch.from_numpy(flat).split([len(values) for values in filled])
    count = len(columns[0])
    return [
        Encoded({n: x[i] for n, x in tensors.items()}, truncated=i in cut) for i in range(count)
    ], batch


def _encode_words(tokenizer: Any, items: Sequence[Any], limit: int) -> list[Encoded]:
    """Each word is represented by its first token."""
    sentences = [words_of(item) for item in items]
    if not getattr(tokenizer, "is_fast", False) or None in sentences:
        raise ValueError(
            "Labels per word need a fast tokenizer, and a text or a list of words per row."
        )
    # Byte-level tokenizers mark a word's start by its space, which splitting has removed.
    backend = repr(tokenizer.backend_tokenizer.pre_tokenizer)
    space = (
        " " if "ByteLevel" in backend and not getattr(tokenizer, "add_prefix_space", False) else ""
    )
    spaced = [[space + _well_formed(word) for word in words or []] or [""] for words in sentences]
    rows, batch = _tokenize(tokenizer, [spaced], limit, is_split_into_words=True)
    aligned = []
    for place, (row, words) in enumerate(zip(rows, sentences, strict=True)):
        owners = list(enumerate(batch.word_ids(place)))
        starts = {word: token for token, word in reversed(owners) if word is not None}
        count = max(starts, default=-1) + 1 if row.truncated else len(words or [])
        positions, token = [], 0
        for word in range(count):  # a word of no tokens, such as a control character, borrows one
            positions.append(token := starts.get(word, token))
        aligned.append(
            Encoded(row.tensors, torch.tensor(positions, dtype=torch.long), row.truncated)
        )
    return aligned
