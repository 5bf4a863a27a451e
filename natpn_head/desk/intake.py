"""Gives each answer an id, and passes the inputs worth keeping on to the log."""

import logging
import random
import secrets
import sys
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from natpn_head.desk.log import HOUR, Caps, Entry, Log, hash_of
from natpn_head.network import NO_EVIDENCE

# Answers that are remembered in memory, so that feedback can reach those that are not logged.
MOST_RECENT, MOST_RECENT_BYTES = 20_000, 64 * 2**20


class Intake:
    """`take` only touches memory, so it never holds up an answer. `flush` writes.

    `failure` says why the last write failed, and is None once one works again.
    """

    def __init__(self, log: Log, caps: Caps, sample_share: float) -> None:
        self._log, self.caps, self.sample_share = log, caps, sample_share
        self._recent: OrderedDict[str, tuple[Entry, int]] = OrderedDict()
        self._waiting: list[Entry] = []
        self._counts = Counter[tuple[int, str]]()
        self._bytes, self._random = 0, random.Random()
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self.failure: str | None = None

    def take(self, items: list[Any], groups: list[Any], records: list[dict[str, Any]]) -> list[str]:
        """Notes these inputs with their answers, and gives their new ids."""
        ids, now = [secrets.token_hex(10) for _ in items], time.time()
        with self._lock:
            for name, item, group, record in zip(ids, items, groups, records, strict=True):
                self._counts[int(now // HOUR), record["decision"]] += 1
                if record["log_evidence"] < NO_EVIDENCE / 2:  # no head could learn from it
                    continue
                entry = Entry(name, item, group, now, record["decision"] != "accept", self._lot())
                if entry.is_refused or entry.lot is not None:
                    self._waiting.append(entry)
                self._recent[name] = entry, (size := bytes_of(item))
                self._bytes += size
            while len(self._recent) > MOST_RECENT or self._bytes > MOST_RECENT_BYTES:
                self._bytes -= self._recent.popitem(last=False)[1][1]
        return ids

    def take_file(
        self, items: list[Any], answer: Callable[[list[Any]], list[dict[str, Any]]]
    ) -> None:
        """Keeps each of a file's inputs once, refused or not. `answer` gives new ones their records."""
        named, now = {hash_of(item): item for item in items}, time.time()
        for name in self._log.entries(named):
            del named[name]
        records = answer(list(named.values())) if named else []
        with self._lock:
            for (name, item), record in zip(named.items(), records, strict=True):
                self._counts[int(now // HOUR), record["decision"]] += 1
                if record["log_evidence"] > NO_EVIDENCE / 2:
                    # By its hash, so that an input that comes again is on the same side.
                    lot = random.Random(name).random()
                    own = record["decision"] != "accept", lot if lot < self.sample_share else None
                    self._waiting.append(Entry(name, item, None, now, *own))

    def _lot(self) -> float | None:
        """An input's turn in the uniform sample, if chance puts it there."""
        return lot if (lot := self._random.random()) < self.sample_share else None

    def recall(self, ids: Iterable[str]) -> dict[str, Entry]:
        """Those of these inputs that were answered lately, by id."""
        with self._lock:
            return {name: self._recent[name][0] for name in ids if name in self._recent}

    def drop(self, is_gone: Callable[[Entry], bool]) -> int:
        """Forgets the recent inputs for whose entry this function is true, and counts them."""
        with self._lock:
            gone = [name for name, (entry, _) in self._recent.items() if is_gone(entry)]
            self._bytes -= sum(self._recent.pop(name)[1] for name in gone)
        return len(gone)

    def flush(self, applied: int, always_trims: bool = False) -> None:
        """Writes what is waiting, and trims the log. What cannot be written is dropped."""
        with self._writing:
            with self._lock:
                entries, counts = self._waiting, self._counts
                self._waiting, self._counts = [], Counter()
            try:
                if counts:
                    self._log.add(entries, counts)
                if entries or always_trims:
                    self._log.trim(self.caps, applied)
            except OSError as error:
                if self.failure is None:
                    logging.getLogger("uvicorn.error").error("%s Predictions go on.", error)
                self.failure = str(error)
            else:
                self.failure = None if entries else self.failure


def bytes_of(item: Any) -> int:
    """About how much memory an input takes."""
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
    return sys.getsizeof(item) + sum(map(bytes_of, parts))
