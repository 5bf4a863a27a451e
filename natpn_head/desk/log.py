"""The inputs that were kept for review, and what people said of them, in SQLite."""

import hashlib
import json
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

FILE, HOUR, DAY = "log.sqlite", 3600, 86_400
LAYOUT = 1
# What a person can say of an input. Only a training row can be dropped.
LABEL, JUNK, SKIP, DROP = "label", "junk", "skip", "drop"
# Of a suspect training row, the id in the log is this before its own.
TRAINING = "row:"
SCHEMA = f"""
CREATE TABLE IF NOT EXISTS inputs (
    place INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    time REAL NOT NULL,
    hash TEXT NOT NULL,
    is_refused INTEGER NOT NULL,
    lot REAL,  -- in the uniform sample, a random number that gives the input its turn
    is_drawn INTEGER NOT NULL DEFAULT 0,  -- whether that turn has come
    mark TEXT,
    label TEXT,
    step INTEGER,  -- the number of the action that marked it
    labeller TEXT,
    owner TEXT NOT NULL,
    form TEXT NOT NULL,
    item BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS by_time ON inputs (time);
CREATE INDEX IF NOT EXISTS by_step ON inputs (step) WHERE step IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_hash ON inputs (hash) WHERE mark IS NOT NULL;
CREATE INDEX IF NOT EXISTS by_turn ON inputs (is_drawn, lot) WHERE lot IS NOT NULL;
CREATE INDEX IF NOT EXISTS open ON inputs (is_refused, place) WHERE lot IS NULL AND mark IS NULL;
CREATE TABLE IF NOT EXISTS decisions (
    hour INTEGER, decision TEXT, count INTEGER, PRIMARY KEY (hour, decision)
);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT);
PRAGMA user_version = {LAYOUT};
"""
FIELDS = "id, item, form, owner, time, is_refused, lot, mark, label, step"


@dataclass(frozen=True)
class Entry:
    """One input. `lot` is None unless it is in the uniform sample."""

    id: str
    item: Any
    group: Any
    time: float
    is_refused: bool
    lot: float | None = None
    mark: str | None = None
    label: Any = None
    step: int | None = None


@dataclass(frozen=True)
class Caps:
    """The most inputs, bytes and days that a log keeps."""

    rows: int
    size: int
    days: float


