"""Runs a frozen backbone over inputs."""

import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from natpn_head.adapter import Adapter
from natpn_head.basics.notices import warn
from natpn_head.data.rows import Batch, Reading
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass, Pending, encoded_batches
from natpn_head.encoding.cache import FeatureCache, identity_of
from natpn_head.encoding.gates import Gated, Gates
from natpn_head.encoding.unfreezing import in_eval_mode

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def precision(adapter: Adapter, autocast: bool) -> AbstractContextManager[Any]:
    """The context in which the backbone runs: bfloat16 autocast, if asked for and supported."""
    if not autocast or not has_bfloat16(device := adapter.placement()[0]):
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16)


def precision_name(adapter: Adapter, autocast: bool) -> str:
    """The name of the precision that the backbone runs in. float64 counts as float32."""
    device, dtype = adapter.placement()
    if dtype == torch.float64:
        return "float32"
    return "bfloat16" if autocast and has_bfloat16(device) else str(dtype).removeprefix("torch.")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 in hardware. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8 or torch.version.hip is not None
    if device.type != "cpu":
        return True
    if IS_X86:
        return bool(torch.cpu._is_avx512_bf16_supported())
    has_kernels = torch.backends.mkldnn.is_available()
    return bool(has_kernels and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def read_pending(adapter: Adapter, pending: Pending, run: Pass, autocast: bool) -> Reading:
    """Runs the backbone on one batch, and gives its reading in at least float32."""
    with precision(adapter, autocast):
        batch = adapter.place(adapter.collate(pending.rows))
        reading = run.layout.read(adapter, batch, run.statistics)
    return reading.map(_in_32_bits)


@dataclass(frozen=True)
class Reader:
    """Runs a backbone on batches. `method` names how, so that the cache keeps the methods apart."""

    whole: Callable[[Pending], Reading]
    gated: Callable[[Pending, Gates], Gated]
    method: str


@contextmanager
def torch_reader(adapter: Any, run: Pass, autocast: bool) -> Iterator[Reader]:
    """Reads with the backbone in PyTorch, in eval mode and without gradients."""

    def whole(pending: Pending) -> Reading:
        with torch.no_grad():
            return read_pending(adapter, pending, run, autocast)

    def gated(pending: Pending, gates: Gates) -> Gated:
        with torch.no_grad(), precision(adapter, autocast):
            batch = adapter.place(adapter.collate(pending.rows))
            statistics, rest = adapter.read_gated(batch, run.statistics, gates)
        return Gated(statistics, rest and rest.map(_in_32_bits))

    with in_eval_mode(adapter.backbone):
        yield Reader(whole, gated, precision_name(adapter, autocast))


def _in_32_bits(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def read_batches(adapter: Adapter, source: Source, run: Pass, reader: Reader) -> Iterator[Batch]:
    """Yields the source's batches from the reader, or from the feature cache."""
    cache = None
    for pending in pending_batches(adapter, source, run):
        if run.cache_dir is None or pending.keys is None:
            yield pending.with_reading(reader.whole(pending), run.layout)
            continue
        if cache is None:  # only now has the adapter made its plan
            settings = (run.layout.name, run.statistics, reader.method)
            cache = FeatureCache(run.cache_dir, identity_of(adapter, settings))
        reading = cache.fetch(pending.keys, partial(reader.whole, pending))
        yield pending.with_reading(reading, run.layout)


def pending_batches(adapter: Adapter, source: Source, run: Pass) -> Iterator[Pending]:
    """Yields the batches for the backbone, and then warns of inputs that were cut."""
    truncated = 0
    for pending in encoded_batches(adapter, source, run):
        truncated += sum(row.truncated for row in pending.rows)
        yield pending
    if truncated:
        warn(
            f"{truncated} input{'s were' if truncated > 1 else ' was'} longer than the model takes "
            "and truncated. Split long inputs if their ends matter."
        )
