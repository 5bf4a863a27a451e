"""Directions: a von Mises-Fisher of predicted concentration κ, with another over its mean.

Closeness is held as the miss, 1 − cos(angle), and taken from chords, since cosines round to 1.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, distributions
from torch.distributions import constraints
from torch.nn import functional

from natpn_head.families.base import Family
from natpn_head.families.special import interpolate, scaled_bessel
from natpn_head.labels import Directions

# Bounds on log(κ/D). At the upper one the noise is 0.007°, which float32 still resolves.
MIN_LOG_SHARPNESS, MAX_LOG_SHARPNESS = -12.0, 18.0
# Of log(κ·n), so that its square is finite in float32.
MAX_LOG_CONCENTRATION = 40.0
# Keeps the cones of exact targets wider than the rounding of their axes.
LEAST_NONCONFORMITY = 1e-3
# The predictive's angle is integrated in this many cells, over this many deviations each way.
CELLS, DEVIATIONS = 512, 12


def _normalizer(k: Tensor, dimensions: int) -> tuple[Tensor, Tensor]:
    """log ∫exp(−k·miss) over the sphere, and the mean miss 1 − A(k)."""
    log_bessel, miss = scaled_bessel(dimensions / 2 - 1, k)
    return log_bessel + dimensions / 2 * math.log(2 * math.pi), miss


def _entropy(k: Tensor, dimensions: int) -> Tensor:
    log_normalizer, miss = _normalizer(k, dimensions)
    return log_normalizer + k * miss


def _unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1)


def _miss(axis: Tensor, directions: Tensor) -> Tensor:
    return (_unit(directions).to(axis.dtype) - axis).square().sum(-1) / 2


def _loss(vectors: Tensor, kappa: Tensor, targets: Tensor) -> Tensor:
    """The negative log density of targets around the directions of `vectors`."""
    return kappa * _miss(_unit(vectors), targets) + _normalizer(kappa, targets.shape[-1])[0]


def _angle(first: Tensor, second: Tensor) -> Tensor:
    angle: Tensor = 2 * (first - second).norm(dim=-1).atan2((first + second).norm(dim=-1))
    return angle


def _angle_of(miss: Tensor) -> Tensor:
    return 2 * (miss / 2).clamp(max=1).sqrt().asin()


def _draw(loc: Tensor, k: Tensor) -> Tensor:
    """One direction around each `loc`, by Wood's (1994) rejection sampler."""
    free, k = loc.shape[-1] - 1, k.expand(loc.shape[:-1]).flatten()
    miss, waiting = torch.empty_like(k), torch.arange(len(k), device=k.device)
    while len(waiting):
        own = k[waiting]
        b = free / (2 * own + (4 * own.square() + free**2).sqrt())
        z = distributions.Beta(torch.full_like(b, free / 2), free / 2).sample()
        tried, usual = 2 * b * z / (1 - z + b * z), 2 * b / (1 + b)
        ratio = (usual + tried - usual * tried) / (usual * (2 - usual))
        miss[waiting] = tried
        waiting = waiting[own * (usual - tried) + free * ratio.log() < torch.rand_like(b).log()]
    miss, noise = miss.view(*loc.shape[:-1], 1), torch.randn_like(loc)
    across = _unit(noise - (noise * loc).sum(-1, keepdim=True) * loc)
    return (1 - miss) * loc + (miss * (2 - miss)).clamp(min=0).sqrt() * across


class _AroundAxis(distributions.Distribution):
    """A mean direction of `concentration` around `loc`, with noise of concentration `kappa`."""

    arg_constraints: ClassVar = {"loc": constraints.real_vector}
    support = constraints.real_vector

    def __init__(self, loc: Tensor, concentration: Tensor, kappa: Tensor) -> None:
        self.loc, self.concentration, self.kappa = loc, concentration, kappa
        self.dimensions = loc.shape[-1]
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        """The mean direction, of length 1."""
        return self.loc

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return _draw(self.loc.expand(*sample_shape, *self.loc.shape), self.concentration)


