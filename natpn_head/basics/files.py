"""Atomic writes."""

import errno
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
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
def naming_failures(path: Path) -> Iterator[None]:
    """Makes a failed write an `OSError` that names the user's path, whichever library met it."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers, which are written in Rust, give only the code, as text.
        code = re.search(r"\(os error (\d+)\)", str(error))
        number = int(code[1]) if code else getattr(error, "errno", None)
        if number is None or not (code or number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            raise
        raise OSError(number, os.strerror(number), str(path)) from error


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block succeeds."""
    path = path.expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming_failures(path):
            yield partial
            if durable:
                flush(partial)
            partial.replace(path)
            if durable:
                flush_names(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, contents: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        partial.write_bytes(contents)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def flush_names(folder: Path) -> None:
    """So that a renaming outlasts a power cut. Windows and some mounts cannot open a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
