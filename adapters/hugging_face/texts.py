"""Texts, pairs, lists of words and ready token ids, as unpadded rows."""

import itertools
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from tokenizers.normalizers import Lowercase
from torch import Tensor, nn

from natpn_adapters.hugging_face import tags, windows
from natpn_adapters.items import column_of
from natpn_head.adapter import Encoded
from natpn_head.basics.notices import warn

TEXT_COLUMNS = ("text", "sentence", "tokens", "words")
SECOND_TEXTS = re.compile(
    r"(question|query|answer|context|passage|premise|hypothesis|claim|title|sentence|text)[\W_]?\w?"
)
# Tokenizers that have no limit state a huge one.
NO_LIMIT = 1_000_000

POSITION_LIMITS = ("max_encoder_position_embeddings", "max_position_embeddings", "max_seq_len")
# A text is clipped before it is tokenized, this many tokens past the limit: clipping changes the
# last word's tokens, and WordPiece gives a word up to 100.
SPARE_TOKENS = 128
CHARACTERS_PER_TOKEN = 6

# A fast tokenizer keeps its truncation as state, and refuses concurrent changes to it.
tokenizing = threading.Lock()


def positions_of(model: Any) -> int:
    """The most tokens that a model can take."""
    config = model.config.get_text_config()
    positions = next((n for name in POSITION_LIMITS if (n := getattr(config, name, None))), -1)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts from past its padding
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    return min(positions, NO_LIMIT) if positions > 0 else NO_LIMIT


def check_ids(ids: Tensor, model: Any) -> None:
    """Ready ids must be in the model's table, if it has a plain one."""
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        return
    if type(table) is nn.Embedding and len(wrong := ids[(ids < 0) | (ids >= len(table.weight))]):
        raise ValueError(
            f"The token id {int(wrong[0])} is not among this model's {len(table.weight):,}. Use the "
            "model's own tokenizer."
        )


def words_of(item: Any) -> list[str] | None:
    text = column_of(item, TEXT_COLUMNS)
    if isinstance(text, str):
        return text.split()
    is_list = isinstance(text, list | tuple | np.ndarray) and all(isinstance(w, str) for w in text)
    return [str(word) for word in text] if is_list else None


