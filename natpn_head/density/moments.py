"""Running means and a pooled covariance, which outlive the rows that they came from."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional


def group_means(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """(count, H); zero for an empty group."""
    sums, groups = values.new_zeros(count, values.shape[1]), groups.to(values.device)
    if values.device.type == "cpu":
        sums.index_add_(0, groups, values)
    else:  # a GPU's `index_add_` sums in any order, and the same seed must give the same head
        numbers = torch.arange(count, device=values.device)[:, None]
        for rows, theirs in zip(values.split(4096), groups.split(4096), strict=True):
            sums += (numbers == theirs).to(values.dtype) @ rows
    return sums / groups.bincount(minlength=count).clamp(min=1)[:, None]


def tame_deviation(values: Tensor) -> Tensor:
    """The standard deviation along rows, with the outer 1% pulled in."""
    low, high = values.cpu().quantile(torch.tensor([0.01, 0.99]), dim=0).to(values.device)
    return values.clamp(low, high).std(0, correction=0)


@dataclass(frozen=True)
class Moments:
    """(G,) counts, (G, D) means, and the (D, D) sum of squares around each row's own mean."""

    counts: Tensor
    means: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, values: Tensor, groups: Tensor, count: int) -> Self:
        groups = groups.to(values.device)
        means = group_means(values, groups, count)
        residuals = values - means[groups]
        return cls(groups.bincount(minlength=count), means, residuals.T @ residuals)

    def to(self, device: torch.device) -> "Moments":
        return Moments(self.counts.to(device), self.means.to(device), self.scatter.to(device))

    def merge(self, other: "Moments | None") -> "Moments":
        """On this one's device."""
        if other is None:
            return self
        size = max(len(self.counts), len(other.counts))
        a, b = self.grown(size), other.to(self.means.device).grown(size)
        counts = a.counts + b.counts
        gap, share = b.means - a.means, (b.counts / counts.clamp(min=1))[:, None]
        between = (gap * share * a.counts[:, None]).T @ gap
        return Moments(counts, a.means + share * gap, a.scatter + b.scatter + between)

    def grown(self, size: int) -> "Moments":
        extra = size - len(self.counts)
        counts = functional.pad(self.counts, (0, extra))
        return Moments(counts, functional.pad(self.means, (0, 0, 0, extra)), self.scatter)

    def only(self, groups: Tensor) -> "Moments":
        """These groups, whose covariance is taken to be that of all."""
        share = self.counts[groups].sum() / self.counts.sum().clamp(min=1)
        return Moments(self.counts[groups], self.means[groups], self.scatter * share)

    def pooled(self) -> "Moments":
        """As one group."""
        weights = self.counts[:, None].to(self.means.dtype)
        mean = (weights * self.means).sum(0, keepdim=True) / weights.sum().clamp(min=1)
        gap = self.means - mean
        return Moments(self.counts.sum()[None], mean, self.scatter + (weights * gap).T @ gap)
