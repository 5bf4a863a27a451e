"""One probe pass with a hook on every module, and what can be read off it."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from natpn_adapters.taps import first_tensor

PROBE_ROWS = 2
# The early layer is this far through the convolutions and linear layers.
EARLY_DEPTH = 0.15
# Heads come last. Keeping every activation of a large model would take gigabytes.
CALLS_WITH_VALUES = 64
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class Call:
    name: str
    module: nn.Module
    input: Tensor | None
    output: Tensor

    def shapes_only(self) -> "Call":
        given = None if self.input is None else self.input.to("meta")
        return Call(self.name, self.module, given, self.output.to("meta"))

    @property
    def is_projection(self) -> bool:
        """A linear layer or a convolution. GPT-2's `Conv1D` is a linear layer."""
        return (
            isinstance(self.module, (nn.Linear, *CONVOLUTIONS))
            or type(self.module).__name__ == "Conv1D"
        )

    @property
    def channels_first(self) -> bool:
        return isinstance(self.module, CONVOLUTIONS)


class Trace:
    """The calls that returned a tensor, in the order in which they finished."""

    def __init__(self, root: nn.Module, run: Callable[[], Any]) -> None:
        self.calls: list[Call] = []
        self._thread = threading.get_ident()
        handles = [
            module.register_forward_hook(partial(self._record, name), with_kwargs=True)
            for name, module in root.named_modules()
            if name and not isinstance(module, torch.jit.ScriptModule)
        ]
        try:
            self.result = run()
        finally:
            for handle in handles:
                handle.remove()
        self.counts = Counter(call.name for call in self.calls)

    def _record(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        result = first_tensor(output)
        if result is not None and threading.get_ident() == self._thread:
            self.calls.append(Call(name, module, first_tensor([args, kwargs]), result))
            if len(self.calls) > CALLS_WITH_VALUES:
                self.calls[-CALLS_WITH_VALUES - 1] = self.calls[
                    -CALLS_WITH_VALUES - 1
                ].shapes_only()

    def last_call_of(self, name: str) -> Call:
        call = next((call for call in reversed(self.calls) if call.name == name), None)
        if call is None or call.output.ndim < 2 or len(call.output) != PROBE_ROWS:
            raise ValueError(
                f"The layer {name!r} gives no tensor with a row per input. {self.candidates()}"
            )
        return call

    def candidates(self) -> str:
        shapes = {
            call.name: ("batch", *call.output.shape[1:])
            for call in self.calls
            if call.output.ndim >= 2 and len(call.output) == PROBE_ROWS
        }
        shown = [f"{name} ({', '.join(map(str, shape))})" for name, shape in shapes.items()][-15:]
        if not shown:
            return "No layer fired: attach before you compile or script the backbone."
        return f"Pass layer= with the one whose output is the latent. The last are: {'; '.join(shown)}."

    def has_channels_first(self, tensor: Tensor, until: Call | None = None) -> bool:
        """By the latest projection's width; a shape alone can mislead."""
        if tensor.ndim <= 2:
            return False
        end = next((i for i, call in enumerate(self.calls) if call is until), len(self.calls))
        for call in reversed(self.calls[: end + 1]):
            if call.is_projection:
                width = call.output.shape[1 if call.channels_first else -1]
                first, last = tensor.shape[1] == width, tensor.shape[-1] == width
                if first != last:
                    return first
                if first and (tensor.ndim != 4 or tensor.shape[2] == width):
                    return call.channels_first
                break
        return tensor.ndim > 3 and not tensor.shape[1] == tensor.shape[2] != tensor.shape[3]

    def early_layer(self, length: int | None) -> dict[str, Any] | None:
        """A layer with positions to take statistics over; for text, one per token."""
        found = [
            call
            for call in self.calls
            if call.is_projection
            and self.counts[call.name] == 1
            and call.output.ndim in (3, 4)
            and len(call.output) == PROBE_ROWS
        ]
        shapes = [c.output.shape[2:] if c.channels_first else c.output.shape[1:-1] for c in found]
        found = [
            call
            for call, shape in zip(found, shapes, strict=True)
            if (shape.numel() > 1 if length is None else shape == (length,))
        ]
        if not found:
            return None
        call = found[int(EARLY_DEPTH * len(found))]
        return {"layer": call.name, "channels_first": call.channels_first}


def agree(ours: Tensor, theirs: Tensor, eps: float = 0.0) -> bool:
    """Equal but for shape and rounding; `eps` is that of a coarser dtype that they went through."""
    if ours.numel() != theirs.numel() or ours.is_meta:
        return False
    tolerance = max(1e-4, 4 * eps, 4 * torch.finfo(theirs.dtype).eps) * float(theirs.abs().max())
    return bool((ours.reshape(theirs.shape) - theirs).abs().max() <= tolerance)
