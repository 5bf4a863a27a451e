"""Recognises the weights that a head was fitted on, and notices cheaply when they change."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from natpn_head.inputs.batches import raw_bytes

SAMPLED_VALUES = 16


@dataclass(frozen=True)
class Fingerprint:
    """Per tensor, some of its values, and the sum of all its float32 bit patterns."""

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
        """The same weights, or the same but for rounding to 16 bits."""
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
        return hashlib.sha256(bytes(raw_bytes(self.samples)) + raw_bytes(self.sums)).hexdigest()[
            :16
        ]


def glance(module: nn.Module) -> tuple[int, bytes]:
    """Changes with the weights. Fused optimizers and `.data` skip the version counters, so each
    tensor's first value counts too."""
    versions, firsts = 0, []
    for inner in all_modules(module):
        for tensor in (*inner._parameters.values(), *inner._buffers.values()):
            if tensor is not None and tensor.is_floating_point() and tensor.numel():
                versions += tensor.data_ptr() + (0 if tensor.is_inference() else tensor._version)
                firsts.append(tensor.data.as_strided((), ()))
    firsts = [value for value in firsts if value.device == firsts[0].device]
    return versions, bytes(raw_bytes(torch.stack(firsts))) if firsts else b""


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Several times faster than `modules()`, which matters on every call of `predict`."""
    found = [root]
    for module in found:
        found.extend(child for child in module._modules.values() if child is not None)
    return found


class Watch:
    """Tells whether weights are still those of a fingerprint, reading them all only if need be."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        self.fingerprint = fingerprint
        self._verdict: tuple[object, bool] = (None, False)

    def has_changed(self, module: nn.Module, weights: Callable[[], Mapping[str, Tensor]]) -> bool:
        seen, verdict = glance(module), self._verdict
        if seen != verdict[0]:
            self._verdict = verdict = (
                seen,
                not self.fingerprint.matches(Fingerprint.of(weights())),
            )
        return verdict[1]

    def forget(self) -> None:
        """Makes the next check read everything."""
        self._verdict = (None, False)
