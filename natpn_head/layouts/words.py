"""The layout in which each word of a text, or each given token, is an item."""

from collections.abc import Sequence
from typing import Any

from natpn_head.adapter import Adapter, Encoded
from natpn_head.data.rows import Batch, Inputs, Reading
from natpn_head.data.source import Source
from natpn_head.labels.base import is_sequence
from natpn_head.layouts.base import Layout
from natpn_head.layouts.grid import split_positions


class Words(Layout):
    """A location is a word's index in its text. The adapter says at which token a word is read."""

    name = "words"
    read_padded = Layout.read

    def check_inputs(self, adapter: Adapter, source: Source) -> None:
        for index, (item, label) in enumerate(source):
            count = adapter.count_positions(item)
            if count is not None and is_sequence(label) and len(label) != count:
                raise ValueError(
                    f"Row {index} has {len(label)} labels for {count} words or tokens. Give one "
                    "label for each, with -100 for those to ignore."
                )

    def split(self, reading: Reading, rows: Sequence[Encoded], inputs: Inputs) -> Batch:
        return split_positions(reading, rows, inputs)

    def show(self, shown: Any, location: Any) -> Any:
        words = shown.split() if isinstance(shown, str) else []
        return words[location] if location < len(words) else shown
