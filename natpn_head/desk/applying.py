"""Fits the next version from what people have said, and calibrates it on the uniform sample."""

from dataclasses import dataclass
from typing import Any

from natpn_head.basics.limits import share
from natpn_head.calibration import DEFAULT_FALSE_ALARM, rows_needed
from natpn_head.calibration.error_bound import rows_to_prove
from natpn_head.desk.log import DROP, JUNK, LABEL, TRAINING, Entry
from natpn_head.encoding.batches import Pass
from natpn_head.learner import Learner
from natpn_head.verbs.audit import hashes_of
from natpn_head.verbs.changes import Changes, changes_between
from natpn_head.verbs.correct import remembered_among


@dataclass(frozen=True)
class Rates:
    """The guarantees that each new version should have."""

    false_alarm: float = DEFAULT_FALSE_ALARM
    max_error: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                share(name, value)

    def labels_needed(self) -> int:
        """How many labels of the sample they take at the least."""
        proof = 0 if self.max_error is None else rows_to_prove(self.max_error)
        return max(rows_needed(self.false_alarm), proof)


@dataclass(frozen=True)
class Candidate:
    """A model that is not live yet. `shortfall` says why it lacks a guarantee that was wanted."""

    model: Learner
    changes: Changes
    shortfall: str | None


def next_version(
    live: Learner,
    model: Learner,
    lessons: list[Entry],
    sample: list[Entry],
    rates: Rates,
    run: Pass,
) -> Candidate:
    """Teaches `model`, a copy of the `live` one, and compares the two."""
    options: dict[str, Any] = {"batch_size": run.batch_size, "progress": False}
    _teach(model, lessons, options)
    checks = _unseen([entry for entry in sample if entry.mark == LABEL], [live, model])
    shortfall, sampled = _calibrate(model, of_known_classes(model, checks), rates, options), None
    if items := [entry.item for entry in checks]:
        labels = [entry.label for entry in checks]
        sampled = live.predict(items, **options), model.predict(items, **options), labels
    return Candidate(model, changes_between(live._scorer(), model._scorer(), sampled), shortfall)


def of_known_classes(model: Learner, entries: list[Entry]) -> list[Entry]:
    """The labelled inputs of which a guarantee can speak: those of no class that the head lacks."""
    labelled, known = [entry for entry in entries if entry.mark == LABEL], model.classes
    if known is None:
        return labelled
    had = set(known)
    return [
        x for x in labelled if had.issuperset(x.label if isinstance(x.label, list) else [x.label])
    ]


def _teach(model: Learner, lessons: list[Entry], options: dict[str, Any]) -> None:
    suspects = {x.id.removeprefix(TRAINING): x for x in lessons if x.id.startswith(TRAINING)}
    # A version that was saved from outside may lack some of them.
    present = remembered_among(model._state().memory.sample("Apply"), list(suspects), [])[0]
    if changes := {name: suspects[name].label for name in present if suspects[name].mark == LABEL}:
        model.relabel(changes)
    new = [entry for entry in lessons if not entry.id.startswith(TRAINING)]
    if rows := [entry for entry in new if entry.mark == LABEL]:
        items, labels, groups = _columns(model, rows)
        model.update(items, labels, groups=groups, ids=[entry.id for entry in rows], **options)
    if junk := [entry for entry in new if entry.mark == JUNK]:
        items, _, groups = _columns(model, junk)
        model.update([], unfamiliar=items, groups=groups, ids=[x.id for x in junk], **options)
    model.forget([name for name in present if suspects[name].mark == DROP])


def _unseen(entries: list[Entry], models: list[Learner]) -> list[Entry]:
    """Those of the inputs of which no model was fitted on a copy."""
    if not entries:
        return []
    keys = hashes_of(models[0]._scorer(), [entry.item for entry in entries])
    seen = {key for model in models for key in model._state().memory.seen().tolist()}
    return [entry for place, entry in enumerate(entries) if keys[place] not in seen]


def _calibrate(
    model: Learner, entries: list[Entry], rates: Rates, options: dict[str, Any]
) -> str | None:
    """Gives the model as many of the guarantees as the sample can. Says why any is lacking."""
    if (lacking := rows_needed(rates.false_alarm) - len(entries)) > 0:
        if model.guarantees == vars(rates):
            return None
        return f"The guarantees need at least {lacking} more labels of the random sample."
    (items, labels, groups), failure = _columns(model, entries), None
    for max_error in dict.fromkeys([rates.max_error, None]):
        try:
            wanted: dict[str, Any] = {"false_alarm": rates.false_alarm, "max_error": max_error}
            model.calibrate(items, labels, groups=groups, **wanted, **options)
            break
        except ValueError as error:
            failure = str(error)
    return failure


def _columns(model: Learner, entries: list[Entry]) -> tuple[list[Any], Any, Any]:
    """Their inputs, labels and groups, as `update` takes them. One without a group is its own."""
    labels = None if model.task == "anomaly" else [entry.label for entry in entries]
    has_groups = any(entry.group is not None for entry in entries)
    groups = [entry.id if entry.group is None else entry.group for entry in entries]
    return [entry.item for entry in entries], labels, groups if has_groups else None
