"""Atomic writes."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor


def savable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies that share no memory, as safetensors requires."""
    return {
        name: tensor.detach()
        .to("cpu", copy=True, memory_format=torch.contiguous_format)
        .contiguous()
        for name, tensor in tensors.items()
    }


def serialized(tensors: Mapping[str, Tensor]) -> bytes:
    return save(savable(tensors))


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block succeeds."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        if durable:
            flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, contents: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        partial.write_bytes(contents)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
