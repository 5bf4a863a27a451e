"""The base of every fitted piece of a head: JSON settings plus named tensors."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn


class Part(nn.Module):
    """A module that `cls(**settings)` and `restore` rebuild, and that never drops below float32."""

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON."""
        return {}

    def declare(self, *names: str) -> None:
        """Registers buffers whose shapes only a fit or a saved file can tell."""
        for name in names:
            self.register_buffer(name, torch.zeros(0))

    def restore(self, tensors: Mapping[str, Tensor]) -> Self:
        """Like `load_state_dict`, but takes the saved shapes and dtypes."""
        expected = self.state_dict(keep_vars=True)
        if differing := sorted(expected.keys() ^ tensors.keys()):
            raise ValueError(f"The saved tensors do not match the saved settings: {differing}.")
        for name, saved in tensors.items():
            expected[name].data = saved.detach().clone(memory_format=torch.contiguous_format)
        return self

    def on_cpu(self) -> Self:
        """Itself, or a copy if it lives on another device."""
        is_there = all(buffer.device.type == "cpu" for buffer in self.buffers())
        return self if is_there else copy.deepcopy(self).cpu()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `model.half()` is meant for the backbone: digamma and exp are useless in 16 bits.
        def at_least_float32(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if moved.dtype in (torch.float16, torch.bfloat16):
                return tensor.to(moved.device, torch.float32)
            return moved

        nn.Module._apply(self, at_least_float32, recurse)
        return self
