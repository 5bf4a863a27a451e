"""Deals with clients that hang up before their answer, or are still sending when it comes."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send


async def wait_for_hang_up(receive: Receive) -> None:
    """Returns once the client has closed its connection. Call it after the body is read."""
    while (await receive())["type"] != "http.disconnect":
        pass


class DiscardUnreadBody:
    """Middleware that sends a response at once, but ends it only when the request has ended.

    Closing a socket with unread bytes resets the connection, and a client that is still sending
    would lose its refusal. The wait ends `seconds` after the request began.
    """

    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self._app, self._seconds = app, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline, is_unread = asyncio.get_running_loop().time() + self._seconds, True

        async def receive_and_note_end() -> Message:
            nonlocal is_unread
            message = await receive()
            is_unread = message.get("more_body", False)
            return message

        async def send_and_discard(message: Message) -> None:
            if is_unread and message["type"] == "http.response.body":
                await send({**message, "more_body": True})
                if not message.get("more_body"):
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(deadline):
                            while is_unread:
                                await receive_and_note_end()
                    await send({"type": "http.response.body"})
            else:
                await send(message)

        await self._app(scope, receive_and_note_end, send_and_discard)
