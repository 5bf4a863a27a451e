"""Binds a port, and runs the routes in uvicorn until a signal comes."""

import gc
import ipaddress
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import uvicorn

from natpn_head.basics.notices import warn
from natpn_head.predictor import Predictor
from natpn_head.serving.app import build_app
from natpn_head.serving.options import Options
from natpn_head.serving.service import Service

# Longer than load balancers and clients keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 75


def reserve(host: str, port: int) -> socket.socket:
    """A bound socket. It refuses connections until the server is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP
        )[0]
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            # On Windows the option would let two servers share a port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
            listener.bind(address)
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


def build_server(model: Predictor, options: Options) -> uvicorn.Server:
    service = Service(model, options)
    service.batcher.thread.submit(service.warm_up).result()
    config = uvicorn.Config(
        build_app(service),
        log_level="warning",
        access_log=False,
        lifespan="on",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)


def run(model: Predictor, listener: socket.socket, options: Options) -> None:
    """Returns after SIGTERM or Ctrl+C, once every request that was accepted has its answer."""
    server = build_server(model, options)
    gc.freeze()  # or each full collection would stall all requests to walk the libraries' objects
    host, port = listener.getsockname()[:2]
    warn_if_exposed(host, options)
    # uvicorn raises the signal again when it is done, which would make a clean stop look failed.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    listener.listen(server.config.backlog)
    print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr)
    server.run([listener])


def warn_if_exposed(host: str, options: Options) -> None:
    if options.token is None and not ipaddress.ip_address(host).is_loopback:
        warn(f"Anyone who can reach {host} can use this model. Set --token to keep them out.")
