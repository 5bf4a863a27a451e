"""The remembered rows are in float32, so the work on them is too. What needs more finds a place."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs have none, and they lack most matrix decompositions too."""
    if device.type in ("cpu", "cuda"):
        return True
    try:
        torch.ones(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def decomposable(tensor: Tensor) -> Tensor:
    """On its own device if that has float64 and decompositions, else on the CPU."""
    return tensor if has_float64(tensor.device) else tensor.cpu()


def doubled(tensor: Tensor) -> Tensor:
    """In float64, on its own device if that has any."""
    return decomposable(tensor).double()


def placed(tensor: Tensor, device: torch.device) -> Tensor:
    """On the device, rounded to float32 if it has no float64."""
    is_too_wide = tensor.dtype == torch.float64 and not has_float64(device)
    return (tensor.float() if is_too_wide else tensor).to(device)


class _Unrounded:
    """Switches TF32 and bfloat16 products off for the process while any thread is inside."""

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0
        self._older_setting: str | None = None
        self._settings: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if self._inside > 1:
                return
            backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
            self._settings = [(backend, backend.fp32_precision) for backend in backends]
            if all(setting in ("none", "ieee") for _, setting in self._settings):
                self._settings = []
                return
            self._older_setting = None
            with suppress(RuntimeError):  # raised if the user chose by the newer settings
                self._older_setting = torch.get_float32_matmul_precision()
            torch.set_float32_matmul_precision("highest")

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._inside or not self._settings:
                return
            if self._older_setting is not None:
                torch.set_float32_matmul_precision(self._older_setting)
            for backend, setting in self._settings:
                backend.fp32_precision = setting


_UNROUNDED = _Unrounded()


@contextmanager
def full_products(device: torch.device = CPU) -> Iterator[None]:
    """No autocast and no TF32: squared distances cancel, and 10 bits would leave only noise."""
    # An exporter cannot trace a lock, and its graph is in float32.
    if torch.compiler.is_compiling():
        yield
        return
    is_cast = torch.is_autocast_enabled(device.type)
    with _UNROUNDED, torch.autocast(device.type, enabled=False) if is_cast else nullcontext():
        yield


@contextmanager
def float32_by_default() -> Iterator[None]:
    """For new tensors, whatever the caller's default, which comes back after."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)
