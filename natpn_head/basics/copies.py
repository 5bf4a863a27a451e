"""Copies a model to the CPU, and leaves the original where it is."""

import copy
from typing import Any, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


def on_cpu(module: M, *shared: Any) -> M:
    """The module itself if it is on the CPU; else a copy that takes no room on its device.

    The `shared` objects inside it are not copied.
    """
    # A model keeps cached heads in a tuple, out of its state dict.
    tuples = [x for inner in module.modules() for x in vars(inner).values() if isinstance(x, tuple)]
    holders: list[nn.Module] = [
        module,
        *(x for held in tuples for x in held if isinstance(x, nn.Module)),
    ]
    tensors = [x for holder in holders for x in (*holder.parameters(), *holder.buffers())]
    if all(tensor.device.type == "cpu" for tensor in tensors):
        return module
    copies: dict[int, Any] = {id(thing): thing for thing in shared}
    for tensor in tensors:
        moved = tensor.detach().cpu()
        copies[id(tensor)] = (
            nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved
        )
    return copy.deepcopy(module, copies)
