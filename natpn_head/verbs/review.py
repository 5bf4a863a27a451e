"""`explain`, `discover` and `select`. An ensemble compares inputs with its first member's rows."""

from dataclasses import replace
from numbers import Integral
from typing import Any

from natpn_head.basics.notices import warn
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.layouts.base import unpadded
from natpn_head.review.describing import described
from natpn_head.review.grouping import new_groups
from natpn_head.review.reasons import explanations
from natpn_head.review.results import Discovery, Explanations, Selection
from natpn_head.review.selection import worth_labelling
from natpn_head.review.traffic import Traffic
from natpn_head.verbs.scorers import Scorer, latents


def explain(scorer: Scorer, inputs: Any, k: int, run: Pass) -> Explanations:
    _check_count("k", k)
    return explain_traffic(scorer, read_traffic(scorer, inputs, "explain", run)[1], k)


def discover(scorer: Scorer, inputs: Any, run: Pass) -> Discovery:
    sample = scorer.members[0].state.memory.rows("discover")
    return discover_in(scorer, *read_traffic(scorer, inputs, "discover", run), sample)


def select(scorer: Scorer, inputs: Any, n: int, run: Pass) -> Selection:
    """The inputs that own the items most worth labelling."""
    _check_count("n", n)
    sample = scorer.members[0].state.memory.sample("select")
    traffic = read_traffic(scorer, inputs, "select", run)[1]
    if not n or not len(traffic):
        return Selection({})
    chosen = traffic.take(worth_labelling(traffic, sample, int(n)))
    answers = zip(chosen.values, chosen.prediction.decision, chosen.locations, strict=True)
    return Selection(dict(zip(chosen.scores.owners.tolist(), answers, strict=True)))


def read_traffic(scorer: Scorer, inputs: Any, verb: str, run: Pass) -> tuple[Source, Traffic]:
    """Scores inputs in one pass, and keeps their items' latents."""
    scorer.check_weights()
    source = scorer.source(inputs)
    if source.shuffled:
        raise ValueError(
            f"This DataLoader shuffles, so what {verb} gives would not match its rows. Use "
            "shuffle=False, or pass its data set."
        )
    return source, scorer.traffic(scorer.study(source, run, latents))


def explain_traffic(scorer: Scorer, traffic: Traffic, k: int) -> Explanations:
    """Explains items that `read_traffic` has scored."""
    state = scorer.members[0].state
    if not len(traffic):
        return Explanations()
    if k and state.memory.kept is None:
        warn(f"No neighbours can be shown, as {state.memory.file} was not in the saved folder.")
    shift = None if state.shift is None else state.shift.on_cpu()
    known = "the named classes" if scorer.has_only_names() else "the training rows"
    return explanations(traffic, state.memory.comparable, shift, int(k), known)


def discover_in(scorer: Scorer, source: Source, traffic: Traffic, sample: Sample) -> Discovery:
    """Groups the items. A group's examples are their owners, and `groups` is put back into inputs."""
    if not len(traffic):
        return Discovery([], [])
    scores, layout, locations = traffic.scores, scorer.layout, traffic.locations

    def display(rows: list[int]) -> list[Any]:
        shown = scorer.members[0].encoder.display(source, scores.owners[rows].tolist())
        return [layout.show(own, locations[row]) for own, row in zip(shown, rows, strict=True)]

    groups, gaps = new_groups(traffic, sample)
    of_items = described(groups, gaps, display)
    found = [replace(x, examples=scores.owners[x.examples].tolist()) for x in of_items]
    numbers, mask = (layout.spread(x, scores, traffic.inputs) for x in (groups, groups >= -1))
    nested = unpadded(numbers.tolist(), mask.numpy() if mask.ndim > 1 else None)
    return Discovery(found, nested, mask.ndim)


def _check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise ValueError(f"{name}={value!r} is not valid; use a whole number, 0 or more.")
