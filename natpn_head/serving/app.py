"""The routes."""

import asyncio
import hmac
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client.exposition import choose_encoder

from natpn_head.basics.text_table import json_ready
from natpn_head.serving.answers import Answer
from natpn_head.serving.connections import DiscardUnreadBody
from natpn_head.serving.openapi import describe_predict
from natpn_head.serving.service import Service

# nginx, by default, turns an answer with over 4,096 bytes of headers into a 502.
MAX_TRUNCATED_BYTES = 3500

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def build_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        batching = asyncio.create_task(service.batcher.run())
        yield
        batching.cancel()  # uvicorn gets here only once every request has its answer

    token, version = service.options.token, metadata.version("natpn-head")
    app = FastAPI(title="natpn-head", version=version, lifespan=lifespan, redoc_url=None)
    app.add_middleware(DiscardUnreadBody, seconds=service.options.upload_seconds)
    guard = [] if token is None else [Depends(_token_check(token))]

    @app.post("/predict", dependencies=guard, openapi_extra=describe_predict(service.kind))
    async def predict(request: Request) -> Response:
        """One record per input. The header Natpn-Truncated lists the inputs that were cut."""
        return _predictions(await service.predict(request))

    @app.get("/drift", dependencies=guard)
    async def drift() -> Response:
        """Tests whether the latest inputs have moved from the calibration rows."""
        return _json(await service.drift())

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
        about = {"task": service.model.task, "inputs": service.kind.name}
        return _json({"status": "ok", **about, "guarantees": service.guarantees})

    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):  # uvicorn logs it
            error = HTTPException(500, "The server failed; see its log.")
        if request.scope.get("endpoint") is predict:
            service.metrics.count_refusal(error.status_code)
        return _json({"detail": error.detail}, status_code=error.status_code, headers=error.headers)

    return app


def _predictions(answer: Answer) -> Response:
    """The records, with the cut inputs in a header, and in the records too if that overflows."""
    if not answer.truncated:
        return _json(answer.records)
    records, places = answer.records, ",".join(map(str, answer.truncated))
    if len(places) > MAX_TRUNCATED_BYTES:
        places, cut = places[:MAX_TRUNCATED_BYTES].rpartition(",")[0], set(answer.truncated)
        records = [record | {"truncated": row in cut} for row, record in enumerate(records)]
    headers = {"Natpn-Truncated": places, "Natpn-Truncated-Count": str(len(answer.truncated))}
    return _json(records, headers=headers)


def _token_check(token: str) -> Any:
    """A dependency that refuses requests without this bearer token."""
    expected = token.strip().encode(errors="surrogateescape")

    async def check(credentials: Credentials) -> None:
        given = credentials.credentials.strip().encode("latin-1") if credentials else b""
        if not hmac.compare_digest(given, expected):
            message = "Send this server's token, as the header Authorization: Bearer TOKEN."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    return check


def _json(value: Any, **options: Any) -> Response:
    return Response(json.dumps(json_ready(value)), media_type="application/json", **options)