class NoisyDirection(_AroundAxis):
    """A von Mises-Fisher(θ, κ) whose mean θ is von Mises-Fisher(loc, concentration)."""

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return _draw(super().sample(sample_shape), self.kappa)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_density(_miss(self.loc, value))

    def mean_miss(self) -> Tensor:
        """1 − A(k)·A(κ)."""
        a, b = (_normalizer(k, self.dimensions)[1] for k in (self.concentration, self.kappa))
        return a + b - a * b

    def central(self, tail: Tensor) -> tuple[Tensor, Tensor]:
        """The axis and half-angle of the cone that leaves out twice `tail`, as an interval does."""
        usual = _angle_of(self.mean_miss())
        reach = DEVIATIONS * usual / math.sqrt(self.dimensions - 1)
        start, end = (usual - reach).clamp(min=0), (usual + reach).clamp(max=math.pi)
        steps = torch.linspace(0, 1, CELLS + 1).to(usual).view(-1, *[1] * usual.ndim)
        edges = torch.lerp(start, end, steps)
        middles = (edges[1:] + edges[:-1]) / 2
        rings = (self.dimensions - 2) * middles.sin().log()
        masses = (self._log_density(2 * (middles / 2).sin().square()) + rings).softmax(0)
        inside = functional.pad(masses.movedim(0, -1).cumsum(-1), (1, 0))
        level = (1 - 2 * tail).to(usual).expand(usual.shape)
        return self.loc, interpolate(level, inside, edges.movedim(0, -1))

    def _log_density(self, miss: Tensor) -> Tensor:
        """log Z(‖k·loc + κ·y‖) − log Z(k) − log Z(κ), where Z is the normalizer."""
        k, kappa = self.concentration, self.kappa
        length = ((k - kappa).square() + 2 * k * kappa * (2 - miss).clamp(min=0) + 1e-20).sqrt()
        joint, first, second = (_normalizer(x, self.dimensions)[0] for x in (length, k, kappa))
        return joint - first - second - 2 * kappa * miss * (k / (length + k + kappa))


class VonMisesFisher(_AroundAxis):
    """Over the mean direction; it knows the concentration κ of its likelihood."""

    def log_prob(self, value: Tensor) -> Tensor:
        k = self.concentration
        return -k * _miss(self.loc, value) - _normalizer(k, self.dimensions)[0]

    def expected_log_likelihood(self, targets: Tensor) -> Tensor:
        """κ·A(k)·yᵀμ − log Z(κ)."""
        miss, own = _miss(self.loc, targets), _normalizer(self.concentration, self.dimensions)[1]
        return -self.kappa * (miss + own - miss * own) - _normalizer(self.kappa, self.dimensions)[0]

    def entropy(self) -> Tensor:
        return _entropy(self.concentration, self.dimensions)

    def predictive(self) -> NoisyDirection:
        return NoisyDirection(self.loc, self.concentration, self.kappa)


