"""The review workflow: which inputs a person should look at, and what their answers change."""

from typing import Any, NamedTuple

from natpn_head.encoding.batches import Pass
from natpn_head.review.results import Discovery, Explanation, Group
from natpn_head.review.selection import worth_a_look, worth_labelling
from natpn_head.state import FitState
from natpn_head.verbs.correct import forget, relabel
from natpn_head.verbs.fit import Request
from natpn_head.verbs.review import discover_in, explain_traffic, read_traffic
from natpn_head.verbs.scorers import OneScorer
from natpn_head.verbs.update import update


class Case(NamedTuple):
    """An input to look at: its place among the inputs, why it got its decision, and its group."""

    row: int
    why: Explanation
    group: Group | None


def cases_to_review(
    scorer: OneScorer, inputs: Any, most: int, neighbours: int, run: Pass
) -> tuple[list[Case], Discovery]:
    """Up to `most` cases, group by group, and all the new groups. The backbone runs once."""
    sample = scorer.state.memory.sample("review")
    source, traffic = read_traffic(scorer, inputs, "review", run)
    if sample.rests_on_names:
        found, rows = Discovery([], [-1] * len(traffic)), worth_labelling(traffic, sample, most)
    else:
        found = discover_in(scorer, source, traffic, sample)
        rows = worth_a_look(traffic, sample, found, most)
    groups = [None if found.groups[row] < 0 else found[found.groups[row]] for row in rows]
    reasons = explain_traffic(scorer, traffic.take(rows), neighbours)
    return list(map(Case, rows.tolist(), reasons, groups)), found


def with_answers(
    scorer: OneScorer, corrections: dict[Any, Any], dropped: list[Any], added: Request
) -> FitState:
    """Relabels rows by id, forgets the `dropped` ids, and learns the `added` rows and strays."""
    if corrections:
        scorer = scorer.with_state(relabel(scorer, corrections, added.order))
    if dropped:
        scorer = scorer.with_state(forget(scorer, dropped, None))
    return update(scorer, added) if added.source.count() or added.unfamiliar else scorer.state
