"""A model behind its queue: takes one request from its headers to an answer or a refusal."""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from natpn_head.backends import BackendError
from natpn_head.calibration.drift import Drift
from natpn_head.desk.desk import Desk
from natpn_head.encoding.encoder import Backbone
from natpn_head.predictor import Predictor
from natpn_head.serving.answers import Answer, Question, answer_each, is_bad_input
from natpn_head.serving.batcher import Batcher
from natpn_head.serving.body import parse_body
from natpn_head.serving.connections import wait_for_hang_up
from natpn_head.serving.health import Health, log
from natpn_head.serving.inputs import kind_of
from natpn_head.serving.metrics import CLIENT_LEFT, Metrics
from natpn_head.serving.options import Options
from natpn_head.serving.recent import RecentTraffic

# The queue holds at most the bytes of this many requests of the largest size.
QUEUED_BODIES = 16


class Served(NamedTuple):
    """A model and all that depends on it. A swap replaces them at once."""

    model: Predictor
    version: str | None
    guarantees: dict[str, float | None] | None
    health: Health

    @classmethod
    def of(cls, model: Predictor, version: str | None) -> "Served":
        device = model._scorer().members[0].encoder.device
        return cls(model, version, model.guarantees, Health(model, device))


class Service:
    """With a `desk`, answers get ids and are logged, and the desk may swap the model."""

    def __init__(
        self,
        model: Predictor,
        options: Options,
        version: str | None = None,
        desk: Desk | None = None,
    ) -> None:
        self.served, self.options, self.kind = Served.of(model, version), options, kind_of(model)
        self.batcher = Batcher(self._answer, options.max_queue, QUEUED_BODIES * options.max_body)
        self.recent = RecentTraffic(self._drift_of, options.drift_window)
        self.metrics, self.desk = Metrics(lambda: self.batcher.inputs, self.recent), desk

    def admit(self, model: Predictor) -> None:
        """Raises if clients of the present model could not use this one; else warms it up."""
        kind = kind_of(model)
        if (model.task, kind.name, kind.schema) != (
            self.served.model.task,
            self.kind.name,
            self.kind.schema,
        ):
            raise ValueError(
                "It has another task or takes other inputs. Restart the server for it."
            )
        self.warm_up(model)

    def swap(self, model: Predictor, version: str) -> None:
        """Serves this model from the next round on. Any thread may call it."""
        self.served, self.kind = Served.of(model, version), kind_of(model)
        self.recent.expire()

    def warm_up(self, model: Predictor | None = None) -> None:
        """Runs a model on made-up inputs, so that its first request need not wait for its set-up."""
        model = self.served.model if model is None else model
        if not isinstance(encoder := model._scorer().members[0].encoder, Backbone):
            return
        inputs = encoder.adapter.made_up_inputs() or ["A text."] * (self.kind.name == "texts")
        # Drift needs a graph of its own in ONNX Runtime, and making that would stall predictions.
        verbs: list[Any] = [partial(model.drift, progress=False)] * bool(self.options.drift_window)
        for verb in verbs + [member.warm_up for member in model._scorer().members]:
            try:
                verb(inputs)
            except BackendError:
                raise
            except (ValueError, RuntimeError):
                continue  # made-up inputs need not suit every model

    async def predict(self, request: Request) -> Answer:
        """Answers a request to /predict, or raises the `HTTPException` that refuses it."""
        start = time.perf_counter()
        try:
            question = await self._question(await self.body(request, is_queued=True))
            found = await self._ask(question, request) if question.inputs else Answer([], [])
        except ClientDisconnect as error:
            raise HTTPException(CLIENT_LEFT, "The client hung up.") from error
        if isinstance(found, Exception):
            raise HTTPException(422, str(found)) if is_bad_input(found) else _failure(found)
        self.recent.add(question.inputs, question.groups)
        self.metrics.count_answer(found, time.perf_counter() - start)
        if self.desk is not None:
            ids = self.desk.intake.take(question.inputs, question.groups, found.records)
            for record, name in zip(found.records, ids, strict=True):
                record.update(id=name, version=found.version)
        return found

    async def drift(self) -> dict[str, Any]:
        """Answers a request to /drift, or raises the `HTTPException` that refuses it."""
        found, inputs = await self.drift_test()
        return {"inputs": inputs, **found.to_records()[0], "signals": found.signals}

    async def drift_test(self) -> tuple[Drift, int]:
        """The test of the latest inputs, and their number. Raises an `HTTPException` if there is none."""
        if (report := await self.recent.report()) is None:
            raise HTTPException(409, "No input was answered yet, or --drift-window is 0.")
        if isinstance(found := report.found, Exception):
            # A head that has no rows to compare with says so in a plain RuntimeError.
            if is_bad_input(found) or type(found) is RuntimeError:
                raise HTTPException(409, str(found))
            raise _failure(found)
        return found, report.inputs

    async def is_healthy(self) -> bool:
        """Whether the model can answer. A broken one is tried again, since it may have recovered."""
        if (health := self.served.health).is_broken:
            await asyncio.wrap_future(self.batcher.thread.submit(health.check))
        return not health.is_broken

    async def _ask(self, question: Question, request: Request) -> Answer | Exception:
        """Waits for the model. If the client hangs up first, its question leaves the queue."""
        reply = self.batcher.submit(question)
        hang_up = asyncio.create_task(wait_for_hang_up(request.receive))
        try:
            await asyncio.wait((reply, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if hang_up.done():
                raise ClientDisconnect
            return reply.result()
        finally:
            hang_up.cancel()
            self.batcher.withdraw(reply)

    async def body(self, request: Request, is_queued: bool = False) -> bytes:
        """Reads the body, unless the headers already show that it is too large or has no room."""
        declared, body = int(request.headers.get("content-length", 0)), bytearray()
        self._require_size(declared)
        if is_queued:
            self._require_room(1, declared)
        try:
            async with asyncio.timeout(self.options.upload_seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._require_size(len(body))
        except TimeoutError as error:
            message = f"The body did not arrive within {self.options.upload_seconds:g} s."
            raise HTTPException(408, message, {"Connection": "close"}) from error
        return bytes(body)

    async def _question(self, body: bytes) -> Question:
        try:
            items, groups, explains = parse_body(body)
            if len(items) > (most := self.options.max_queue):
                raise HTTPException(
                    413,
                    f"There are {len(items):,} inputs; the limit is {most:,}. Send fewer at a time, "
                    "or raise --max-queue.",
                )
            self._require_room(len(items), len(body))
            if self.kind.name == "sounds":  # decoding them would stall the event loop
                inputs = await asyncio.to_thread(self.kind.read_all, items)
                self._require_room(len(items), len(body))  # others may have come meanwhile
            else:
                inputs = self.kind.read_all(items)
            return Question(inputs, groups, explains, len(body))
        except ValueError as error:
            raise HTTPException(422, str(error)) from error

    def _require_size(self, size: int) -> None:
        if size > self.options.max_body:
            raise HTTPException(
                413,
                f"The body is over the limit of {self.options.max_body:,} bytes. Send fewer inputs "
                "at a time, or raise --max-body.",
            )

    def _require_room(self, inputs: int, size: int) -> None:
        if not self.batcher.has_room(inputs, size):
            raise HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})

    def _answer(self, questions: list[Question]) -> list[Answer | Exception]:
        self.metrics.batches.observe(sum(len(question.inputs) for question in questions))
        served = self.served
        answers = answer_each(served.model, self.options.batch_size, questions)
        served.health.observe(questions, answers)
        return [replace(x, version=served.version) if isinstance(x, Answer) else x for x in answers]

    def _drift_of(self, inputs: list[Any], groups: list[Any]) -> Drift:
        options: dict[str, Any] = {"batch_size": self.options.batch_size, "progress": False}
        return self.served.model.drift(inputs, groups=groups, **options)


def _failure(error: Exception) -> HTTPException:
    """Logs a failure of the model, and gives the 500 for it."""
    log.error("The model failed on a request.", exc_info=error)
    name = type(error).__name__
    return HTTPException(500, f"The model failed with a {name}; see the server's log.")
