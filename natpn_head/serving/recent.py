"""Keeps the latest inputs, and tests them for drift beside the predictions."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from natpn_head.basics.threads import in_own_thread
from natpn_head.calibration.drift import Drift
from natpn_head.desk.intake import bytes_of
from natpn_head.serving.body import Group
from natpn_head.serving.options import MEGABYTE

MAX_BYTES = 128 * MEGABYTE
# A test runs the backbone on every kept input, so a scrape starts one no more often than this.
REFRESH_SECONDS = 60


@dataclass(frozen=True)
class Report:
    """What the test found in so many `inputs`, or why it could not run."""

    inputs: int
    found: Drift | Exception


class RecentTraffic:
    """The `most` latest inputs, which `test` gets in a thread. Call it from the event loop."""

    def __init__(self, test: Callable[..., Drift], most: int) -> None:
        self._test, self._most = test, most
        self._kept: deque[tuple[Any, Group, int]] = deque()
        self._bytes, self._has_changed, self._tested_at = 0, False, -math.inf
        self._running: asyncio.Future[None] | None = None
        self.latest: Report | None = None

    def add(self, inputs: list[Any], groups: list[Group]) -> None:
        """Keeps these inputs with their groups, and drops the oldest that no longer fit."""
        for item, group in zip(inputs, groups, strict=True):
            self._kept.append((item, group, size := bytes_of(item) + bytes_of(group)))
            self._bytes += size
        while len(self._kept) > self._most or self._bytes > MAX_BYTES:
            self._bytes -= self._kept.popleft()[-1]
        self._has_changed = True

    def clear(self) -> None:
        """Drops the inputs, and what was found in them."""
        self._kept, self._bytes, self.latest = deque(), 0, None

    def expire(self) -> None:
        """Has the inputs tested again, as after a change of the head."""
        self._has_changed = True

    async def report(self) -> Report | None:
        """Tests the inputs kept so far, if there are any. Callers who come together share a test."""
        if self._running is not None:  # it may have missed the latest inputs
            await asyncio.shield(self._running)
        if (running := self._running or self._start()) is not None:
            await asyncio.shield(running)
        return self.latest

    def refresh(self) -> None:
        """Starts a test if the last one is old, and does not wait for it."""
        if self._running is None and time.monotonic() - self._tested_at >= REFRESH_SECONDS:
            self._start()

    def _start(self) -> asyncio.Future[None] | None:
        if not self._has_changed or not self._kept:
            return None
        inputs, groups, _ = map(list, zip(*self._kept, strict=True))
        running = asyncio.create_task(self._run(inputs, groups))
        self._running, self._has_changed = running, False
        return running

    async def _run(self, inputs: list[Any], groups: list[Group]) -> None:
        found: Drift | Exception
        try:
            found = await asyncio.wrap_future(
                in_own_thread(partial(self._test, inputs, groups=groups))
            )
        except Exception as error:
            found, self._has_changed = error, True  # the failure may pass, so try again
        self.latest, self._running = Report(len(inputs), found), None
        self._tested_at = time.monotonic()
