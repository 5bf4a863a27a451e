"""The routes of `--review`: feedback, forgetting, and the page with what it calls."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from importlib import resources
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from natpn_head.basics.threads import in_own_thread
from natpn_head.desk import wording
from natpn_head.desk.desk import ConflictError, Desk, Proposal
from natpn_head.desk.labelling import Labelling
from natpn_head.desk.log import JUNK, LABEL
from natpn_head.desk.marks import NewClassError
from natpn_head.serving.responses import json_response
from natpn_head.serving.service import Service

Body = TypeVar("Body", bound=msgspec.Struct)
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=300)]
Names = Annotated[list[Name], msgspec.Meta(min_length=1, max_length=1000)]
FILES = {"": "text/html", "/page.js": "text/javascript", "/page.css": "text/css"}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; media-src data:; frame-ancestors 'none'; base-uri 'none'; "
    "form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Fields(msgspec.Struct, forbid_unknown_fields=True):
    """A request's body."""


class Feedback(Fields):
    id: Name
    label: Any = None
    junk: bool = False
    new: bool = False


class Forgotten(Fields):
    ids: list[str | int] = []
    groups: list[str | int | float] = []


class Person(Fields):
    labeller: Name
    source: str = "both"


class Marking(Fields):
    labeller: Name
    ids: Names
    mark: str = LABEL
    label: Any = None
    new: bool = False


class Typed(Fields):
    label: Name


class Wanted(Fields):
    false_alarm: float | msgspec.UnsetType = msgspec.UNSET
    max_error: float | msgspec.UnsetType | None = msgspec.UNSET


class Accepted(Fields):
    proposal: float | None = None


class Chosen(Fields):
    version: Name = "previous"


def review_routes(service: Service, desk: Desk, labelling: Labelling) -> APIRouter:
    router = APIRouter()

    def post(path: str, kind: type[Body], work: Callable[[Body], Any], summary: str = "") -> None:
        """Adds a route that reads its body and works in a thread. One with a summary is public."""

        async def route(request: Request) -> Response:
            try:
                body = msgspec.json.decode(await service.body(request) or b"{}", type=kind)
            except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
                raise HTTPException(422, f"The body is not valid: {error}.") from error
            return await _answered(partial(work, body))

        schema = msgspec.json.schema(kind)["$defs"][kind.__name__]
        described = {"requestBody": {"content": {"application/json": {"schema": schema}}}}
        own: dict[str, Any] = {"summary": summary, "include_in_schema": bool(summary)}
        router.add_api_route(path, route, methods=["POST"], openapi_extra=described, **own)

    def get(path: str, route: Callable[[], Any]) -> None:
        router.add_api_route(path, route, include_in_schema=False, response_model=None)

    def feedback(body: Feedback) -> dict[str, Any]:
        if body.junk == (body.label is not None):
            raise ValueError('Send {"id": ..., "label": ...}, or {"id": ..., "junk": true}.')
        labelling.mark(None, [body.id], JUNK if body.junk else LABEL, body.label, body.new)
        return {"id": body.id}

    def forget(body: Forgotten) -> dict[str, Any]:
        if not body.ids and not body.groups:
            raise ValueError('Send {"ids": [...]}, {"groups": [...]} or both.')
        return dict(zip(("inputs", "versions"), desk.forget(body.ids, body.groups), strict=True))

    def mark(body: Marking) -> dict[str, Any]:
        return {"marked": labelling.mark(body.labeller, body.ids, body.mark, body.label, body.new)}

    def apply(body: Wanted) -> dict[str, Any]:
        return _offer(desk.propose(replace(desk.rates, **msgspec.to_builtins(body))))

    async def health() -> Response:
        try:
            drift = wording.drift_in_words(*await service.drift_test())
        except HTTPException as error:
            drift = [f"Drift cannot be tested. {error.detail}"]
        return await _answered(lambda: {"drift": drift, **_health(desk, labelling)})

    async def state() -> Response:
        return await _answered(partial(_state, desk, labelling))

    async def topics() -> Response:
        return await _answered(labelling.topics)

    post("/feedback", Feedback, feedback, "Gives an answered input its label.")
    post("/forget", Forgotten, forget, "Removes inputs from the log and from every kept version.")
    post("/review/next", Person, lambda body: labelling.next(body.labeller, body.source))
    post("/review/mark", Marking, mark)
    post("/review/spellings", Typed, lambda body: {"near": labelling.vocabulary().near(body.label)})
    post("/review/undo", Person, lambda body: {"undone": labelling.undo(body.labeller)})
    post("/review/apply", Wanted, apply)
    post("/review/accept", Accepted, lambda body: asdict(desk.accept(body.proposal)))
    post("/review/discard", Fields, lambda _: desk.withdraw())
    post("/review/rollback", Chosen, lambda body: asdict(desk.roll_back(body.version)))
    for route in (health, state, topics):
        get(f"/review/{route.__name__}", route)
    for path, kind in FILES.items():
        get(f"/review{path}", _file_route(path.lstrip("/") or "page.html", kind))
    return router


def _file_route(name: str, kind: str) -> Callable[[], Response]:
    contents = (resources.files("natpn_head.serving.page") / name).read_bytes()
    return lambda: Response(contents, media_type=kind, headers=HEADERS)


async def _answered(work: Callable[[], Any]) -> Response:
    """Runs `work` in a thread, and gives its result as JSON, or the status that its error means."""
    try:
        return json_response(await asyncio.wrap_future(in_own_thread(work)), headers=HEADERS)
    except NewClassError as error:
        found = {"detail": str(error), "label": error.label, "near": error.near}
        return json_response(found, status_code=409, headers=HEADERS)
    except (KeyError, IndexError):  # these are our own faults
        raise
    except (LookupError, ValueError, OSError) as error:
        statuses = {LookupError: 404, ConflictError: 409, ValueError: 422, OSError: 507}
        status = next(code for kind, code in statuses.items() if isinstance(error, kind))
        raise HTTPException(status, str(error)) from error


def _offer(proposal: Proposal) -> dict[str, Any]:
    """What the page shows of a version that awaits a yes."""
    candidate = proposal.candidate
    return {
        "proposal": proposal.draft.time,
        "changes": candidate.changes.lines(),
        "guarantees": candidate.model.guarantees,
        "promises": [
            *wording.guarantees_in_words(candidate.model.guarantees),
            *filter(None, [candidate.shortfall]),
        ],
    }


def _state(desk: Desk, labelling: Labelling) -> dict[str, Any]:
    """What all parts of the page need."""
    (model, version), words, proposal = desk.live, labelling.vocabulary(), desk.proposal
    stopped = desk.intake.failure and f"{desk.intake.failure} Inputs are answered, but not kept."
    return {
        "version": version.name,
        "task": model.task,
        "form": words.form,
        "classes": words.classes,
        "can_grow": words.can_grow,
        "waiting": len(desk.log.lessons(version.applied)),
        "labels_lacking": labelling.labels_lacking(),
        "is_ranking": desk.is_ranking,
        "rates": asdict(desk.rates),
        "has_errors": model._scorer().family.tempered and model.task != "anomaly",
        "offer": proposal and _offer(proposal),
        "versions": list(map(asdict, desk.versions.all())),
        "alerts": list(filter(None, [stopped, desk.refusal])),
    }


def _health(desk: Desk, labelling: Labelling) -> dict[str, Any]:
    desk.flush()
    return {
        "guarantees": wording.guarantees_in_words(desk.live.model.guarantees),
        "sample": wording.sample_in_words(desk, labelling),
        "log": wording.log_in_words(desk),
        "decisions": wording.decisions_over_time(desk),
    }
