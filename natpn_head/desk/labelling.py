"""Hands out the inputs to label, one person each, and takes what they say."""

import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from natpn_head.basics.notices import listed
from natpn_head.desk.applying import of_known_classes
from natpn_head.desk.desk import ConflictError, Desk
from natpn_head.desk.log import DROP, JUNK, LABEL, SKIP, TRAINING, Entry, hash_of
from natpn_head.desk.marks import VERDICTS, Vocabulary
from natpn_head.desk.shortlist import MOST_MEMBERS, card_of, case_of, shown

# How long an input stays one person's. A closed tab must not hold it for ever.
LEASE_SECONDS = 600
# One input in this many comes from the uniform sample, until that has plenty of labels.
SAMPLE_EVERY, PLENTY = 4, 300
# A new shortlist is started once so few of its inputs are left.
LOW_WATER, MOST_SUSPECTS = 10, 30
SOURCES = ("both", "hard", "sample")


@dataclass(frozen=True)
class Lease:
    """The input that one person is looking at, the hash of its copies, and since when."""

    id: str
    copies: str
    time: float

    @classmethod
    def on(cls, entry: Entry) -> "Lease":
        return cls(entry.id, hash_of(entry.item), time.monotonic())


class Labelling:
    """Any thread may call it. `training` has the inputs of training rows by id, where they are known."""

    def __init__(self, desk: Desk, training: Mapping[str, Any]) -> None:
        self._desk, self._log, self._training = desk, desk.log, training
        self._leases: dict[str, Lease] = {}
        self._handed_out = 0
        self._lock = threading.RLock()

    def vocabulary(self) -> Vocabulary:
        model, version = self._desk.live
        return Vocabulary.of(model._scorer(), self._log.labels(version.applied))

    def labels_lacking(self) -> int:
        """How many more labels of the uniform sample the wanted guarantees need at the least."""
        desk = self._desk
        return max(
            desk.rates.labels_needed() - len(of_known_classes(desk.live.model, self._log.sample())),
            0,
        )

    def next(self, labeller: str, source: str) -> dict[str, Any] | None:
        """The card of this person's input, which stays theirs until it has a mark. None if none is left."""
        if source not in SOURCES:
            raise ValueError(f"source={source!r:.60} is unknown; use one of {list(SOURCES)}.")
        desk = self._desk
        desk.flush()
        with self._lock:
            if (entry := self._held_by(labeller, source) or self._free(source)) is None:
                return None
            self._leases[labeller] = Lease.on(entry)
        scorer, cases = desk.live.model._scorer(), {case.id: case for case in desk.shortlist.cases}
        case = cases.get(entry.id) or case_of(scorer, entry, desk.run)
        card = card_of(scorer, case, entry.item, self._input_of)
        card["likely"] = list(VERDICTS.get(scorer.task, card["likely"]))
        return card | {"is_sampled": entry.lot is not None, "is_ranked": entry.id in cases}

    def mark(
        self, labeller: str | None, ids: list[str], mark: str, label: Any, is_new: bool
    ) -> int:
        """Marks these inputs in one step, and counts them.

        A `labeller` leaves alone those that someone else has marked meanwhile; feedback does not.
        """
        if mark not in (LABEL, JUNK, SKIP, DROP):
            raise ValueError(f"mark={mark!r:.60} is unknown; use label, junk, skip or drop.")
        if any(mark == (JUNK if name.startswith(TRAINING) else DROP) for name in ids):
            raise ValueError("Only a training row can be dropped, and only a logged input be junk.")
        self._desk.flush()
        with self._lock:
            label = self.vocabulary().checked(label, is_new) if mark == LABEL else None
            entries = self._entries(ids)
            if labeller is not None and not (entries := [x for x in entries if x.mark is None]):
                raise ConflictError("Someone else has just labelled that.")
            self._log.mark(entries, mark, label, labeller)
        return len(entries)

    def undo(self, labeller: str) -> int:
        """Takes back this person's last step, and counts its inputs. A single one is theirs again."""
        with self._lock:
            entries = self._log.undo(labeller, self._desk.live.version.applied)
            if not entries:
                raise ConflictError("There is nothing to undo since the last Apply.")
            self._desk.withdraw(entries[0].step)
            if len(entries) == 1:
                self._leases[labeller] = Lease.on(entries[0])
        return len(entries)

    def topics(self) -> dict[str, Any]:
        """The new topics that still have unmarked members, and the suspect training rows."""
        desk, topics = self._desk, []
        desk.flush()
        if desk.shortlist.is_outdated(self._log.newest()):
            desk.rank()
        audit, scorer = desk.audit(), desk.live.model._scorer()
        is_working = desk.is_ranking or desk.is_auditing
        for topic in desk.shortlist.topics:
            found = {x.id: x for x in self._log.open_entries(len(topic.members), topic.members)}
            if len(names := [name for name in topic.members if name in found]) > 1:
                members = [{"id": x, **shown(scorer, found[x].item)} for x in names[:MOST_MEMBERS]]
                topics.append({"keywords": topic.keywords, "size": len(names), "members": members})
        rows = {f"{TRAINING}{row.id}": row for row in audit or [] if row.problem}
        settled = self._log.entries(rows)
        suspects = [
            {"id": name, "label": row.label, "suggestion": row.suggestion, "problem": row.problem}
            | {"row": row.id, **shown(scorer, self._input_of(row.id))}
            for name, row in [pair for pair in rows.items() if pair[0] not in settled][
                :MOST_SUSPECTS
            ]
        ]
        return {"topics": topics, "suspects": suspects, "is_working": is_working}

    def _entries(self, ids: list[str]) -> list[Entry]:
        """The inputs with these ids: logged, lately answered, or suspect training rows."""
        rows = {f"{TRAINING}{row.id}" for row in self._audited(ids)}
        found = {name: Entry(name, name, None, time.time(), False) for name in rows}
        found |= self._desk.intake.recall(ids) | self._log.entries(ids)
        if absent := [name for name in ids if name not in found]:
            raise LookupError(
                f"No input has the id {listed(absent, 3):.200}. It was never given, or its input has "
                "been dropped: one that is accepted is remembered only for a while."
            )
        return [found[name] for name in dict.fromkeys(ids)]

    def _audited(self, ids: list[str]) -> list[Any]:
        return list(self._desk.audit() or []) if any(x.startswith(TRAINING) for x in ids) else []

    def _input_of(self, row_id: Any) -> Any:
        """A training row's input, if the log or the training data has it."""
        logged = self._log.entries([str(row_id)])
        return logged[str(row_id)].item if logged else self._training.get(str(row_id))

    def _held_by(self, labeller: str, source: str) -> Entry | None:
        """The input that this person already has, if it is still open. Lapsed leases end here."""
        oldest = time.monotonic() - LEASE_SECONDS
        self._leases = {name: own for name, own in self._leases.items() if own.time > oldest}
        lease = self._leases.pop(labeller, None)
        entry = lease and self._log.entries([lease.id]).get(lease.id)
        if not entry or entry.mark is not None:
            return None
        return entry if source in ("both", "hard" if entry.lot is None else "sample") else None

    def _free(self, source: str) -> Entry | None:
        """An input that nobody has: from the sample if it is its turn, else the best hard one."""
        self._handed_out += 1
        ids, copies = (
            {getattr(x, name) for x in self._leases.values()} for name in ("id", "copies")
        )
        is_due = source == "both" and not self._handed_out % SAMPLE_EVERY
        is_due = is_due and (len(self._log.sample()) < PLENTY or self.labels_lacking() > 0)
        if (source == "sample" or is_due) and (entry := self._log.draw(ids)):
            return entry
        if source == "sample":
            return None
        entry = next((x for x in self._hard() if hash_of(x.item) not in copies), None)
        return entry or (self._log.draw(ids) if source == "both" else None)

    def _hard(self) -> Iterator[Entry]:
        """The shortlist's open inputs in order; then, while a new one is made, the newest others."""
        desk = self._desk
        ranked = [case.id for case in desk.shortlist.cases]
        found = {entry.id: entry for entry in self._log.open_entries(len(ranked), ranked)}
        others = (
            self._log.open_entries(LOW_WATER + len(found) + len(self._leases))
            if len(found) < LOW_WATER
            else []
        )
        if any(entry.id not in found for entry in others):
            desk.rank()
        yield from (found[name] for name in ranked if name in found)
        yield from others
