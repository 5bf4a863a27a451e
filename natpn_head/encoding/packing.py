"""Runs a backbone's linear layers on packed copies of their weights, which suits few tokens.

PyTorch rearranges a weight for the CPU's kernel on every call, and for a short text that takes a
third of the layer's time. A packed copy is rearranged once.
"""

import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from natpn_head.encoding.fingerprint import all_modules

# With more tokens than this, packing gains nothing.
FEW_TOKENS = 128
# The copies double the memory of the linear layers, so larger backbones get none.
MAX_PACKED_BYTES = 2**29
HAS_KERNELS = (
    platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
)


class _PackedLayer:
    """Stands in for a linear layer's `forward`, in the thread that last became its `user`."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer, self.user = layer, 0
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 16)
        self._bias, self._most_values = layer.bias, FEW_TOKENS * layer.in_features
        self._product = torch.ops.mkldnn._linear_pointwise.default

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives the usual `forward` to a copy of the backbone that another thread makes meanwhile."""
        return partial, (nn.Linear.forward, self.layer)

    def __call__(self, input: Tensor) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or self.user != threading.get_ident()
            or torch.is_autocast_enabled("cpu")
            or input.is_nested
            or not 0 < input.numel() <= self._most_values
        ):
            return nn.Linear.forward(self.layer, input)
        output: Tensor = self._product(input, self._weight, self._bias, "none", [], "")
        return output


# By backbone, so that its heads share them: the version of the weights, and the layers.
_packed: WeakKeyDictionary[nn.Module, tuple[object, list[_PackedLayer]]] = WeakKeyDictionary()
_in_use = threading.Lock()


@contextmanager
def packed(backbone: nn.Module, version: object, may_copy: Callable[[], bool]) -> Iterator[None]:
    """Makes the backbone use packed weights for a while, unless another thread is using some.

    They are copied again when `version` changes, and only if `may_copy` then says so.
    """
    if not (HAS_KERNELS and torch.backends.mkldnn.enabled and _in_use.acquire(blocking=False)):
        yield
        return
    layers: list[_PackedLayer] = []
    try:
        if _packed.get(backbone, (None,))[0] != version:
            forget_packed(backbone)
            if not (wanted := _layers_to_pack(backbone)) or may_copy():
                _packed[backbone] = (version, list(map(_PackedLayer, wanted)))
        # A layer that has a `forward` of its own keeps it.
        layers = [x for x in _packed.get(backbone, (None, []))[1] if "forward" not in vars(x.layer)]
        thread = threading.get_ident()
        for own in layers:
            own.user, vars(own.layer)["forward"] = thread, own
        yield
    finally:
        for own in layers:
            vars(own.layer).pop("forward", None)
        _in_use.release()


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
