"""Recognises the weights that a head was fitted on, and notices cheaply when they change."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from natpn_head.encoding.batches import raw_bytes

SAMPLED_VALUES = 16
# By size in bytes. NumPy has no bfloat16.
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
OTHER_WEIGHTS = (
    "The backbone has other weights than the head was fitted on. Restore them, or fit again; to "
    "train the backbone in your own loop, call unfreeze first."
)


@dataclass(frozen=True)
class Fingerprint:
    """A small summary by which a set of weights is recognised.

    Per tensor, some of its values, and the sum of all its float32 bit patterns.
    """

    samples: Tensor
    sums: Tensor

    @classmethod
    def of(cls, weights: Mapping[str, Tensor]) -> Self:
        samples, sums = [torch.zeros(SAMPLED_VALUES, dtype=torch.float32)], [0]
        for name in sorted(weights):
            tensor = weights[name]
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
                flat = tensor.detach().reshape(-1).float()
                places = torch.arange(SAMPLED_VALUES) * (len(flat) - 1) // (SAMPLED_VALUES - 1)
                samples.append(flat[places].cpu().nan_to_num())
                sums.append(sum(int(x.view(torch.int32).sum()) for x in flat.split(2**20)))
        return cls(torch.stack(samples), torch.tensor(sums))

    def matches(self, other: "Fingerprint") -> bool:
        """Whether the two are of the same weights, perhaps after rounding to 16 bits."""
        ours, theirs = self.samples, other.samples
        if ours.shape != theirs.shape:
            return False
        if torch.equal(ours, theirs):
            return torch.equal(self.sums, other.sums)
        same = ours == theirs
        for dtype in (torch.bfloat16, torch.float16):
            same |= (ours.to(dtype) == theirs) | (ours == theirs.to(dtype))
        return bool(same.all())

    def digest(self) -> str:
        contents = bytes(raw_bytes(self.samples)) + raw_bytes(self.sums)
        return hashlib.sha256(contents).hexdigest()[:16]


class SpotCheck:
    """A cheap summary of a module's weights, which changes with most edits of them.

    Fused optimizers and `.data` skip the version counters, so three values of each count too.
    """

    def __init__(self) -> None:
        self._known: _Survey | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SpotCheck, ()

    def __call__(self, module: nn.Module) -> tuple[int, bytes]:
        if (known := self._known) is None or not known.is_of(module):
            known = _Survey(module)
            # It keeps the tensors alive after a move, which a GPU's memory cannot afford.
            self._known = known if known.is_on_cpu else None
        return known.summary()


class _Survey:
    """Where a module's tensors are. One text waits for these checks, so they have no loop in Python."""

    def __init__(self, root: nn.Module) -> None:
        every: list[Any] = all_modules(root)
        self._root = root
        self._holders = [
            x for own in every for x in (own._modules, own._parameters, own._buffers) if x
        ]
        self._held = self._now_held()
        tensors = [x for x in self._held if isinstance(x, Tensor)]
        self._tensors = [x for x in tensors if x.is_floating_point() and x.numel()]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._counted = [x for x in self._tensors if not x.is_inference()]
        self._views = [
            _three_values(x) for x in self._tensors if x.device == self._tensors[0].device
        ]
        self.is_on_cpu = all(x.is_cpu for x in self._tensors)
        # Through DLPack, since `numpy()` would forbid the tensor's owner to resize it.
        as_integers = (x.view(INTEGERS[x.element_size()]) for x in self._views if self.is_on_cpu)
        self._arrays = list(map(np.from_dlpack, as_integers))

    def _now_held(self) -> list[Any]:
        return list(chain.from_iterable(map(methodcaller("values"), self._holders)))

    def is_of(self, root: nn.Module) -> bool:
        """Whether this module still holds the same modules and tensors, in the same memory."""
        held = self._now_held()
        is_same = (
            root is self._root and len(held) == len(self._held) and all(map(is_, held, self._held))
        )
        return is_same and self._addresses == list(map(Tensor.data_ptr, self._tensors))

    def summary(self) -> tuple[int, bytes]:
        versions = sum(self._addresses) + sum(map(attrgetter("_version"), self._counted))
        if self._arrays:
            return versions, np.concatenate(self._arrays).tobytes()
        return versions, bytes(raw_bytes(torch.cat(self._views))) if self._views else b""


def _three_values(tensor: Tensor) -> Tensor:
    step = 0 if 0 in tensor.stride() else (tensor.numel() - 1) // 2
    return tensor.data.as_strided((3,), (step,))


def all_modules(root: nn.Module) -> list[nn.Module]:
    """A module and all that it holds. It is several times faster than `modules()`."""
    found = [root]
    for module in found:
        if module._modules:
            found += [child for child in module._modules.values() if child is not None]
    return found


class Watch:
    """Tells whether weights are still those that it was given."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._fingerprint = Fingerprint.of(weights)
        self.digest, self._spot_check = self._fingerprint.digest(), SpotCheck()
        self._verdict: tuple[object, bool] = (None, False)

    def has_changed(
        self, module: nn.Module, weights: Callable[[], Mapping[str, Tensor]], thorough: bool
    ) -> bool:
        """Whether the weights differ now. Unless `thorough`, all are read only if a spot check differs."""
        seen, verdict = self._spot_check(module), self._verdict
        if thorough or seen != verdict[0]:
            verdict = (seen, not self._fingerprint.matches(Fingerprint.of(weights())))
            self._verdict = verdict
        return verdict[1]

    def is_of_same(self, other: "Watch") -> bool:
        """Whether the two were given the same weights."""
        return self.digest == other.digest

    @property
    def last_spot_check(self) -> object:
        """What the last spot check saw, which is a cache key for anything made from the weights."""
        return self._verdict[0]

    def forget(self) -> None:
        """Makes the next check read everything."""
        self._verdict = (None, False)
