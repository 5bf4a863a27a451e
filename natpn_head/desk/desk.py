"""One head under review: its log, its live version, and the slow work that changes either."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from natpn_head.basics.notices import listed
from natpn_head.basics.threads import in_own_thread
from natpn_head.desk.applying import Candidate, Rates, next_version
from natpn_head.desk.forgetting import forget_everywhere
from natpn_head.desk.intake import Intake
from natpn_head.desk.log import Caps, Log, group_name
from natpn_head.desk.shortlist import Shortlist, shortlist_of
from natpn_head.desk.versions import Version, Versions, after
from natpn_head.encoding.batches import Pass
from natpn_head.layouts.whole import WholeInputs
from natpn_head.learner import Learner
from natpn_head.loading import opened_version
from natpn_head.review.results import Audit
from natpn_head.saving.folder import version_of

T = TypeVar("T")

TICK_SECONDS, TICKS_PER_TRIM = 0.5, 1200
# How many of the newest open inputs are ranked. Pictures and sounds take the backbone longer.
MOST_RANKED, MOST_FILES_RANKED = 3000, 500
log = logging.getLogger("uvicorn.error")


class ConflictError(ValueError):
    """A request that made sense until someone else changed the head or the labels."""


class Live(NamedTuple):
    model: Learner
    version: Version


@dataclass(frozen=True)
class Proposal:
    """A candidate that awaits a yes, and its entry to be, which has no name yet."""

    candidate: Candidate
    draft: Version


class Desk:
    """Any thread may call it. Fits, rankings and swaps take turns.

    `load` opens a folder as a model. `admit` gets each new one before it is live, and may refuse it
    by raising. `on_swap` gets it, with its version's name, as it goes live.
    """

    def __init__(
        self,
        head: Path,
        folder: Path,
        load: Callable[[Path], Any],
        caps: Caps,
        sample_share: float,
        batch_size: int,
    ) -> None:
        self._load, self.run = load, Pass(batch_size, False)
        model, name = opened_version(head, self._opened)
        self.log = Log(folder)
        self.versions, self.intake = (
            Versions(head, folder, self.log),
            Intake(self.log, caps, sample_share),
        )
        self.live = Live(model, self._entry_of(name))
        self.admit: Callable[[Learner], None] = lambda _: None
        self.on_swap: Callable[[Learner, str], None] = lambda *_: None
        self.on_forget: Callable[[], Any] = lambda: None
        self.shortlist = Shortlist()
        self.proposal: Proposal | None = None
        # Why the head that was last saved from outside is not served.
        self.refusal: str | None = None
        self._refused = ""
        self._audit: Future[Audit] | None = None
        self._ranking: Future[None] | None = None
        # The earliest step that was undone since the last Apply began.
        self._undone = math.inf
        self._worker, self._closing = ThreadPoolExecutor(1, "natpn-review"), threading.Event()
        self._clock = threading.Thread(target=self._tick, name="natpn-log", daemon=True)

    def start(self) -> None:
        self._clock.start()
        self.rank()

    def close(self) -> None:
        """Writes what is waiting. Slow work that is under way is left to finish or not."""
        self._closing.set()
        self._worker.shutdown(wait=False, cancel_futures=True)
        self.flush()

    def flush(self) -> None:
        self.intake.flush(self.live.version.applied)

    @property
    def rates(self) -> Rates:
        """The guarantees that are wanted: those of the last Apply or outside save that set any."""
        return Rates(**self.log.note("rates") or self.live.model.guarantees or {})

    @property
    def is_ranking(self) -> bool:
        return self._ranking is not None and not self._ranking.done()

    def rank(self) -> None:
        """Starts to make a new shortlist, unless one is being made."""
        if not self.is_ranking:
            self._ranking = self._queued(self._rank)

    def audit(self) -> Audit | None:
        """The live version's audit; None while it is being made, or if the head has too few rows."""
        if (audit := self._audit) is None:
            audit = self._audit = self._queued(lambda: self.live.model.audit())
        return audit.result() if audit.done() and audit.exception() is None else None

    @property
    def is_auditing(self) -> bool:
        return self._audit is not None and not self._audit.done()

    def propose(self, rates: Rates) -> Proposal:
        """Fits the next version beside the live one."""
        return self._in_turn(lambda: self._propose(rates))

    def withdraw(self, step: int | None = None) -> None:
        """Drops the proposal; with `step`, only if it may rest on that step, which was undone."""
        self._undone = min(self._undone, step or math.inf)
        if (proposal := self.proposal) and (step is None or step <= proposal.draft.applied):
            self.proposal = None

    def accept(self, made: float | None) -> Version:
        """Makes the proposal the live version. `made` is the time of the one that was shown."""
        return self._in_turn(lambda: self._accept(made))

    def roll_back(self, name: str) -> Version:
        """Makes a kept version the live one."""

        def restored() -> Version:
            version = self.versions.find(name)
            return self._make_live(self._opened(self.versions.folder_of(version)), version)

        return self._in_turn(restored)

    def forget(self, ids: Sequence[Any], groups: Sequence[Any]) -> tuple[int, int]:
        """Gives how many inputs were removed from the log, and how many versions changed."""

        def forgotten() -> tuple[int, int]:
            self.flush()
            names, owners = set(map(str, ids)), set(map(group_name, groups))
            recent = self.intake.drop(lambda x: x.id in names or group_name(x.group) in owners)
            counts = forget_everywhere(self.log, self.versions, self._opened, ids, groups)
            if not recent and not any(counts):
                raise LookupError(f"Neither the log nor any version has {listed([*ids, *groups])}.")
            self.proposal = None
            self.on_forget()
            self._follow()
            return counts

        return self._in_turn(forgotten)

    def _queued(self, work: Callable[[], T]) -> Future[T]:
        return self._worker.submit(lambda: in_own_thread(work).result())

    def _in_turn(self, work: Callable[[], T]) -> T:
        return self._queued(work).result()

    def _opened(self, folder: Path) -> Learner:
        """The model in a folder. Raises if it cannot be reviewed."""
        model = self._load(folder)
        if not isinstance(model, Learner):
            raise ValueError(f"{folder} is an ensemble. Review each member by itself.")
        if not isinstance(model._state().layout, WholeInputs):
            raise ValueError(f"{folder} predicts per token or pixel, so review it from Python.")
        model._state().memory.sample("review")
        return model

    def _entry_of(self, name: str) -> Version:
        """The version that was just loaded from the head's folder. On a full disk it is not kept."""
        try:
            if (version := self.versions.live()).name == name:
                return version
        except OSError as error:
            log.error("This version cannot be kept: %s", error)
        last = next(
            (x for x in self.versions.all() if x.name in (name, self.log.note("live"))), None
        )
        return Version(name, time.time(), "Not kept", *after(last))

    def _tick(self) -> None:
        """Writes the log, and watches the head's folder, until the desk closes."""
        ticks, following = 0, None
        while not self._closing.wait(TICK_SECONDS):
            self.intake.flush(self.live.version.applied, always_trims=not ticks % TICKS_PER_TRIM)
            ticks += 1
            with suppress(OSError, RuntimeError):  # the folder is gone for now, or the desk closed
                is_new = version_of(self.versions.head) not in (
                    self.live.version.name,
                    self._refused,
                )
                if is_new and (following is None or following.done()):
                    following = self._queued(self._follow)

    def _follow(self) -> None:
        """Serves what the head's folder now holds, if that is another version and can be served."""
        if (name := version_of(self.versions.head)) == self.live.version.name:
            return
        try:
            model, name = opened_version(self.versions.head, self._opened)
            self.admit(model)
        except Exception as error:  # whatever is wrong with it, the live one goes on
            self._refused, self.refusal = name, f"The head that was saved is not served: {error}"
            log.error("%s", self.refusal)
            return
        is_outside = all(version.name != name for version in self.versions.all())
        self._swapped(model, self._entry_of(name))
        if is_outside and model.guarantees:
            self.log.keep_note("rates", model.guarantees)

    def _make_live(self, model: Learner, version: Version) -> Version:
        self.admit(model)
        self.versions.make_live(version)
        self._swapped(model, version)
        return version

    def _swapped(self, model: Learner, version: Version) -> None:
        self.on_swap(model, version.name)
        self.live, self.proposal, self._audit = Live(model, version), None, None
        self.shortlist, self._refused, self.refusal = Shortlist(), "", None

    def _rank(self) -> None:
        self.flush()
        newest, entries = self.log.newest(), self.log.open_entries(1)
        most = MOST_FILES_RANKED if entries and isinstance(entries[0].item, bytes) else MOST_RANKED
        try:
            scorer, entries = self.live.model._scorer(), self.log.open_entries(most)
            self.shortlist = shortlist_of(scorer, entries, newest, self.run)
        except Exception:  # the inputs can still be labelled, the newest first
            self.shortlist = Shortlist(newest=newest)
            log.exception("The logged inputs could not be ranked.")

    def _propose(self, rates: Rates) -> Proposal:
        self.flush()
        self._follow()
        (live, version), step, self._undone = self.live, self.log.step(), math.inf
        lessons, sample = self.log.lessons(version.applied, step), self.log.sample()
        if not lessons and not sample:
            raise ConflictError("There is nothing to apply. Label some inputs first.")
        model, name = opened_version(self.versions.head, self._opened)
        if name != version.name:
            raise ConflictError(self.refusal or "The head was saved over meanwhile. Apply again.")
        self.log.keep_note("rates", asdict(rates))
        candidate = next_version(live, model, lessons, sample, rates, self.run)
        note = f"Learnt from {len(lessons):,} labels" if lessons else "Calibrated"
        self.proposal = proposal = Proposal(candidate, Version("", time.time(), note, step, name))
        if self._undone <= step:
            self.proposal = None
            raise ConflictError("A label was undone meanwhile. Apply again.")
        return proposal

    def _accept(self, made: float | None) -> Version:
        if (proposal := self.proposal) is None or made not in (None, proposal.draft.time):
            raise ConflictError("That new version is no longer on offer. Apply again.")
        model, draft = proposal.candidate.model, replace(proposal.draft, time=time.time())
        version = self.versions.keep(model.save_pretrained, draft)
        if version_of(self.versions.head) != draft.parent:
            raise ConflictError("The head was saved over meanwhile. Apply again.")
        return self._make_live(model, version)
