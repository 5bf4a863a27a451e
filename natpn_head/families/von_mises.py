"""Angles: a von Mises of fitted concentration κ, with a von Mises posterior on its mean."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, distributions
from torch.distributions import constraints

from natpn_head.families.base import MAX_LOG_EVIDENCE, Family
from natpn_head.families.special import interpolate
from natpn_head.labels import Angles

LOG_2PI = math.log(2 * math.pi)
MAX_LOG_CONCENTRATION = 12.0
TAIL_CELLS = 512


def wrap(angle: Tensor) -> Tensor:
    """Into [−π, π)."""
    return torch.remainder(angle + math.pi, 2 * math.pi) - math.pi


def _log_i0e(k: Tensor) -> Tensor:
    scaled: Tensor = torch.special.i0e(k)
    return scaled.log()


def _circular_variance(k: Tensor) -> Tensor:
    """1 − I₁(k)/I₀(k); the ratio itself rounds to 1."""
    r = 1 / k.clamp(min=100)
    direct = 1 - torch.special.i1e(k) / torch.special.i0e(k)
    return torch.where(k < 100, direct, r * (1 / 2 + r * (1 / 8 + r * (1 / 8 + r * 25 / 128))))


def _entropy(k: Tensor) -> Tensor:
    return LOG_2PI + _log_i0e(k) + k * _circular_variance(k)


def _length(vectors: Tensor) -> Tensor:
    return (vectors.square().sum(-1) + 1e-20).sqrt()


class NoisyAngle(distributions.Distribution):
    """A von Mises(θ, κ) whose mean θ is von Mises(loc, k)."""

    arg_constraints: ClassVar = {"loc": constraints.real}
    support = constraints.real

    def __init__(self, loc: Tensor, k: Tensor, kappa: Tensor) -> None:
        self.loc, self.k, self.kappa = loc, k, kappa.expand(loc.shape)
        super().__init__(loc.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.loc

    def sample(self, sample_shape: Any = ()) -> Tensor:
        centre = distributions.VonMises(self.loc, self.k).sample(sample_shape)
        angles: Tensor = distributions.VonMises(centre, self.kappa).sample()
        return angles

    def log_prob(self, value: Tensor) -> Tensor:
        return _noisy_log_density(value - self.loc, self.k, self.kappa)

    def tail(self, value: Tensor) -> Tensor:
        """The probability beyond `value`, on its side of the mean, up to the opposite point."""
        offsets, tails = self._tails()
        return interpolate(wrap(value - self.loc).abs().double(), offsets, tails)

    def central(self, tail: Tensor) -> tuple[Tensor, Tensor]:
        """The arc, anticlockwise from low to high, whose `tail` is at least the given one."""
        offsets, tails = self._tails()
        reach = interpolate(tail.double().expand(self.loc.shape), tails.flip(-1), offsets.flip(-1))
        reach = torch.where(tail > 0, reach, math.pi).clamp(max=math.pi - 1e-6)
        return wrap(self.loc - reach).to(self.loc.dtype), wrap(self.loc + reach).to(self.loc.dtype)

    def _tails(self) -> tuple[Tensor, Tensor]:
        k, kappa = self.k.double()[..., None], self.kappa.double()[..., None]
        end = (12 * (1 / k + 1 / kappa).sqrt()).clamp(max=math.pi)
        offsets = end * torch.linspace(0, 1, TAIL_CELLS + 1).to(end)
        density = _noisy_log_density(offsets, k, kappa).exp()
        cells = torch.nn.functional.pad(density[..., 1:] + density[..., :-1], (0, 1))
        tails = cells.flip(-1).cumsum(-1).flip(-1)
        return offsets, 0.5 * tails / tails[..., :1]


def _noisy_log_density(offset: Tensor, k: Tensor, kappa: Tensor) -> Tensor:
    """log I₀(‖k·u(0) + κ·u(offset)‖) − log(2π·I₀(k)·I₀(κ))."""
    squared = (k - kappa).square() + 4 * k * kappa * (offset / 2).cos().square()
    length = (squared + 1e-20).sqrt()
    shortfall = 4 * k * kappa * (offset / 2).sin().square() / (length + k + kappa)
    return _log_i0e(length) - _log_i0e(k) - _log_i0e(kappa) - shortfall - LOG_2PI


class VonMises(distributions.VonMises):
    """Over the mean direction; it knows the concentration κ of its likelihood."""

    def __init__(self, loc: Tensor, concentration: Tensor, kappa: Tensor) -> None:
        super().__init__(loc, concentration, validate_args=False)
        self.kappa = kappa

    def expected_log_likelihood(self, targets: Tensor) -> Tensor:
        """κ·A(k)·cos(y − μ) − log(2π·I₀(κ)), with A = I₁/I₀."""
        offset = targets.to(self.loc.dtype) - self.loc
        miss = (
            2 * (offset / 2).sin().square() + _circular_variance(self.concentration) * offset.cos()
        )
        return -self.kappa * miss - _log_i0e(self.kappa) - LOG_2PI

    def entropy(self) -> Tensor:
        return _entropy(self.concentration)

    def predictive(self) -> NoisyAngle:
        return NoisyAngle(self.loc, self.concentration, self.kappa)


class VonMisesFamily(Family):
    """The estimate is χ = (cos θ, sin θ). The spread is 1/κ, and n₀ = 1."""

    name = "von_mises"
    task = "angle"
    labels = Angles
    needs_spread = True

    resultant: Tensor

    def __init__(self, shape: Sequence[int] = (), classes: int = 0) -> None:
        super().__init__(shape)
        self.register_buffer("resultant", torch.zeros(*self.shape, 2))

    @property
    def stages(self) -> tuple[int, ...]:
        return (2 * math.prod(self.shape),)

    @property
    def log_prior_evidence(self) -> float:
        return 0.0

    @property
    def kappa(self) -> Tensor:
        return (-self.log_spread.clamp(-MAX_LOG_CONCENTRATION, MAX_LOG_CONCENTRATION)).exp()

    def match_prior(self, targets: Tensor) -> None:
        self.resultant = self.statistics(targets).mean(0).to(self.resultant)

    def stage_loss(self, outputs: Tensor, targets: Tensor, earlier: Tensor) -> Tensor:
        natural = self._per_output(outputs, 2)
        length = _length(natural)
        agreement = (natural * self.statistics(targets).to(natural.dtype)).sum(-1)
        return self.total(length - agreement + _log_i0e(length))

    def link(self, outputs: Tensor) -> Tensor:
        vectors = self._per_output(outputs, 2).clamp(-1e15, 1e15)
        return vectors / _length(vectors)[..., None]

    def statistics(self, targets: Tensor) -> Tensor:
        return torch.stack([targets.cos(), targets.sin()], -1)

    def pool(self, estimates: Tensor, log_shares: Tensor) -> Tensor:
        return (log_shares.exp() * estimates).sum(0)

    def _natural(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        """κ·(n₀χ₀ + nχ), where the prior alone is as concentrated as the targets, or as κ."""
        length = _length(self.resultant).clamp(max=1 - 1e-6)
        # The usual approximation to the inverse of A, over the resultant's length.
        prior = torch.minimum((2 - length**2) / (1 - length**2), self.kappa / length)
        evidence = self.kappa * log_evidence.exp()
        return prior[..., None] * self.resultant + evidence[..., None] * estimate

    def update(self, estimate: Tensor, log_evidence: Tensor) -> VonMises:
        natural = self._natural(estimate, log_evidence) + 1e-10  # atan2 has no gradient at 0
        return VonMises(natural[..., 1].atan2(natural[..., 0]), _length(natural), self.kappa)

    def value(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        bounded = self._per_target(log_evidence.clamp(max=MAX_LOG_EVIDENCE))
        natural = self._natural(estimate, bounded) + 1e-10
        return natural[..., 1].atan2(natural[..., 0])

    def target_entropy(self, estimate: Tensor) -> Tensor:
        return _entropy(self.kappa).expand(estimate.shape[:-1])

    def errors(self, values: Tensor, targets: Tensor) -> Tensor:
        return wrap(values - targets).abs()

    def closed(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        excess = ((high - low) / 2 - (math.pi - 1e-5)).clamp(min=0)  # past the whole circle
        return wrap(low + excess), wrap(high - excess)

    def open_gap(self, first: Tensor, second: Tensor) -> Tensor:
        return wrap(first - second)

    def width(self, low: Tensor, high: Tensor, /) -> Tensor:
        return torch.remainder(high - low, 2 * math.pi)

    def covers(self, low: Tensor, high: Tensor, targets: Tensor, /) -> Tensor:
        return self.width(low, targets) <= self.width(low, high)
