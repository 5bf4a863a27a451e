"""Recognises the weights that a head was fitted on, and notices cheaply when they change."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from natpn_head.encoding.batches import raw_bytes

SAMPLED_VALUES = 16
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
        self._known: tuple[list[int], list[Tensor], list[int]] = ([], [], [])

    def __reduce__(self) -> tuple[Any, ...]:
        return SpotCheck, ()

    def __call__(self, module: nn.Module) -> tuple[int, bytes]:
        tensors = [
            tensor
            for inner in all_modules(module)
            if inner._parameters or inner._buffers
            for tensor in (*inner._parameters.values(), *inner._buffers.values())
            if tensor is not None
        ]
        addresses, known = [tensor.data_ptr() for tensor in tensors], self._known
        if addresses != known[0]:
            real = [i for i, x in enumerate(tensors) if x.is_floating_point() and x.numel()]
            views = [_three_values(tensors[index]) for index in real]
            views = [view for view in views if view.device == views[0].device]
            known = (addresses, views, real)
            # A view keeps its tensor alive after a move, which a GPU's memory cannot afford.
            self._known = known if all(view.is_cpu for view in views) else ([], [], [])
        counted = (tensors[index] for index in known[2])
        versions = sum(x.data_ptr() + (0 if x.is_inference() else x._version) for x in counted)
        return versions, bytes(raw_bytes(torch.cat(known[1]))) if known[1] else b""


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
        self._digest, self._spot_check = self._fingerprint.digest(), SpotCheck()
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
        return self._digest == other._digest

    @property
    def last_spot_check(self) -> object:
        """What the last spot check saw, which is a cache key for anything made from the weights."""
        return self._verdict[0]

    def forget(self) -> None:
        """Makes the next check read everything."""
        self._verdict = (None, False)
