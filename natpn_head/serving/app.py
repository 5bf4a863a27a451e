"""The routes."""

import asyncio
import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from natpn_head.serving.answers import strict_json
from natpn_head.serving.openapi import describe_predict
from natpn_head.serving.service import Service

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def build_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        batching = asyncio.create_task(service.batcher.run())
        yield
        batching.cancel()  # uvicorn gets here only once every request has its answer

    token, version = service.options.token, metadata.version("natpn-head")
    app = FastAPI(title="natpn-head", version=version, lifespan=lifespan, redoc_url=None)
    guard = [] if token is None else [Depends(_token_check(token))]

    @app.post("/predict", dependencies=guard, openapi_extra=describe_predict(service.kind))
    async def predict(request: Request) -> Response:
        """One record per input. The header Natpn-Truncated lists the inputs that were cut."""
        answer = await service.predict(request)
        cut = ",".join(map(str, answer.truncated))
        return _json(answer.records, headers={"Natpn-Truncated": cut} if cut else None)

    @app.get("/drift", dependencies=guard)
    async def drift() -> Response:
        """Tests whether the latest inputs have moved from the calibration rows."""
        if (report := await service.recent.report()) is None:
            raise HTTPException(409, "No input was answered yet, or --drift-window is 0.")
        if isinstance(found := report.found, Exception):
            raise HTTPException(409, str(found))
        return _json({"inputs": report.inputs, **found.to_records()[0], "signals": found.signals})

    @app.get("/metrics", dependencies=guard, response_class=Response)
    async def metrics() -> Response:
        """Decisions, latency and drift, for Prometheus."""
        service.recent.refresh()
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        """Says that the server is up, what it takes, and what its calibration guarantees."""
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


def _token_check(token: str) -> Any:
    expected = token.strip().encode(errors="surrogateescape")

    async def check(credentials: Credentials) -> None:
        given = credentials.credentials.strip().encode("latin-1") if credentials else b""
        if not hmac.compare_digest(given, expected):
            message = "Send this server's token, as the header Authorization: Bearer TOKEN."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    return check


def _json(value: Any, **options: Any) -> Response:
    return Response(strict_json(value), media_type="application/json", **options)
