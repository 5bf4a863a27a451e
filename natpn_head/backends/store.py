"""Graphs on disk, so that a later process need not make them again. None holds a user's data."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from natpn_head.basics.files import write_atomically

# How ONNX begins a model's `doc_string` of 64 bytes, so that a sealed file is still valid ONNX.
SEAL_START = b"\x32\x40"


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("NATPN_CACHE") or Path(home, "natpn-head")).expanduser()


def name_of(*settings: object) -> str:
    """A name for the graph that this release makes with these settings."""
    return hashlib.sha256(repr((settings, _own_code(), torch.__version__)).encode()).hexdigest()[
        :32
    ]


def stored(name: str) -> bytes | None:
    """The graph of this name; None if its file is missing or damaged."""
    with suppress(OSError):
        graph, start, seal = (cache_folder() / f"{name}.onnx").read_bytes().rpartition(SEAL_START)
        if start + seal == _seal(graph, name):
            return graph
    return None


def store(name: str, graph: bytes) -> None:
    with suppress(OSError):  # a read-only home costs only the time to make it again
        write_atomically(cache_folder() / f"{name}.onnx", graph + _seal(graph, name), durable=False)


def stored_or_made(name: str, count: int, make: Callable[[], list[bytes]]) -> list[bytes]:
    """The `count` graphs of this name, which `make` gives unless all of them are stored."""
    names = [f"{name}-{index}" for index in range(count)]
    if len(graphs := list(filter(None, map(stored, names)))) < count:
        for own, graph in zip(names, graphs := make(), strict=True):
            store(own, graph)
    return graphs


def _seal(graph: bytes, name: str) -> bytes:
    """What ends a stored file: a checksum of the graph and of the file's name."""
    hasher = hashlib.sha256(f"{name}.onnx".encode())
    hasher.update(graph)
    return SEAL_START + hasher.hexdigest().encode()


@cache
def _own_code() -> str:
    """A hash of the code that rewrites graphs, since PyTorch cannot check one in int8."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
