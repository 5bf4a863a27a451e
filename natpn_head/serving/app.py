"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from importlib import metadata
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from prometheus_client.exposition import choose_encoder

from natpn_head.desk.labelling import Labelling
from natpn_head.serving.access import require_loopback_name, require_own_site, token_check
from natpn_head.serving.answers import Answer
from natpn_head.serving.connections import DiscardUnreadBody
from natpn_head.serving.openapi import describe_predict
from natpn_head.serving.responses import VERSION, NameVersion, json_response
from natpn_head.serving.review import review_routes
from natpn_head.serving.service import Service

# nginx, by default, turns an answer with over 4,096 bytes of headers into a 502.
MAX_TRUNCATED_BYTES = 3500


def build_app(service: Service, training: Mapping[str, Any]) -> FastAPI:
    """`training` has the inputs of training rows by id, for the review page."""
    desk = service.desk

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        batching = asyncio.create_task(service.batcher.run())
        if desk is not None:
            desk.admit, desk.on_swap = service.admit, service.swap
            desk.on_forget = partial(
                asyncio.get_running_loop().call_soon_threadsafe, service.recent.clear
            )
            desk.start()
        yield
        if desk is not None:
            desk.close()
        batching.cancel()  # uvicorn gets here only once every request has its answer

    token, version = service.options.token, metadata.version("natpn-head")
    app = FastAPI(title="natpn-head", version=version, lifespan=lifespan, redoc_url=None)
    app.add_middleware(DiscardUnreadBody, seconds=service.options.upload_seconds)
    if service.served.version is not None:
        app.add_middleware(NameVersion, version=lambda: str(service.served.version))
    guard = [] if token is None else [Depends(token_check(token))]
    if desk is not None:
        own = require_loopback_name if token is None else token_check(token, for_browsers=True)
        routes = review_routes(service, desk, Labelling(desk, training))
        app.include_router(routes, dependencies=[Depends(require_own_site), Depends(own)])

    @app.post(
        "/predict",
        dependencies=guard,
        openapi_extra=describe_predict(service.kind, desk is not None),
    )
    async def predict(request: Request) -> Response:
        """One record per input. The header Natpn-Truncated lists the inputs that were cut."""
        if desk is not None:  # or another site could fill the log
            await require_own_site(request)
        return _predictions(await service.predict(request))

    @app.get("/drift", dependencies=guard)
    async def drift() -> Response:
        """Tests whether the latest inputs have moved from the calibration rows."""
        return json_response(await service.drift())

    @app.head("/metrics", dependencies=guard, include_in_schema=False)
    @app.get("/metrics", dependencies=guard, response_class=Response)
    async def metrics(request: Request) -> Response:
        """Decisions, latency and drift, for Prometheus."""
        service.recent.refresh()
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), media_type=media_type)

    @app.head("/health", include_in_schema=False)
    @app.get("/health", responses={503: {"description": "The model no longer answers."}})
    async def health() -> Response:
        """Says that the model answers, what it takes, and what its calibration guarantees."""
        if not await service.is_healthy():
            raise HTTPException(
                503, "The model no longer answers. Restart the server; see its log."
            )
        served = service.served
        about = {"task": served.model.task, "inputs": service.kind.name}
        about |= {} if served.version is None else {"version": served.version}
        about |= {} if desk is None else {"log": desk.intake.failure or "ok"}
        return json_response({"status": "ok", **about, "guarantees": served.guarantees})

    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):  # uvicorn logs it
            error = HTTPException(500, "The server failed; see its log.")
        if request.scope.get("endpoint") is predict:
            service.metrics.count_refusal(error.status_code)
        return json_response(
            {"detail": error.detail}, status_code=error.status_code, headers=error.headers
        )

    return app


def _predictions(answer: Answer) -> Response:
    """The records, with the cut inputs in a header, and in the records too if that overflows."""
    headers = {} if answer.version is None else {VERSION: answer.version}
    if not answer.truncated:
        return json_response(answer.records, headers=headers)
    records, places = answer.records, ",".join(map(str, answer.truncated))
    if len(places) > MAX_TRUNCATED_BYTES:
        places, cut = places[:MAX_TRUNCATED_BYTES].rpartition(",")[0], set(answer.truncated)
        records = [record | {"truncated": row in cut} for row, record in enumerate(records)]
    headers |= {"Natpn-Truncated": places, "Natpn-Truncated-Count": str(len(answer.truncated))}
    return json_response(records, headers=headers)
