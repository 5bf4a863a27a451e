"""Runs work in a thread that ends with it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_own_thread(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Starts the work, and gives its future.

    OpenMP gives each thread that calls PyTorch a team of workers for life. While a second team
    lives, a server's own workers sleep between operations, which costs much of its throughput.
    """
    executor = ThreadPoolExecutor(1, "natpn-aside")
    future = executor.submit(work, *arguments)
    executor.shutdown(wait=False)
    return future
