"""JSON responses, and the version that every response names."""

import json
from collections.abc import Callable
from typing import Any

from fastapi import Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from natpn_head.basics.text_table import json_ready

VERSION = "Natpn-Version"


def json_response(value: Any, **options: Any) -> Response:
    return Response(json.dumps(json_ready(value)), media_type="application/json", **options)


class NameVersion:
    """Adds the live version's name to each response that does not name the one that made it."""

    def __init__(self, app: ASGIApp, version: Callable[[], str]) -> None:
        self._app, self._version = app, version

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def named(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).setdefault(VERSION, self._version())
            await send(message)

        await self._app(scope, receive, named)
