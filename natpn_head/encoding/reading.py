"""Runs a frozen backbone over inputs."""

import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from natpn_head.adapter import Adapter
from natpn_head.basics.notices import warn
from natpn_head.data.rows import Batch, Reading
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass, Pending, encoded_batches
from natpn_head.encoding.cache import FeatureCache, identity_of
from natpn_head.encoding.unfreezing import in_eval_mode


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
    if platform.machine().lower() in ("x86_64", "amd64"):
        return bool(torch.cpu._is_avx512_bf16_supported())
    has_kernels = torch.backends.mkldnn.is_available()
    return bool(has_kernels and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def read_pending(adapter: Adapter, pending: Pending, run: Pass, autocast: bool) -> Reading:
    """Runs the backbone on one batch, and gives its reading in at least float32."""
    with precision(adapter, autocast):
        batch = adapter.place(adapter.collate(pending.rows))
        reading = run.layout.read(adapter, batch, run.statistics)
    return reading.map(lambda x: x.float() if x.dtype in (torch.float16, torch.bfloat16) else x)


def read_with_torch(adapter: Adapter, source: Source, run: Pass, autocast: bool) -> Iterator[Batch]:
    """Yields the source's batches from the backbone in PyTorch, in eval mode and without gradients."""

    def read(pending: Pending) -> Reading:
        with torch.no_grad():
            return read_pending(adapter, pending, run, autocast)

    with in_eval_mode(adapter.backbone):
        yield from read_batches(adapter, source, run, read, precision_name(adapter, autocast))


def read_batches(
    adapter: Adapter, source: Source, run: Pass, read: Callable[[Pending], Reading], method: str
) -> Iterator[Batch]:
    """Yields the source's batches from `read`, or from the feature cache, and warns of cut inputs.

    `method` names how `read` computes, so that the cache keeps the methods apart.
    """
    truncated, cache = 0, None
    for pending in encoded_batches(adapter, source, run):
        truncated += sum(row.truncated for row in pending.rows)
        if run.cache_dir is None or pending.keys is None:
            yield pending.with_reading(read(pending), run.layout)
            continue
        if cache is None:  # only now has the adapter made its plan
            settings = (run.layout.name, run.statistics, method)
            cache = FeatureCache(run.cache_dir, identity_of(adapter, settings))
        yield pending.with_reading(cache.fetch(pending.keys, partial(read, pending)), run.layout)
    if truncated:
        warn(
            f"{truncated} input{'s were' if truncated > 1 else ' was'} longer than the model takes "
            "and truncated. Split long inputs if their ends matter."
        )
