"""`natpn serve` and its flags."""

import os
from typing import Annotated

import typer

import natpn_head as natpn
from natpn_head.basics.notices import require
from natpn_head.cli.app import OPENING, Head
from natpn_head.cli.flags import Flags, with_flags
from natpn_head.serving.options import MEGABYTE, Options

TOKEN = "NATPN_SERVE_TOKEN"


@with_flags(*OPENING)
def serve(
    flags: Flags,
    head: Head,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[
        str, typer.Option(help="The address to listen on; 0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(help=f"A bearer token that requests must carry. [env: {TOKEN}]")
    ] = None,
    max_body: Annotated[
        int, typer.Option(min=1, metavar="MB", help="The largest request.")
    ] = Options.max_body // MEGABYTE,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most inputs that may wait.")
    ] = Options.max_queue,
    drift_window: Annotated[
        int, typer.Option(min=0, help="How many recent inputs to keep for drift; 0 keeps none.")
    ] = Options.drift_window,
    keep_alive: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="How long an idle connection stays open.")
    ] = Options.keep_alive_seconds,
    stop_timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="The longest wait after SIGTERM.")
    ] = Options.stop_seconds,
) -> None:
    """Answer POST /predict over HTTP."""
    token = os.environ.get(TOKEN) if token is None else token
    limits = (flags.batch_size, max_body * MEGABYTE, max_queue, drift_window)
    options = Options(token, *limits, keep_alive_seconds=keep_alive, stop_seconds=stop_timeout)
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        require(module, "serve")
    from natpn_head.serving import server

    with server.reserve(host, port) as listener:  # before the slow work
        with server.without_workers():
            model = natpn.load(head, flags.backbone, backend=flags.backend).to(flags.device)
        server.run(model, listener, options)
