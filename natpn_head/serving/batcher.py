"""A bounded queue of requests. Those that wait together go to the model together."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from natpn_head.serving.answers import Answer, Question

# More inputs in one round would only make the first of them wait.
ROUND_INPUTS = 256
# A round waits for the clients of the last one, until none has come for this long.
LULL_SECONDS = 0.002

Reply = asyncio.Future[Answer | Exception]
Work = Callable[[list[Question]], list[Answer | Exception]]


class Batcher:
    """Hands waiting questions to `work` in rounds, in one thread. Call it from the event loop."""

    def __init__(self, work: Work, max_inputs: int, max_bytes: int) -> None:
        self._work, self._max_inputs, self._max_bytes = work, max_inputs, max_bytes
        self._waiting: dict[Reply, Question] = {}
        self._wanted, self._has_wanted = 1, asyncio.Event()
        self.inputs = self._bytes = 0
        self.thread = ThreadPoolExecutor(1, "natpn-predict")

    def has_room(self, inputs: int, size: int) -> bool:
        return self.inputs + inputs <= self._max_inputs and self._bytes + size <= self._max_bytes

    def submit(self, question: Question) -> Reply:
        """Queues a question, and gives the future that will hold its answer or its error."""
        reply: Reply = asyncio.get_running_loop().create_future()
        self._waiting[reply] = question
        self.inputs += len(question.inputs)
        self._bytes += question.size
        if len(self._waiting) >= self._wanted:
            self._has_wanted.set()
        return reply

    def withdraw(self, reply: Reply) -> None:
        """Frees a question's place in the queue, if it is still waiting."""
        if (question := self._waiting.pop(reply, None)) is not None:
            self.inputs -= len(question.inputs)
            self._bytes -= question.size

    async def run(self) -> None:
        """Answers one round after another, until it is cancelled."""
        expected = 0
        with self.thread as thread:
            while True:
                await self._gather(expected)
                if taken := self._take():  # all may have been withdrawn meanwhile
                    work = asyncio.wrap_future(thread.submit(self._work, list(taken.values())))
                    for reply, found in zip(taken, await work, strict=True):
                        reply.set_result(found)
                expected = len(taken) + len(self._waiting)

    async def _gather(self, expected: int) -> None:
        """Waits for one question, and then briefly for as many as are `expected`.

        Without the second wait, many clients would split into small rounds that alternate.
        """
        await self._until_waiting(1)
        seen = 0
        while seen < len(self._waiting) < expected and self.inputs < ROUND_INPUTS:
            seen = len(self._waiting)
            with suppress(TimeoutError):
                async with asyncio.timeout(LULL_SECONDS):
                    await self._until_waiting(expected)

    async def _until_waiting(self, count: int) -> None:
        self._wanted = count
        while len(self._waiting) < count:
            self._has_wanted.clear()
            await self._has_wanted.wait()

    def _take(self) -> dict[Reply, Question]:
        """Removes the oldest questions from the queue, enough for one round."""
        taken, count = {}, 0
        while self._waiting and count < ROUND_INPUTS:
            reply, question = next(iter(self._waiting.items()))
            self.withdraw(reply)
            taken[reply] = question
            count += len(question.inputs)
        return taken
