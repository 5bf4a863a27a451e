"""A bounded queue of requests. Those that wait together go to the model together."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from natpn_head.serving.answers import Answer, Question

# More inputs in one round would only make the first of them wait.
ROUND_INPUTS = 256
# A round waits for the clients of the last one, until none has come for this long.
LULL_SECONDS = 0.002

Work = Callable[[list[Question]], list[Answer | Exception]]


class Batcher:
    """`work` runs in one thread of its own; all else runs in the event loop."""

    def __init__(self, work: Work, max_inputs: int, max_bytes: int) -> None:
        self._work, self._max_inputs, self._max_bytes = work, max_inputs, max_bytes
        self._waiting: deque[tuple[Question, asyncio.Future[Answer | Exception]]] = deque()
        self._arrival = asyncio.Event()
        self.inputs = self._bytes = 0
        self.thread = ThreadPoolExecutor(1, "natpn-predict")

    def has_room(self, inputs: int, size: int) -> bool:
        return self.inputs + inputs <= self._max_inputs and self._bytes + size <= self._max_bytes

    async def ask(self, question: Question) -> Answer | Exception:
        future: asyncio.Future[Answer | Exception] = asyncio.get_running_loop().create_future()
        self._waiting.append((question, future))
        self.inputs += len(question.inputs)
        self._bytes += question.size
        self._arrival.set()
        return await future

    async def run(self) -> None:
        """Until it is cancelled."""
        expected = 0
        with self.thread as thread:
            while True:
                await self._gather(expected)
                taken = self._take()
                work = thread.submit(self._work, [question for question, _ in taken])
                for (_, future), found in zip(taken, await asyncio.wrap_future(work), strict=True):
                    if not future.cancelled():
                        future.set_result(found)
                expected = len(taken) + len(self._waiting)

    async def _gather(self, expected: int) -> None:
        """A lone client never waits. Many would otherwise split into small rounds that alternate."""
        while not self._waiting:
            self._arrival.clear()
            await self._arrival.wait()
        seen = 0
        while seen < len(self._waiting) < expected and self.inputs < ROUND_INPUTS:
            seen = len(self._waiting)
            await asyncio.sleep(LULL_SECONDS)

    def _take(self) -> list[tuple[Question, asyncio.Future[Answer | Exception]]]:
        taken, count = [], 0
        while self._waiting and count < ROUND_INPUTS:
            question, future = self._waiting.popleft()
            taken.append((question, future))
            count += len(question.inputs)
            self._bytes -= question.size
        self.inputs -= count
        return taken
