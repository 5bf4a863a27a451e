"""Atomic writes."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors.torch import save
from torch import Tensor


def savable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies the tensors to the CPU so that they share no memory, as safetensors requires."""
    return {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}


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
    """A path to write to, which takes the place of `path` only if the block succeeds.

    The file gets the mode of the one that it replaces, or else the one that the umask gives.
    """
    path = path.expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with naming_failures(path):
            # While it is being written, too, it is no more open to others than the earlier file.
            partial.touch(mode_of(path) | 0o600 if path.exists() else 0o666)
            mode = mode_of(path if path.exists() else partial)
            yield partial
            if durable:
                flush(partial)
            set_mode(partial, mode)
            _put_in_place(partial, path)
            if durable:
                flush_names(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _put_in_place(finished: Path, path: Path) -> None:
    """Renames a file to `path`. If that is refused, its contents are kept all the same."""
    try:
        finished.replace(path)
    except OSError as error:
        # A file that is itself a mount, as with `docker run -v`, can only be written over.
        is_mount = error.errno in (errno.EBUSY, errno.EXDEV)
        if not is_mount and not isinstance(error, PermissionError):
            raise
        kept = path.with_name(f"{path.stem[:100]}-new-{uuid.uuid4().hex[:8]}{path.suffix}")
        shutil.move(finished, kept, copy_function=_copy_with_mode)
        if is_mount:
            with suppress(OSError):
                shutil.copyfile(kept, path)
                flush(path)
                kept.unlink()
                return
        raise OSError(
            error.errno,
            f"{path} could not be replaced ({error.strerror}), so the new file is {kept}. Close "
            "any program that has the old one open, and rename the new one.",
        ) from error


def _copy_with_mode(source: str, target: str) -> None:
    Path(target).touch(mode_of(Path(source)) | 0o600)
    shutil.copyfile(source, target)


def mode_of(path: Path) -> int:
    return path.stat().st_mode & 0o777


def set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # FAT and some mounts have no modes
        path.chmod(mode)


def write_atomically(path: Path, contents: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as partial:
        partial.write_bytes(contents)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def flush_names(folder: Path) -> None:
    """Writes a folder's list of files to disk, so that a renaming outlasts a power cut."""
    with suppress(OSError):  # Windows and some mounts cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
