"""The base of every fitted piece of a head."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

PARTS: dict[str, type["Part"]] = {}


class Part(nn.Module):
    """A module that is made of its constructor's arguments, and that never drops below float32.

    The saved format knows a part by its `name`, and its fields by those arguments and their
    types. Classes, modules and attributes can therefore be renamed without changing any file.
    """

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            PARTS[cls.name] = cls

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments: by default, the attributes of the same names."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def replace(self, **changes: Any) -> Self:
        """A new part with some arguments changed. It shares the others with this one."""
        return type(self)(**self.arguments() | changes)

    def keep(self, **tensors: Tensor | None) -> None:
        """Registers tensors as buffers, so that they follow the part to another device."""
        for name, tensor in tensors.items():
            self.register_buffer(name, None if tensor is None else tensor.detach())

    def on_cpu(self) -> Self:
        """Itself, or a copy if it lives on another device."""
        own = [x for x in self._buffers.values() if x is not None]
        is_there = all(buffer.is_cpu for buffer in (self.buffers() if self._modules else own))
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
