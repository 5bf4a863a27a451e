"""Permanent hooks that record only while their owner, in this thread, is listening.

Module-level functions and a thread-local are the one design that survives concurrent calls,
`deepcopy`, `torch.compile` and `torch.export` together.
"""

import threading
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from natpn_adapters.pooling import mask_for, pool
from natpn_adapters.statistics import thinned


class _Listening(threading.local):
    def __init__(self) -> None:
        self.owner = ""
        self.heard: dict[str, Any] = {}
        self.mask: Tensor | None = None


listening = _Listening()


def layer_role(name: str) -> str:
    """The role of the tap on an earlier block that is read."""
    return f"block {name}"


def first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    # A tuple of types, as older versions of `torch.compile` cannot follow a union.
    for inner in value if isinstance(value, (list, tuple)) else ():
        if (found := first_tensor(inner)) is not None:
            return found
    return None


def _record(
    owner: str,
    role: str,
    place: Mapping[str, Any],
    _: nn.Module,
    args: Any,
    kwargs: Any,
    output: Any,
) -> None:
    if listening.owner != owner or role not in listening.heard:
        return
    result = first_tensor(output)
    if result is not None and "width" in place:
        listening.heard[role] = (None, _pooled(result, place["channels_first"]))
        return
    if result is not None and role == "early":
        result = thinned(result, place["channels_first"])
    # Copied, because an in-place activation may follow.
    kept = None if result is None else result.clone()
    listening.heard[role] = (first_tensor([args, kwargs]), kept)


def _pooled(output: Tensor, channels_first: bool) -> Tensor:
    """Pooled at once, so that no block's whole output is copied or kept."""
    # Without gradients, since a checkpointed block is run again while nobody listens.
    features = output.detach().movedim(1, -1) if channels_first else output.detach()
    if features.ndim == 2:
        return features.to(torch.promote_types(features.dtype, torch.float32), copy=True)
    return pool(features, mask_for(features, listening.mask), ["mean"])


class Taps:
    def __init__(self) -> None:
        self._owner = uuid.uuid4().hex
        self._handles: dict[str, RemovableHandle] = {}

    def place(self, role: str, module: nn.Module, place: Mapping[str, Any]) -> None:
        if role not in self._handles:
            hook = partial(_record, self._owner, role, dict(place))
            self._handles[role] = module.register_forward_hook(hook, with_kwargs=True)

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def listen(
        self, roles: list[str], optional: list[str], mask: Tensor | None, call: Any, *args: Any
    ) -> tuple[Any, dict[str, Any]]:
        """The call's result, and each role's (input, output) in its last firing.

        The output of a place that states its `width` is its mean over the positions in `mask`.
        An `optional` role that did not fire is None.
        """
        earlier = listening.owner, listening.heard, listening.mask
        heard: dict[str, Any] = dict.fromkeys([*roles, *optional])
        listening.owner, listening.heard, listening.mask = self._owner, heard, mask
        try:
            result = call(*args)
        finally:
            listening.owner, listening.heard, listening.mask = earlier
        for role in roles:
            if heard[role] is None:
                raise RuntimeError(
                    f"Our hook on the backbone's {role} layer did not fire. Attach before you "
                    "compile or wrap the backbone, and switch its gradient checkpointing off."
                )
        return result, heard
