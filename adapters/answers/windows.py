"""Runs an encoder over a text of any length, in overlapping windows, as if it had read it whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from natpn_adapters.answers.kind import Kind
from natpn_adapters.answers.summaries import at_depths, stacked
from natpn_adapters.hugging_face.texts import positions_of, tokenizing
from natpn_head.adapter import Encoded
from natpn_head.encoding.batches import digest

# In tokens: the most that neighbouring windows share, and the longest text, whose states are held.
OVERLAP, MOST_TOKENS = 128, 50_000
FEWEST_WINDOWS_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class Passage(Encoded):
    """A tokenized `text`, perhaps after a question. `own` is the range of its tokens."""

    text: str
    offsets: list[tuple[int, int]]
    own: range


class Read(NamedTuple):
    """Per token: its (4, W) states, its logits, and those of the first token of its window."""

    states: Tensor
    logits: Tensor
    opening: Tensor


class Windowed(Kind):
    """A kind whose model gives logits for each token of a text."""

    @property
    def window(self) -> int:
        most = positions_of(self.model)
        return int(min(self.max_length or self.processor.model_max_length, most, MOST_TOKENS))

    def check_settings(self) -> None:
        super().check_settings()
        if not self.processor.is_fast:
            raise ValueError("This tokenizer gives no character offsets. Pass a fast one.")

    def batch_key(self, row: Encoded) -> Any:
        return None

    def passage(self, *texts: str) -> Passage:
        """Tokenizes a text, or a question and a text."""
        with tokenizing:
            found = self.processor([texts[0]], *([x] for x in texts[1:]), verbose=False)
        encoding = found.encodings[0]
        places = [i for i, x in enumerate(encoding.sequence_ids) if x == len(texts) - 1]
        own = range(places[0], places[-1] + 1) if places else range(0)
        if len(own) > MOST_TOKENS:
            raise ValueError(f"This text is over the limit of {MOST_TOKENS:,} tokens. Split it.")
        if len(encoding) > self.window < 2 * (others := len(encoding) - len(own)):
            raise ValueError(
                f"The question takes {others:,} of the window's {self.window:,} tokens, which leaves "
                "too few for the context. Shorten it."
            )
        tensors = {name: torch.tensor(x[0] or [0]) for name, x in found.items()}
        tensors["digest"] = torch.tensor(digest(texts[-1].encode()))
        return Passage(tensors, text=texts[-1], offsets=encoding.offsets or [(0, 0)], own=own)

    def read(self, rows: Sequence[Passage]) -> list[Read]:
        """Each token is taken from the window in which it has most text on both sides."""
        windows = [(row, *own) for row in range(len(rows)) for own in self._windows(rows[row])]
        found: dict[int, Read] = {}
        step = max(len(rows), FEWEST_WINDOWS_AT_ONCE)
        for some in (windows[start : start + step] for start in range(0, len(windows), step)):
            cut = [
                {name: x[places] for name, x in rows[row].tensors.items() if x.ndim}
                for row, places, _ in some
            ]
            output = self.model(**self._padded(cut), output_hidden_states=True)
            logits = output.get("logits")
            if logits is None:
                logits = torch.stack([output.start_logits, output.end_logits], -1)
            layers = at_depths(output.get("decoder_hidden_states") or output.hidden_states[1:])
            for place, (row, places, is_best) in enumerate(some):
                own = logits[place, : len(places)].float()
                states = stacked([x[place, : len(places)] for x in layers]).to(own.device)
                read = Read(states, own, own[:1].expand_as(own))
                if len(places) == (length := len(rows[row].offsets)):
                    found[row] = read
                    continue
                if row not in found:
                    found[row] = Read(*(x.new_zeros(length, *x.shape[1:]) for x in read))
                for whole, part in zip(found[row], read, strict=True):
                    whole[places[is_best]] = part[is_best]
        return [found[row] for row in range(len(rows))]

    def _windows(self, row: Passage) -> list[tuple[Tensor, Tensor]]:
        """Each window's places among the row's tokens, and a mask of those to take from it."""
        places, own = torch.arange(len(row.offsets)), row.own
        if len(places) <= self.window:
            return [(places, places >= 0)]
        room = self.window - (len(places) - len(own))
        starts = [*range(own.start, own.stop - room, room - min(OVERLAP, room // 2))]
        starts.append(own.stop - room)
        nearest = (places[:, None] - torch.tensor(starts) - room // 2).abs().argmin(1)
        is_shared = (places < own.start) | (places >= own.stop)
        masks = [is_shared | ((places >= start) & (places < start + room)) for start in starts]
        return [(places[mask], nearest[mask] == number) for number, mask in enumerate(masks)]

    def _padded(self, rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        batch = self.arguments([x | {"attention_mask": x["input_ids"] * 0 + 1} for x in rows])
        is_padding = batch["attention_mask"] == 0
        ids = batch["input_ids"].masked_fill(is_padding, self.processor.pad_token_id or 0)
        return batch | {"input_ids": ids}
