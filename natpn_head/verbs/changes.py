"""What a new fit would change, measured on labelled rows that neither head was fitted on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from natpn_head.basics.notices import listed
from natpn_head.data.rows import Batch, Inputs, at_most
from natpn_head.fitting.fit import fit_head
from natpn_head.labels import Label
from natpn_head.prediction import Prediction
from natpn_head.review.traffic import plain_values
from natpn_head.verbs.fit import state_of
from natpn_head.verbs.scorers import OneScorer, scored_batch

# Fewer rows than this show nothing. Of the new rows, a third are held out for a trial.
FEWEST_ROWS, TRIAL_SHARE = 10, 1 / 3


@dataclass(frozen=True)
class Outcome:
    """How one head does. `errors` are 0 or 1 for labels, and absolute errors for numbers."""

    errors: np.ndarray
    accepted: np.ndarray

    @classmethod
    def of(cls, p: Prediction, truths: list[Any], task: str) -> "Outcome":
        accepted, family = np.array(p.decision) == "accept", p._family
        if task == "anomaly":  # the rows are good ones
            return cls(1.0 * ~accepted, accepted)
        if task == "answers":  # the labels judge answers that no head changes
            return cls(1.0 - np.array(truths), accepted)
        if p.classes is None:
            errors = family.errors(p.value, p._labels.encode(truths)).reshape(len(p), -1).mean(1)
            return cls(errors.numpy(), accepted)
        pairs = zip(p.value, truths, strict=True)
        wrong = [set(x) != set(y) if isinstance(y, list) else x != y for x, y in pairs]
        return cls(1.0 * np.array(wrong), accepted)


@dataclass(frozen=True)
class Changes:
    """The classes that come and go, with their rows; and both heads' outcomes on the `rows` named."""

    added: dict[Label, int]
    removed: list[Label]
    rows: str
    before: Outcome | None
    after: Outcome | None
    has_numbers: bool

    def lines(self) -> list[str]:
        """The changes, in sentences."""
        each = [f"{name} ({count:,} row{'s' * (count != 1)})" for name, count in self.added.items()]
        said = [f"New classes: {', '.join(each)}." if each else "No class is added."]
        said += [f"These classes go: {listed(self.removed)}."] if self.removed else []
        if self.before is None or self.after is None:
            return [
                *said,
                "There are too few labelled rows that neither version has seen to compare them.",
            ]
        own, form = (self.before, self.after), ".3g" if self.has_numbers else ".1%"

        def both(of: Any, form: str = ".1%") -> str:
            return " to ".join(f"{of(one):{form}}" for one in own)

        said.append(f"On {len(self.after.errors):,} {self.rows}:")
        if self.has_numbers:
            said.append(f"The mean error goes from {both(lambda x: x.errors.mean(), form)}.")
        else:
            mended, broken = ((a.errors > b.errors).sum() for a, b in (own, own[::-1]))
            said.append(
                f"Right answers go from {both(lambda x: 1 - x.errors.mean())}: {mended:,} are "
                f"mended, and {broken:,} become wrong."
            )
        said.append(f"Accepted inputs go from {both(lambda x: x.accepted.mean())}.")
        if all(x.accepted.any() for x in own):
            said.append(
                f"Their errors go from {both(lambda x: x.errors[x.accepted].mean(), form)}."
            )
        return said


def changes_between(
    old: OneScorer, new: OneScorer, sampled: tuple[Prediction, Prediction, list[Any]] | None = None
) -> Changes:
    """Compares two heads on their predictions for a labelled sample, or without one in a trial."""
    sample = new.state.memory.sample("update")
    had, has = set(old.labels.classes), set(new.labels.classes)
    counts = sample.totals() if new.family.strata else sample.table.targets.sum(0)
    added = {x: int(counts[i]) for i, x in enumerate(new.labels.classes) if x not in had}
    removed = [label for label in old.labels.classes if label not in has]
    rows = "inputs of the random sample, which neither version was fitted on"
    if sampled is None or len(sampled[2]) < FEWEST_ROWS:
        sampled, rows = _trial(old, new), "of the new rows, which a trial fit left out"
    outcomes = [Outcome.of(p, sampled[2], old.task) for p in sampled[:2]] if sampled else [None] * 2
    has_numbers = not old.labels.has_classes and old.task not in ("anomaly", "answers")
    return Changes(added, removed, rows, outcomes[0], outcomes[1], has_numbers)


@torch.no_grad()
def _trial(old: OneScorer, new: OneScorer) -> tuple[Prediction, Prediction, list[Any]] | None:
    """Fits the new head again without some groups of its new rows, and scores those with both."""
    before, sample = old.state.memory.sample("update"), new.state.memory.sample("update")
    table = sample.table
    if table.locations is not None or new.task in ("anomaly", "answers"):
        return None  # the memory has only part of what such heads read
    is_new = ~torch.isin(table.keys, before.seen) & ~torch.isin(table.groups, before.table.groups)
    groups = table.groups[is_new & table.labelled].unique()
    is_held = torch.isin(table.groups, groups[at_most(len(groups), int(TRIAL_SHARE * len(groups)))])
    is_held = torch.isin(table.keys, table.keys[is_held]) & is_new & table.labelled
    if is_held.sum() < FEWEST_ROWS:
        return None
    rest, rows, context = (
        replace(sample, table=table.take(~is_held)),
        table.take(is_held),
        new.context(),
    )
    trial = state_of(fit_head(rest, new.labels, context), new.encoder, context, old.state)
    places = torch.arange(len(rows))
    inputs = Inputs(indices=places, truncated=torch.zeros(len(rows), dtype=torch.bool))
    items = replace(rows.map(lambda x: x.to(new.encoder.device)), owners=places)
    first, second = (
        scorer.prediction(scored_batch(Batch(inputs, [], items), scorer.state.answer))
        for scorer in (old, new.with_state(trial))
    )
    return first, second, plain_values(new.labels, rows.targets)