@dataclass(frozen=True)
class TextEncoder:
    """Turns texts into rows of at most `limit` tokens, or with `chunks` into windows of that size.

    Without a tokenizer, `closing_ids` are the tokens that may end ready ids. `keeps_start` cuts a
    text's end whichever side the tokenizer prefers, since labels line up with the first words.
    """

    tokenizer: Any
    limit: int
    chunks: bool = False
    prompt: str = ""
    lower_case: bool = False
    closing_ids: tuple[int, ...] = ()
    keeps_start: bool = False

    def texts(self, items: Sequence[Any]) -> list[Encoded]:
        pairs = [_pair(item) for item in items]
        rows: dict[int, Encoded] = {}
        for size in (1, 2):
            if places := [i for i, pair in enumerate(pairs) if len(pair) == size]:
                found = self._texts([pairs[i] for i in places])
                rows |= dict(zip(places, found, strict=True))
        return [rows[place] for place in range(len(items))]

    def ids(self, tensors: dict[str, Tensor]) -> Encoded:
        """Strips the padding, on whichever side it is, and cuts as the tokenizer would."""
        ids = tensors["input_ids"]
        if ids.ndim != 1 or ids.is_floating_point():
            raise ValueError(
                f"Token ids are one integer sequence per input, not {ids.dtype} {tuple(ids.shape)}."
            )
        real = tensors.get("attention_mask", torch.ones_like(ids)) != 0
        if not real.any():
            raise ValueError("This input has no tokens: its attention mask is all zeros.")
        if "attention_mask" not in tensors and self._looks_padded(ids):
            warn(
                "These token ids look padded, and their padding is read as text. Pass a dict with "
                '"input_ids" and "attention_mask".'
            )
        kept, count = real, int(real.sum())
        if count > self.limit:
            start, stop = self._body(ids[real].tolist())
        if count > self.limit and not self.chunks:
            excess, ranks = count - self.limit, real.cumsum(0) - 1
            first = start if self._cuts_left else stop - excess
            kept = real & ((ranks < first) | (ranks >= first + excess))
        stripped = {n: x[kept] if x.shape[:1] == ids.shape else x for n, x in tensors.items()}
        stripped |= {"input_ids": ids[kept].long(), "attention_mask": real[kept].long()}
        positions = torch.where(kept, kept.cumsum(0) - 1, -1)
        row = Encoded(stripped, positions, bool((real != kept).any()))
        return windows.split(row, start, stop, self.limit) if kept.sum() > self.limit else row

    def _looks_padded(self, ids: Tensor) -> bool:
        pad, *others = (
            getattr(self.tokenizer, f"{x}_token_id", None) for x in ("pad", "bos", "eos")
        )
        return pad not in (None, *others) and pad in (int(ids[0]), int(ids[-1]))

    def words(self, items: Sequence[Any], tag_names: Sequence[str] = ()) -> list[Encoded]:
        """Rows with a position per word. `tag_names` are the outputs of a kept tagger, if any."""
        found = [words_of(item) for item in items]
        sentences = [words for words in found if words is not None]
        if not getattr(self.tokenizer, "is_fast", False) or len(sentences) < len(found):
            raise ValueError(
                "Labels per word need a fast tokenizer, and a text or a list of words per row."
            )
        given = [column_of(item, TEXT_COLUMNS) for item in items]
        is_raw = [bool(tag_names) and isinstance(text, str) for text in given]
        raw = self._tagged_texts(list(itertools.compress(given, is_raw)), tag_names)
        split = self._split_texts(
            [x for x, skip in zip(sentences, is_raw, strict=True) if not skip]
        )
        return [next(raw if is_text else split) for is_text in is_raw]

    def _tagged_texts(self, texts: list[str], tag_names: Sequence[str]) -> Iterator[Encoded]:
        """Tokenizes each text as it stands, so that a kept tagger gives its own tags."""
        prompt, cuts_right = self._plain(self.prompt), replace(self, keeps_start=True)
        plain = [prompt + self._plain(cuts_right._clipped(text)) for text in texts]
        rows, batch = cuts_right._tokenize([plain])
        for row, text, encoding in zip(rows, plain, batch.encodings, strict=True):
            words = tags.parts_of_words(text, len(prompt), encoding)
            while row.truncated and words and not words[-1]:
                words.pop()
            if len(encoding) > self.limit:
                whole = Encoded(row.tensors, torch.arange(len(encoding)))
                row = windows.split(whole, *self._body(encoding.ids), self.limit)
                moved = cast(Tensor, row.positions).tolist()
                words = [[p._replace(token=moved[p.token]) for p in parts] for parts in words]
            positions = torch.tensor(tags.usual_tokens(words), dtype=torch.long)
            yield tags.TaggedText(
                row.tensors, positions, row.truncated, words=words, tag_names=tag_names
            )

    def _split_texts(self, sentences: list[list[str]]) -> Iterator[Encoded]:
        """Tokenizes lists of words. Each word is read at its first token."""
        # Byte-level tokenizers mark a word's start by its space, which splitting has removed.
        is_bytes = "ByteLevel" in repr(self.tokenizer.backend_tokenizer.pre_tokenizer)
        space = " " if is_bytes and not getattr(self.tokenizer, "add_prefix_space", False) else ""
        lead, most = self.prompt.split(), None if self.chunks else 2 * self.limit
        spaced = [
            [space + self._plain(w) for w in lead + words[:most]] or [""] for words in sentences
        ]
        rows, batch = replace(self, keeps_start=True)._tokenize([spaced], is_split_into_words=True)
        for place, (row, words) in enumerate(zip(rows, sentences, strict=True)):
            owners = [None if w is None else w - len(lead) for w in batch.word_ids(place)]
            own = [(t, word) for t, word in enumerate(owners) if word is not None and word >= 0]
            starts = {word: token for token, word in reversed(own)}
            is_cut = row.truncated or len(words[:most]) < len(words)
            positions, token = [], 0
            # A word of no tokens, such as a control character, borrows one.
            for word in range(max(starts, default=-1) + 1 if is_cut else len(words)):
                positions.append(token := starts.get(word, token))
            row = Encoded(row.tensors, torch.tensor(positions, dtype=torch.long), is_cut)
            if len(owners) > self.limit:
                row = windows.split(row, own[0][0], own[-1][0] + 1, self.limit)
            yield row

    def prompt_tokens(self) -> int:
        """Counts the prompt's tokens and the special ones before it, as sentence-transformers does."""
        if not self.prompt or self.tokenizer is None:
            return 0
        ids = self._call([self._plain(self.prompt)])["input_ids"][0]
        return len(ids) - (bool(ids) and ids[-1] in self.tokenizer.all_special_ids)

    def check_room(self) -> None:
        taken = len(self._edges[0]) + len(self._edges[1])
        if self.limit - taken < 1:
            raise ValueError(
                f"max_length={self.limit} leaves no room for a text beside the {taken} tokens of the "
                "prompt and the tokenizer. Raise it, or shorten the prompt."
            )

    def _texts(self, pairs: list[tuple[str, ...]]) -> list[Encoded]:
        columns = [
            [self._plain(self._clipped(self.prompt * (side == 0) + pair[side])) for pair in pairs]
            for side in range(len(pairs[0]))
        ]
        rows, batch = self._tokenize(columns, return_special_tokens_mask=self.chunks)
        for place, row in enumerate(rows):
            if (count := len(row.tensors["input_ids"])) <= self.limit:
                continue
            start, stop = _longest_run(batch["special_tokens_mask"][place])
            start = max(start, self._body(batch["input_ids"][place])[0])
            # Of a pair, the shorter text is repeated in each window, if that leaves some room.
            has_room = len(columns) == 1 or count - (stop - start) <= 0.75 * self.limit
            rows[place] = (
                windows.split(row, start, stop, self.limit)
                if has_room
                else replace(self, chunks=False)._texts([pairs[place]])[0]
            )
        return rows

    def _plain(self, text: str) -> str:
        """The text in lower case if the model asks, and without half emojis, which crash it."""
        text = str(text) if text.isascii() else text.encode(errors="replace").decode()
        if not self.lower_case:
            return text
        # As in sentence-transformers: a tokenizer's own lowering, which spares special tokens.
        parts = self._special_tokens.split(text)
        parts[::2] = map(Lowercase().normalize_str, parts[::2])
        return "".join(parts)

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        """Matches, as a group, the tokens that the tokenizer finds before it normalizes a text."""
        added = getattr(self.tokenizer, "added_tokens_decoder", {}).values()
        spared = [re.escape(token.content) for token in added if not token.normalized]
        return re.compile(f"({'|'.join(spared) or '(?!)'})")

    def _clipped(self, text: str) -> str:
        """Enough of a text to give the same tokens once they are truncated."""
        wanted = self.limit + SPARE_TOKENS
        size = CHARACTERS_PER_TOKEN * wanted
        while not self.chunks and 2 * size < len(text):
            part = text[-size:] if self._cuts_left else text[:size]
            if len(self._call([self._plain(part)])["input_ids"][0]) > wanted:
                return part
            size *= 2
        return text

    @property
    def _cuts_left(self) -> bool:
        return not self.keeps_start and getattr(self.tokenizer, "truncation_side", None) == "left"

    @cached_property
    def _edges(self) -> tuple[list[int], list[int]]:
        """The tokens before a text, its prompt's too, and those after it."""
        if self.tokenizer is None:
            return [], []
        found = self._call(
            [self._plain(self.prompt.rstrip()), "a"], return_special_tokens_mask=True
        )
        stop = _longest_run(found["special_tokens_mask"][1])[1]
        prompt, after = found["input_ids"][0], found["input_ids"][1][stop:]
        return prompt[: len(prompt) - len(after)], after

    def _body(self, ids: list[int]) -> tuple[int, int]:
        """Where the text itself starts and stops."""
        before, after = self._edges
        after = after or [i for i in ids[-1:] if i in self.closing_ids]
        start = next((n for n, i in enumerate(before) if ids[n] != i), len(before))
        return start, len(ids) - (len(after) if ids[len(ids) - len(after) :] == after else 0)

    def _call(self, *columns: Any, **options: Any) -> Any:
        with tokenizing:
            side = self.tokenizer.truncation_side
            if self.keeps_start:
                self.tokenizer.truncation_side = "right"
            try:
                return self.tokenizer(*columns, verbose=False, **options)
            finally:
                self.tokenizer.truncation_side = side

    def _filler(self, name: str) -> int:
        """What stands in this field for a text that has no tokens, as "" may."""
        token = self.tokenizer.eos_token_id or self.tokenizer.unk_token_id or 0
        return {"input_ids": token, "attention_mask": 1}.get(name, 0)

    def _tokenize(self, columns: list[Any], **options: Any) -> tuple[list[Encoded], Any]:
        options |= {"truncation": not self.chunks, "return_attention_mask": True}
        batch = self._call(*columns, max_length=None if self.chunks else self.limit, **options)
        full = [i for i, ids in enumerate(batch["input_ids"]) if len(ids) >= self.limit]
        cut = set()
        if full and not self.chunks:
            again = [[column[i] for i in full] for column in columns]
            longer = self._call(*again, max_length=self.limit + 1, **options)["input_ids"]
            cut = {i for i, ids in zip(full, longer, strict=True) if len(ids) > self.limit}
        tensors = {}
        for name in (name for name in batch if name != "special_tokens_mask"):
            filled = [values or [self._filler(name)] for values in batch[name]]
            flat = np.fromiter(itertools.chain.from_iterable(filled), np.int64)
            tensors[name] = torch.from_numpy(flat).split([len(values) for values in filled])
        return [
            Encoded({n: x[i] for n, x in tensors.items()}, truncated=i in cut)
            for i in range(len(columns[0]))
        ], batch


