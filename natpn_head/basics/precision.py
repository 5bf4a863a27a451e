"""The remembered rows are in float32, so the work on them is too. What needs more finds a place."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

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


@contextmanager
def full_products(device: torch.device) -> Iterator[None]:
    """No autocast and no TF32: squared distances cancel, and 10 bits would leave only noise."""
    matmul, older_setting = torch.backends.cuda.matmul, None
    if is_rounding := device.type != "cpu" and matmul.fp32_precision == "tf32":
        with suppress(RuntimeError):  # raised if the user chose by the newer setting
            older_setting = torch.get_float32_matmul_precision()
        matmul.allow_tf32 = False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if older_setting is not None:
            torch.set_float32_matmul_precision(older_setting)
        elif is_rounding:
            matmul.fp32_precision = "tf32"


@contextmanager
def float32_by_default() -> Iterator[None]:
    """For new tensors, whatever the caller's default, which comes back after."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)
