"""What the count families share: their link, quantiles by search and entropy by summation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from natpn_head.families.base import MAX_LOG_EVIDENCE, Family
from natpn_head.labels import Counts

# Targets that are no more dispersed than the likelihood would ask for infinite prior evidence.
MAX_PRIOR_EVIDENCE = 100.0
MAX_LOG_RATIO = 20.0
LARGEST_COUNT = 2.0**52
ENTROPY_CELLS = 256


class CountPredictive(ABC):
    """Quantiles of a distribution on 0, 1, 2, …, from its two tails."""

    @property
    @abstractmethod
    def mean(self) -> Tensor: ...

    @abstractmethod
    def mass(self, counts: np.ndarray, above: bool) -> np.ndarray:
        """P(Y > counts) if `above`, else P(Y ≤ counts)."""

    def cdf(self, value: Tensor) -> Tensor:
        counts = np.floor(as_array(value))
        below = np.where(counts < 0, 0, self.mass(counts.clip(0), False))
        return torch.from_numpy(below).to(self.mean)

    def icdf(self, value: Tensor) -> Tensor:
        level = as_array(torch.as_tensor(value))
        return self._first(lambda counts: self.mass(counts, False) >= level)

    def tail(self, value: Tensor) -> Tensor:
        """The smaller of P(Y ≤ value) and P(Y ≥ value)."""
        counts = as_array(value)
        upper = np.where(counts < 1, 1, self.mass((counts - 1).clip(0), True))
        return torch.from_numpy(np.asarray(np.minimum(self.mass(counts, False), upper)))

    def central(self, tail: Tensor) -> tuple[Tensor, Tensor]:
        """The counts whose `tail` is at least the given one; always with the median."""
        least = np.minimum(as_array(tail) * (1 - 1e-5), 0.5)  # ties survive rounding
        low = self._first(lambda counts: self.mass(counts, False) >= least)
        high = self._first(lambda counts: (self.mass(counts, True) < least) | (least == 0))
        return low, torch.where(tail > 0, torch.maximum(low, high), math.inf)

    def _first(self, holds: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        """The smallest count at which a monotone condition holds."""
        high = np.ceil(as_array(self.mean))
        while (short := ~holds(high) & (high < LARGEST_COUNT)).any():
            high = np.where(short, 4 * high + 1, high)
        low = np.full_like(high, -1)
        high = np.minimum(high, LARGEST_COUNT)
        while (unsettled := high - low > 1).any():
            middle = np.where(unsettled, np.floor((low + high) / 2), high)
            found = holds(middle)
            low, high = np.where(found, low, middle), np.where(found, middle, high)
        return torch.from_numpy(np.asarray(high)).to(self.mean)


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def count_entropy(log_prob: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """−Σ p log p between `low` and `high`: exact on short ranges, by widening cells on long."""
    steps = torch.arange(ENTROPY_CELLS + 1).to(low)
    spare = (high - low - ENTROPY_CELLS).clamp(min=0)[..., None]
    edges = low.floor()[..., None] + steps + (spare * (steps / ENTROPY_CELLS) ** 3).floor()
    log_mass = log_prob((edges[..., 1:] + edges[..., :-1] - 1) / 2)
    return -(edges.diff() * log_mass.exp() * log_mass).sum(-1)


class CountFamily(Family):
    """The estimate is the log of the mean; the decoder gives its ratio to the targets' mean."""

    task = "count"
    labels = Counts

    prior_mean: Tensor
    prior_variance: Tensor

    def __init__(self, shape: Sequence[int] = (), classes: int = 0) -> None:
        super().__init__(shape)
        self.register_buffer("prior_mean", torch.ones(self.shape))
        self.register_buffer("prior_variance", torch.full(self.shape, 4.0))

    def match_prior(self, targets: Tensor) -> None:
        self.prior_mean = targets.mean(0).clamp(min=0.5 / len(targets)).to(self.prior_mean)
        self.prior_variance = targets.var(0, correction=0).to(self.prior_mean)

    def link(self, outputs: Tensor) -> Tensor:
        log_ratio = self._per_output(outputs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        return log_ratio + self.prior_mean.log()[..., None]

    def statistics(self, targets: Tensor) -> Tensor:
        return targets.log()[..., None]

    def residuals(self, values: Tensor, targets: Tensor) -> Tensor:
        """The errors between square roots, since the noise of a count grows with its mean."""
        return (values.sqrt() - targets.sqrt()).abs()

    def opened(self, estimate: Tensor, log_evidence: Tensor, value: Tensor) -> Tensor:
        return self.value(estimate, log_evidence).log()

    def closed(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return low.exp(), high.exp()

    def prior_deviation(self) -> Tensor:
        return (self.prior_variance / self.prior_mean.square()).log1p().sqrt()

    def pseudo_counts(self, estimate: Tensor, log_evidence: Tensor) -> tuple[Tensor, Tensor]:
        """n₀χ₀ + nχ and n₀ + n."""
        n0 = torch.as_tensor(self.log_prior_evidence).exp()
        total = n0 * self.prior_mean + (estimate[..., 0] + log_evidence).exp()
        return total, (n0 + log_evidence.exp()).expand(total.shape)

    def value(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        bounded = self._per_target(log_evidence.clamp(max=MAX_LOG_EVIDENCE))
        total, n = self.pseudo_counts(estimate, bounded)
        return total / n
