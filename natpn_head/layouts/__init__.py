"""The kinds of item by name, and which one a fit takes. A new kind is a file and a line here."""

from typing import Any

from natpn_head.adapter import Adapter
from natpn_head.labels import Labels
from natpn_head.labels.base import is_sequence, rank_of
from natpn_head.labels.masks import Mask
from natpn_head.layouts.answered import AnsweredInputs
from natpn_head.layouts.base import Layout
from natpn_head.layouts.grid import Grid
from natpn_head.layouts.inspected import InspectedInputs
from natpn_head.layouts.whole import WholeInputs
from natpn_head.layouts.words import Words

__all__ = ["GRID", "LAYOUTS", "TASK_LAYOUTS", "WHOLE", "Layout"]

WHOLE, WORDS, GRID = WholeInputs(), Words(), Grid()
# The tasks that bring a layout of their own.
TASK_LAYOUTS: dict[str, Layout] = {"anomaly": InspectedInputs(), "answers": AnsweredInputs()}
LAYOUTS: dict[str, Layout] = {x.name: x for x in (WHOLE, WORDS, GRID, *TASK_LAYOUTS.values())}


def layout_of_backbone(adapter: Adapter, first: Any, known: Labels, rows: list[Any]) -> Layout:
    """By the pooling that the user chose, or else by the classifier or the form of the labels."""
    has_positions = adapter.pooling == "none"
    if adapter.pooling is None:
        has_positions = adapter.keep_classifier and adapter.predicts_per_position()
        if known.has_classes and not known.depth():
            has_positions |= any(map(_holds_several_classes, rows[:100]))
        else:
            has_positions |= bool(rows) and rank_of(rows[0]) >= 2
    if not has_positions:
        return WHOLE
    return GRID if adapter.count_positions(first) is None else WORDS


def layout_of_features(has_positions: bool, usual: Layout = WHOLE) -> Layout:
    """Features show their own layout. That is the head's `usual` one, unless their rank differs."""
    if has_positions == usual.per_position:
        return usual
    return GRID if has_positions else WHOLE


def _holds_several_classes(label: Any) -> bool:
    return isinstance(label, Mask) or (is_sequence(label) and max(len(label), rank_of(label)) > 1)