class Log:
    """Any thread may call it. A call that returns has reached the disk."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = threading.RLock()
        try:
            self._db = sqlite3.connect(folder / FILE, timeout=30, check_same_thread=False)
            # So that a forgotten input leaves no bytes behind.
            self._db.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA;")
            if not (layout := self._one("PRAGMA user_version")):
                self._db.executescript(SCHEMA)
        except sqlite3.Error as error:
            raise OSError(f"Cannot open the log {folder / FILE}: {error}.") from error
        if layout > LAYOUT:
            raise ValueError(f"{folder / FILE} is from a newer release. Upgrade natpn-head.")

    def add(self, entries: Iterable[Entry], decisions: Counter[tuple[int, str]]) -> None:
        """Keeps these inputs, unless it has their ids, and adds to the counts by hour and decision."""
        with self._writing():
            self._insert(entries)
            self._db.executemany(
                "INSERT INTO decisions VALUES (?, ?, ?) "
                "ON CONFLICT DO UPDATE SET count = count + excluded.count",
                [(*key, count) for key, count in decisions.items()],
            )

    def trim(self, caps: Caps, applied: int) -> None:
        """Deletes the oldest inputs past the caps, labelled ones last, and no label after step `applied`."""
        unlabelled, oldest = f"(mark IS NULL OR mark = '{SKIP}')", time.time() - caps.days * DAY
        spent = f"({unlabelled} OR step <= {applied})"
        with self._writing():
            self._evict(f"time < ? AND {spent}", oldest)
            self._db.execute("DELETE FROM decisions WHERE hour < ?", [oldest // HOUR])
            for which in (unlabelled, spent):
                chosen = f"place IN (SELECT place FROM inputs WHERE {which} ORDER BY place LIMIT ?)"
                while (excess := self._excess(caps)) and self._evict(chosen, excess):
                    pass

    def entries(self, ids: Iterable[str]) -> dict[str, Entry]:
        """Those of these inputs that it has, by id."""
        found = self._select("id IN (SELECT value FROM json_each(?))", json.dumps(list(ids)))
        return {entry.id: entry for entry in found}

    def open_entries(self, most: int, among: Iterable[str] | None = None) -> list[Entry]:
        """Inputs outside the sample of which no copy has a mark: the refused first, the newest first."""
        some = "" if among is None else "AND id IN (SELECT value FROM json_each(?))"
        return self._select(
            f"lot IS NULL AND mark IS NULL {some} AND NOT EXISTS (SELECT 1 FROM inputs AS other "
            "WHERE other.hash = inputs.hash AND other.mark IS NOT NULL) "
            "ORDER BY is_refused DESC, place DESC LIMIT ?",
            *([] if among is None else [json.dumps(list(among))]),
            most,
        )

    def draw(self, taken: Iterable[str]) -> Entry | None:
        """The next input of the sample that has no mark and is not `taken`, in random order.

        A label counts towards a guarantee only once its input's turn has come, since people
        volunteer feedback mostly where the answer was wrong.
        """
        free = "lot IS NOT NULL AND mark IS NULL AND id NOT IN (SELECT value FROM json_each(?))"
        with self._writing():
            for is_drawn in (1, 0):
                where = f"{free} AND is_drawn = {is_drawn} ORDER BY lot LIMIT 1"
                for entry in self._select(where, json.dumps(list(taken))):
                    passed = -1.0 if is_drawn else entry.lot
                    turn = "UPDATE inputs SET is_drawn = 1 WHERE is_drawn = 0 AND lot <= ?"
                    self._db.execute(turn, [passed])
                    return entry
        return None

    def sample(self) -> list[Entry]:
        """The marked inputs of the sample that are a random draw: all if none is left unmarked."""
        is_whole = "NOT EXISTS (SELECT 1 FROM inputs WHERE lot IS NOT NULL AND mark IS NULL)"
        return self._select(f"step IS NOT NULL AND lot IS NOT NULL AND (is_drawn OR {is_whole})")

    def mark(self, entries: Sequence[Entry], mark: str, label: Any, labeller: str | None) -> None:
        """Marks these inputs in one step, and keeps any that it did not have."""
        with self._writing():
            self._insert(entries)
            self._note("step", step := self.step() + 1)
            self._db.executemany(
                "UPDATE inputs SET mark = ?, label = ?, step = ?, labeller = ? WHERE id = ?",
                [(mark, json.dumps(label), step, labeller, entry.id) for entry in entries],
            )

    def undo(self, labeller: str, applied: int) -> list[Entry]:
        """Takes back a person's last step, unless it is `applied`. Gives the inputs as they were marked."""
        last = "SELECT max(step) FROM inputs WHERE step > ? AND labeller = ?"
        with self._writing():
            entries = self._select("step = ?", step := self._one(last, applied, labeller))
            self._db.execute(f"DELETE FROM inputs WHERE step = ? AND id LIKE '{TRAINING}%'", [step])
            cleared = "mark = NULL, label = NULL, step = NULL, labeller = NULL"
            self._db.execute(f"UPDATE inputs SET {cleared} WHERE step = ?", [step])
        return entries

    def lessons(self, after: int, through: int | None = None) -> list[Entry]:
        """What was said between these steps of inputs outside the sample, skips aside."""
        where = f"step > ? AND step <= ? AND lot IS NULL AND mark != '{SKIP}' ORDER BY step, place"
        return self._select(where, after, self.step() if through is None else through)

    def labels(self, after: int) -> list[Any]:
        """The distinct labels that were given since this step, or to the sample."""
        query = f"SELECT DISTINCT label FROM inputs WHERE step IS NOT NULL AND mark = '{LABEL}'"
        with self._lock:
            rows = self._db.execute(
                f"{query} AND (step > ? OR lot IS NOT NULL)", [after]
            ).fetchall()
        return [json.loads(label) for (label,) in rows]

    def named(self, ids: Sequence[Any], groups: Sequence[Any]) -> list[Entry]:
        """The inputs with these ids, or of these groups."""
        own = [form for x in ids for form in (str(x), f"{TRAINING}{x}")]
        owners = json.dumps([json.dumps(group_name(group)) for group in groups])
        of_groups = (
            self._select("owner IN (SELECT value FROM json_each(?))", owners) if groups else []
        )
        return [*self.entries(own).values(), *of_groups]

    def delete(self, entries: Iterable[Entry]) -> None:
        with self._writing():
            self._db.executemany("DELETE FROM inputs WHERE id = ?", [[x.id] for x in entries])

    def step(self) -> int:
        """The number of the latest action."""
        return int(self.note("step") or 0)

    def newest(self) -> int:
        """A number that grows as inputs are added."""
        return int(self._one("SELECT max(place) FROM inputs") or 0)

    def count(self) -> int:
        return int(self._one("SELECT count(*) FROM inputs"))

    def decisions(self) -> list[tuple[int, str, int]]:
        """(the hour since 1970, a decision, how many inputs got it), the earliest first."""
        with self._lock:
            return self._db.execute("SELECT * FROM decisions ORDER BY hour").fetchall()

    def note(self, name: str) -> Any:
        """A value that was kept under this name, or None."""
        return json.loads(self._one("SELECT max(value) FROM notes WHERE name = ?", name) or "null")

    def keep_note(self, name: str, value: Any) -> None:
        with self._writing():
            self._note(name, value)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """One transaction. A failure, such as a full disk, undoes it and raises an `OSError`."""
        try:
            with self._lock, self._db:
                yield
        except sqlite3.OperationalError as error:
            raise OSError(f"The log cannot be written: {error}.") from error

    def _note(self, name: str, value: Any) -> None:
        self._db.execute("REPLACE INTO notes VALUES (?, ?)", [name, json.dumps(value)])

    def _insert(self, entries: Iterable[Entry]) -> None:
        rows = []
        for entry in entries:
            form, item = _packed(entry.item)
            own = entry.id, entry.time, _digest(item), entry.is_refused, entry.lot
            rows.append((*own, json.dumps(group_name(entry.group)), form, item))
        self._db.executemany(
            "INSERT OR IGNORE INTO inputs (id, time, hash, is_refused, lot, owner, form, item) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            rows,
        )

    def _evict(self, where: str, value: Any) -> int:
        """Deletes these inputs, and counts them.

        Where unlabelled ones of the sample go, the feedback on those as old is no longer a random
        draw. It becomes something to learn from.
        """
        open_one = "CASE WHEN lot IS NOT NULL AND mark IS NULL THEN place ELSE 0 END"
        gone = self._db.execute(
            f"DELETE FROM inputs WHERE {where} RETURNING {open_one}", [value]
        ).fetchall()
        if last := max(gone, default=(0,))[0]:
            volunteered = "step IS NOT NULL AND lot IS NOT NULL AND NOT is_drawn AND place < ?"
            self._db.execute(f"UPDATE inputs SET lot = NULL WHERE {volunteered}", [last])
        return len(gone)

    def _excess(self, caps: Caps) -> int:
        """About how many inputs must go for the log to be within its caps."""
        pages = self._one("PRAGMA page_count") - self._one("PRAGMA freelist_count")
        size, rows = pages * self._one("PRAGMA page_size"), self.count()
        by_size = max(rows * (size - caps.size) // (2 * size), 1) if size > caps.size else 0
        return int(max(rows - caps.rows, by_size))

    def _one(self, query: str, *values: Any) -> Any:
        with self._lock:
            return self._db.execute(query, values).fetchone()[0]

    def _select(self, where: str, *values: Any) -> list[Entry]:
        with self._lock:
            rows = self._db.execute(f"SELECT {FIELDS} FROM inputs WHERE {where}", values).fetchall()
        return [
            Entry(
                name,
                _unpacked(form, item),
                json.loads(owner),
                when,
                bool(refused),
                lot,
                mark,
                json.loads(label or "null"),
                step,
            )
            for name, item, form, owner, when, refused, lot, mark, label, step in rows
        ]


def hash_of(item: Any) -> str:
    """Equal for copies of an input."""
    return _digest(_packed(item)[1])


def group_name(group: Any) -> str | None:
    """A group as text, so that 17, 17.0 and "17" are one."""
    is_whole = isinstance(group, float) and group.is_integer()
    return None if group is None else str(int(group) if is_whole else group)


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:20]


def _packed(item: Any) -> tuple[str, bytes]:
    """An input's form and its bytes."""
    if isinstance(item, bytes):
        return "file", item
    if isinstance(item, np.ndarray):
        return "array", json.dumps(item.tolist()).encode()
    return "json", json.dumps(item).encode()


def _unpacked(form: str, contents: bytes) -> Any:
    if form == "file":
        return contents
    return np.array(json.loads(contents)) if form == "array" else json.loads(contents)
