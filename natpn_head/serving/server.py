"""Binds a port, and runs the routes in uvicorn until a signal comes."""

import gc
import ipaddress
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import uvicorn

from natpn_head.basics.notices import warn
from natpn_head.serving.app import build_app
from natpn_head.serving.options import Options
from natpn_head.serving.service import Service


def reserve(host: str, port: int) -> socket.socket:
    """Takes the port. Clients that connect before the server is ready wait for it."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            # On Windows the option would let two servers share a port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
            listener.bind(address)
            listener.listen()  # until then, Linux would let a second server bind too
            on_failure.pop_all()
    except OSError as error:
        raise OSError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or --host."
        ) from error
    return listener


@contextmanager
def without_workers() -> Iterator[None]:
    """Runs PyTorch on the calling thread alone.

    OpenMP gives each thread that calls PyTorch a team of workers for life. With more than one
    team they sleep between operations, and waking them costs up to a quarter of the throughput.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def build_server(service: Service, training: Mapping[str, Any] | None = None) -> uvicorn.Server:
    """Warms the model up, and gives a server that is ready to run. `training` is for `build_app`."""
    service.batcher.thread.submit(service.warm_up).result()
    config = uvicorn.Config(
        build_app(service, training or {}),
        # httptools is a little faster, but keeps headers of any size, and loses the body of a
        # request that offers HTTP/2, as Java's client does.
        http="h11",
        log_level="warning",
        access_log=False,
        lifespan="on",
        ws="none",
        timeout_keep_alive=service.options.keep_alive_seconds,
    )
    return uvicorn.Server(config)


def run(service: Service, listener: socket.socket, training: Mapping[str, Any]) -> None:
    """Serves until SIGTERM or Ctrl+C, then answers the requests that it has, while time allows."""
    server, options = build_server(service, training), service.options
    gc.freeze()  # or each full collection would stall all requests to walk the libraries' objects
    host, port = listener.getsockname()[:2]
    warn_if_exposed(host, options)
    # uvicorn raises the signal again when it is done, which would make a clean stop look failed.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    print(f"Serving on {address}", file=sys.stderr)
    if service.desk is not None:
        print(f"Review on {address}/review", file=sys.stderr)
    with _stop_deadline(server, options.stop_seconds):
        server.run([listener])


@contextmanager
def _stop_deadline(server: uvicorn.Server, seconds: float) -> Iterator[None]:
    """Ends the process if the block still runs `seconds` after the server was told to stop.

    uvicorn's own limit only cancels requests. Python would still wait for the model's threads.
    """
    has_stopped = threading.Event()

    def watch() -> None:
        while not (server.should_exit or has_stopped.wait(0.1)):
            pass
        if not has_stopped.wait(seconds):
            print(
                f"Stopped with work unfinished after {seconds:g} s; see --stop-timeout.",
                file=sys.stderr,
                flush=True,
            )
            os._exit(0)

    threading.Thread(target=watch, name="natpn-stop", daemon=True).start()
    try:
        yield
    finally:
        has_stopped.set()


def is_exposed(host: str, options: Options) -> bool:
    """Whether other machines can reach this address, and need no token."""
    return options.token is None and not ipaddress.ip_address(host).is_loopback


def warn_if_exposed(host: str, options: Options) -> None:
    if is_exposed(host, options):
        warn(f"Anyone who can reach {host} can use this model. Set --token to keep them out.")