class VonMisesFisherFamily(Family):
    """The estimate is the direction χ, then log κ. The spread divides κ.

    The prior has the targets' mean direction and spread. It counts as n₀ = 1.
    """

    name = "von_mises_fisher"
    task = "direction"
    labels = Directions
    needs_spread = True
    error_unit = "degrees"
    interval_columns = ("half_angle_90_degrees",)

    resultant: Tensor  # the targets' mean, never quite zero
    scatter: Tensor  # 1 − its squared length, which would round to 0 for a narrow bundle

    def __init__(self, shape: Sequence[int] = (), classes: int = 0) -> None:
        super().__init__(shape)
        self.dimensions = math.prod(self.shape)
        self.keep(resultant=torch.full(self.shape, 1e-7), scatter=torch.ones(()))

    @property
    def stages(self) -> tuple[int, ...]:
        return (self.dimensions, 1)

    @property
    def log_prior_evidence(self) -> float:
        return 0.0

    def match_prior(self, targets: Tensor) -> None:
        mean = targets.double().mean(0)
        scatter = (targets - mean).square().sum(-1).mean().clamp(min=math.exp(-MAX_LOG_SHARPNESS))
        self.resultant = (mean if mean.norm() > 1e-7 else mean + 1e-7).to(self.resultant)
        self.scatter = scatter.to(self.scatter)

    def _vectors(self, outputs: Tensor) -> Tensor:
        """The decoder works in units of the targets' deviation from their mean."""
        deviation = (self.scatter / self.dimensions).sqrt()
        return self.resultant + deviation * outputs[..., : self.dimensions].clamp(-1e15, 1e15)

    def _log_kappa(self, output: Tensor) -> Tensor:
        sharpness = (output - self.scatter.log()).clamp(MIN_LOG_SHARPNESS, MAX_LOG_SHARPNESS)
        return sharpness + math.log(self.dimensions)

    def stage_loss(self, outputs: Tensor, targets: Tensor, earlier: Tensor) -> Tensor:
        """First the direction, with a length that stands in for κ; then κ itself."""
        if earlier.shape[-1] == 0:
            vectors = self._vectors(outputs)
            kappa = vectors.norm(dim=-1) * self.dimensions / self.scatter
            return _loss(vectors, kappa, targets)
        kappa = self._log_kappa(outputs[..., 0]).exp()
        return _loss(self._vectors(earlier), kappa, targets) / (self.dimensions - 1)

    def link(self, outputs: Tensor) -> Tensor:
        log_kappa = self._log_kappa(outputs[..., -1:] - self.log_spread)
        return torch.cat([_unit(self._vectors(outputs)), log_kappa], -1)

    def statistics(self, targets: Tensor) -> Tensor:
        """The targets as estimates, with the κ of a decoder that says nothing."""
        log_kappa = self._log_kappa(-self.log_spread).expand(*targets.shape[:-1], 1)
        return torch.cat([targets, log_kappa.to(targets.dtype)], -1)

    def pool(self, estimates: Tensor, log_shares: Tensor) -> Tensor:
        """Pools estimates such that κ·χ is the weighted mean of the members' own."""
        log_weights = log_shares + estimates[..., -1:]
        direction = (log_weights.softmax(0) * estimates[..., :-1]).sum(0)
        return torch.cat([direction, log_weights.logsumexp(0)], -1)

    def update(self, estimate: Tensor, log_evidence: Tensor) -> VonMisesFisher:
        # The usual approximation to the inverse of A, at the resultant's length.
        prior = self.resultant * ((self.dimensions - 1) / self.scatter + 1)
        weight = (estimate[..., -1] + log_evidence).clamp(max=MAX_LOG_CONCENTRATION).exp()
        natural = prior + weight[..., None] * estimate[..., :-1]
        return VonMisesFisher(_unit(natural), natural.norm(dim=-1), estimate[..., -1].exp())

    def value(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        posterior: Any = self.posterior(estimate, log_evidence)
        axis: Tensor = posterior.loc
        return axis

    def target_entropy(self, estimate: Tensor) -> Tensor:
        return _entropy(estimate[..., -1].exp(), self.dimensions)

    def nonconformity(self, estimate: Tensor, log_evidence: Tensor, targets: Tensor) -> Tensor:
        """Each miss over the expected one. Tail probabilities would all be 0 or 1 in many dimensions."""
        predictive = self.posterior(estimate, log_evidence).predictive()
        ratio: Tensor = _miss(predictive.loc, targets) / predictive.mean_miss()
        return ratio.clamp(min=LEAST_NONCONFORMITY)

    def conforming(self, predictive: Any, bound: Tensor) -> tuple[Tensor, Tensor]:
        return predictive.loc, _angle_of(bound * predictive.mean_miss())

    def errors(self, values: Tensor, targets: Tensor) -> Tensor:
        return _angle(values, targets).rad2deg()

    def residuals(self, values: Tensor, targets: Tensor) -> Tensor:
        """How far each error exceeds the usual one, since in many dimensions none is near zero."""
        errors = self.errors(values, targets)
        return errors - errors.median()

    def open_gap(self, first: Tensor, second: Tensor) -> Tensor:
        return _angle(first, second)

    def prior_deviation(self) -> Tensor:
        return self.scatter.sqrt().atan2(self.resultant.norm())

    def credible(self, centre: Tensor, deviation: Tensor, level: float) -> tuple[Tensor, Tensor]:
        """The credible cone, for a gap in a plane. A gap over more dimensions varies less than that."""
        return centre, (math.sqrt(-math.log1p(-level)) * deviation).clamp(max=math.pi)

    def interval_cells(self, axis: Tensor, half_angle: Tensor, /) -> tuple[Tensor, ...]:
        return (half_angle.rad2deg(),)

    def width(self, axis: Tensor, half_angle: Tensor, /) -> Tensor:
        return 2 * half_angle.rad2deg()

    def covers(self, axis: Tensor, half_angle: Tensor, targets: Tensor, /) -> Tensor:
        return _angle(axis, targets) <= half_angle
