"""`explain`, `discover` and `select`: what to do about traffic. An ensemble compares inputs with
its first member's rows.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from natpn_head.basics.notices import warn
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.fitting.sample import Sample
from natpn_head.review.describing import described
from natpn_head.review.grouping import new_groups
from natpn_head.review.reasons import explanations
from natpn_head.review.results import Discovery, Explanations, Selection
from natpn_head.review.selection import worth_labelling
from natpn_head.review.traffic import Traffic, plain_values
from natpn_head.verbs.scorers import Scorer


def explain(scorer: Scorer, inputs: Any, k: int, run: Pass) -> Explanations:
    _check_count("k", k)
    return explain_traffic(scorer, read_traffic(scorer, inputs, "explain", run)[1], k)


def discover(scorer: Scorer, inputs: Any, run: Pass) -> Discovery:
    sample = rows_to_compare(scorer, "discover")
    source, traffic = read_traffic(scorer, inputs, "discover", run)
    return discover_in(traffic, sample, partial(scorer.members[0].encoder.display, source))


def select(scorer: Scorer, inputs: Any, n: int, run: Pass) -> Selection:
    _check_count("n", n)
    sample = rows_to_compare(scorer, "select")
    traffic = read_traffic(scorer, inputs, "select", run)[1]
    if not n or not len(traffic):
        return Selection({})
    positions = worth_labelling(traffic, sample, int(n))
    chosen = traffic.take(positions).prediction
    answers = zip(plain_values(scorer.labels, chosen._scores.value), chosen.decision, strict=True)
    return Selection(dict(zip(positions.tolist(), answers, strict=True)))


def read_traffic(scorer: Scorer, inputs: Any, verb: str, run: Pass) -> tuple[Source, Traffic]:
    require_whole_inputs(scorer, verb)
    scorer.check_weights()
    source = scorer.source(inputs)
    if source.shuffled:
        raise ValueError(
            f"This DataLoader shuffles, so what {verb} gives would not match its rows. Use "
            "shuffle=False, or pass its data set."
        )
    scores = scorer.score(source, replace(run, keyed=True), latents=True)
    return source, Traffic(scorer.prediction(scores))


def explain_traffic(scorer: Scorer, traffic: Traffic, k: int) -> Explanations:
    state = scorer.members[0].state
    if not len(traffic):
        return Explanations()
    if k and state.memory.kept is None:
        warn(f"No neighbours can be shown, as {state.memory.file} was not in the saved folder.")
    shift = None if state.shift is None else state.shift.on_cpu()
    return explanations(traffic, state.memory.kept, shift, int(k))


def discover_in(
    traffic: Traffic, sample: Sample, display: Callable[[list[int]], list[Any]]
) -> Discovery:
    return described(*new_groups(traffic, sample), display) if len(traffic) else Discovery([], [])


def rows_to_compare(scorer: Scorer, verb: str) -> Sample:
    require_whole_inputs(scorer, verb)
    return scorer.members[0].state.memory.sample(verb)


def require_whole_inputs(scorer: Scorer, verb: str) -> None:
    if scorer.labels.per_position:
        raise ValueError(
            f"{verb} compares whole inputs, and this head predicts per token or pixel. Use "
            'predict for its positions, or fit a second head with pooling="mean".'
        )


def _check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise ValueError(f"{name}={value!r} is not valid; use a whole number, 0 or more.")