def _longest_run(is_special: list[int]) -> tuple[int, int]:
    """Where the longest stretch without special tokens starts and stops."""
    marks = np.flatnonzero([1, *is_special, 1])
    longest = int(np.diff(marks).argmax())
    return int(marks[longest]), int(marks[longest + 1]) - 1


def is_pair(item: Any) -> bool:
    """Whether an input is two texts side by side, such as (query, passage)."""
    is_row = isinstance(item, tuple | list) or (isinstance(item, np.ndarray) and item.ndim == 1)
    return is_row and len(item) == 2 and all(isinstance(text, str) for text in item)


def _pair(item: Any) -> tuple[str, ...]:
    """An input's one or two texts."""
    if is_pair(item):
        return tuple(item)
    text = column_of(item, TEXT_COLUMNS)
    second = item.get("text_pair") if isinstance(item, Mapping) else None
    second = None if second != second else second  # a frame's empty cell
    if not isinstance(text, str) or not isinstance(second, str | None):
        found = f"has the columns {list(text)}" if isinstance(text, Mapping) else f"is {item!r:.60}"
        raise ValueError(
            f'This input {found}. Give a string, a tuple of two, or {{"text": ..., "text_pair": ...}}.'
        )
    return (text,) if second is None else (text, second)


def warn_of_unread_texts(item: Any) -> None:
    """A data set of pairs, such as QNLI, may have one column that we know and one that we do not."""
    if not isinstance(item, Mapping) or "text_pair" in item:
        return
    read = column_of(item, TEXT_COLUMNS)
    unread = [
        name
        for name, value in item.items()
        if SECOND_TEXTS.fullmatch(str(name).lower())
        and isinstance(value, str)
        and value is not read
    ]
    if unread and isinstance(read, str):
        warn(
            f"The column {unread[0]!r} is not read. For pairs of texts, name the columns "
            '"text" and "text_pair".'
        )
