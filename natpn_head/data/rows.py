"""Bundles of tensors that share their first dimension."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from natpn_head.data.ids import packed

STATISTICS = {
    "input": "input_statistics",
    "early layer": "early_statistics",
    "detail": "detail_statistics",
}


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Every field is a tensor with one entry per row, or None."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(x) for name, x in self.tensors().items()})

    def take(self, index: Any) -> Self:
        return self.map(lambda tensor: tensor[index])

    def __len__(self) -> int:
        return len(next(iter(self.tensors().values())))

    @classmethod
    def of(cls, tensors: Mapping[str, Any]) -> Self:
        return cls(**tensors)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """One after the other, keeping the fields that all parts have."""
        columns = [part.tensors() for part in parts]
        shared = [name for name in columns[0] if all(name in other for other in columns)]
        return cls.of({name: join_padded([part[name] for part in columns]) for name in shared})


def join_padded(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, with zeros where later dimensions differ."""
    shapes = {tensor.shape[1:] for tensor in tensors}
    if len(shapes) == 1:
        return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]
    largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    joined = tensors[0].new_zeros(sum(map(len, tensors)), *largest)
    start = 0
    for tensor in tensors:
        joined[start : start + len(tensor), *map(slice, tensor.shape[1:])] = tensor
        start += len(tensor)
    return joined


def mean_over_positions(values: Tensor, mask: Tensor | None) -> Tensor:
    """(B, *grid, D) to (B, D), over the positions where the (B, *grid) mask is true."""
    values = values.flatten(1, -2)
    if mask is None:
        return values.mean(1)
    real = mask.flatten(1).unsqueeze(-1)
    return torch.where(real, values, 0.0).sum(1) / real.sum(1).clamp_min(1)


def statistics_of(rows: Rows) -> dict[str, Tensor]:
    """Those that the rows have, under the names that users see."""
    return {
        name: x for name, field in STATISTICS.items() if (x := getattr(rows, field)) is not None
    }


def at_most(rows: int, most: int) -> Tensor:
    """Indices of all rows, or of a fixed random subset, in order."""
    if rows <= most:
        return torch.arange(rows)
    return torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:most].sort().values


@dataclass(frozen=True, kw_only=True)
class Reading(Rows):
    """What an adapter reads from one pass of the backbone.

    Args:
        latent: (B, D), or (B, *grid, D) per token or pixel.
        logits: A kept classifier's.
        mask: (B, *grid), true at the real positions.
        input_statistics, early_statistics, detail_statistics: Each (B, S), for the shift signal.
        layers: (B, L, W), the pooled outputs of earlier blocks, shallow to deep, padded with zeros.
        patches: (B, h, w, P), what each part of a picture looks like; for task="anomaly" only.

    >>> len(natpn.Reading(latent=torch.zeros(5, 8)))
    5
    """

    latent: Tensor
    logits: Tensor | None = None
    mask: Tensor | None = None
    input_statistics: Tensor | None = None
    early_statistics: Tensor | None = None
    layers: Tensor | None = None
    detail_statistics: Tensor | None = None
    patches: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Patches(Rows):
    """Parts of good pictures on the CPU, each with the hash of its picture."""

    vectors: Tensor
    keys: Tensor


@dataclass(frozen=True, kw_only=True)
class Strays(Reading):
    """Examples of what must be refused, with the hashes of their inputs."""

    keys: Tensor


@dataclass(frozen=True, kw_only=True)
class StrayNames(Rows):
    """The ids and groups under which `forget` finds strays. One stray's hash may have several."""

    keys: Tensor
    ids: Tensor
    groups: Tensor


@dataclass(frozen=True, kw_only=True)
class Table(Reading):
    """Training rows on the CPU: one per input, or per labelled position."""

    # The label, or where `labelled` is False, the kept classifier's own prediction.
    targets: Tensor
    labelled: Tensor
    # Rows that the backbone was trained on, which cannot stand in for new inputs.
    pinned: Tensor
    # Hashes of the input and of its group. Rows that share either stay in one fold.
    keys: Tensor
    groups: Tensor
    # The input's place in the order given.
    owners: Tensor
    # (N, bytes), as `ids.packed` gives them. Format 1 had none.
    ids: Tensor | None = None

    def row_ids(self) -> Tensor:
        return packed(self.owners.tolist()) if self.ids is None else self.ids


@dataclass(frozen=True, kw_only=True)
class Scores(Rows):
    """What a head says about rows, before any threshold."""

    estimate: Tensor
    log_evidence: Tensor
    value: Tensor
    # Higher is more usual.
    shift: Tensor | None = None
    mask: Tensor | None = None
    # Which inputs were cut at the backbone's limit; None if none was.
    truncated: Tensor | None = None
    # (N, h, w): how unusual each patch of a picture is.
    patch_map: Tensor | None = None
    # Where each picture lies on that grid, or on the grid of `mask`; see placements.py.
    placements: Tensor | None = None
    # The rest is filled in only for the verbs that study rows: calibrate, evaluate and drift.
    targets: Tensor | None = None
    labelled: Tensor | None = None
    keys: Tensor | None = None
    groups: Tensor | None = None
    latent: Tensor | None = None
    logits: Tensor | None = None
    layers: Tensor | None = None
    sketch: Tensor | None = None
    input_statistics: Tensor | None = None
    early_statistics: Tensor | None = None
    detail_statistics: Tensor | None = None

    def reading(self) -> Reading:
        """What the network read of these rows, where that was kept."""
        assert self.latent is not None
        return Reading(latent=self.latent, logits=self.logits, layers=self.layers)

    def flat(self) -> "Scores":
        """One row per real position."""
        if self.mask is None:
            return self
        per_input: dict[str, Any] = dict.fromkeys(
            ["truncated", "keys", "groups", "sketch", "placements"]
        )
        return replace(self, mask=None, **per_input).take(self.mask)

    def with_labels(self) -> tuple["Scores", Tensor]:
        """The labelled ones among flat rows, and their targets."""
        if self.labelled is None or self.targets is None:
            return self.take(slice(0)), self.value[:0]
        return self.take(self.labelled), self.targets[self.labelled]
