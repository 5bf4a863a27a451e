"""Runs a backbone's linear layers on packed copies of their weights, which suits few tokens.

PyTorch rearranges a weight for the CPU's kernel on every call, and for a short text that takes a
third of the layer's time. A packed copy is rearranged once.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from natpn_head.encoding.fingerprint import all_modules
from natpn_head.encoding.reading import IS_X86

# With more tokens than this, packing gains nothing.
FEW_TOKENS = 128
# The copies double the memory of the linear layers, so larger backbones get none.
MAX_PACKED_BYTES = 2**29
HAS_KERNELS = IS_X86 and torch.backends.mkldnn.is_available()


class _PackedLayer:
    """Stands in for a linear layer's `forward`, in the threads that are listed in `users`."""

    def __init__(self, layer: nn.Linear, users: list[int]) -> None:
        self.layer, self._users = layer, users
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 16)
        self._bias, self._most_values = layer.bias, FEW_TOKENS * layer.in_features
        self._product = torch.ops.mkldnn._linear_pointwise.default

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives the usual `forward` to a copy of the backbone that another thread makes meanwhile."""
        return partial, (nn.Linear.forward, self.layer)

    def __call__(self, input: Tensor) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or threading.get_ident() not in self._users
            or torch.is_autocast_enabled("cpu")
            or input.is_nested
            or not 0 < input.numel() <= self._most_values
        ):
            return nn.Linear.forward(self.layer, input)
        output: Tensor = self._product(input, self._weight, self._bias, "none", [], "")
        return output


class _Packing:
    """One version of a backbone's packed layers, which stand in while any thread uses them."""

    def __init__(self, version: object, layers: list[nn.Linear]) -> None:
        self.version = version
        self._users: list[int] = []
        self._stand_ins = [_PackedLayer(layer, self._users) for layer in layers]

    def enter(self) -> None:
        self._users.append(threading.get_ident())
        for own in self._stand_ins:
            vars(own.layer).setdefault("forward", own)  # a `forward` of the user's own stays

    def leave(self) -> None:
        self._users.remove(threading.get_ident())
        if self._users:
            return
        for own in self._stand_ins:
            if vars(own.layer).get("forward") is own:
                del vars(own.layer)["forward"]


# By backbone, so that its heads share them.
_packed: WeakKeyDictionary[nn.Module, _Packing] = WeakKeyDictionary()
_changing = threading.Lock()


@contextmanager
def packed(backbone: nn.Module, version: object, may_copy: Callable[[], bool]) -> Iterator[None]:
    """Makes the backbone use packed weights for a while, in this thread.

    They are copied again when `version` changes, and only if `may_copy` then says so.
    """
    if not (HAS_KERNELS and torch.backends.mkldnn.enabled):
        yield
        return
    with _changing:
        if (own := _packed.get(backbone)) is None or own.version != version:
            layers = _layers_to_pack(backbone)
            own = _packed[backbone] = _Packing(version, layers if layers and may_copy() else [])
        own.enter()
    try:
        yield
    finally:
        with _changing:
            own.leave()


def forget_packed(backbone: nn.Module) -> None:
    """Frees the packed copies of a backbone's weights."""
    _packed.pop(backbone, None)


def _layers_to_pack(backbone: nn.Module) -> list[nn.Linear]:
    """The plain linear layers in float32 on the CPU; none if they are too large together."""
    layers = [
        layer
        for layer in dict.fromkeys(all_modules(backbone)[1:])
        if type(layer) is nn.Linear
        and all(x is None or type(x) is nn.Parameter for x in (layer.weight, layer.bias))
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel()
    ]
    return layers if sum(layer.weight.nbytes for layer in layers) <= MAX_PACKED_BYTES else []
