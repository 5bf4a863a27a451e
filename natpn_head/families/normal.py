"""Real targets: a Normal with a Normal-inverse-gamma posterior."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import scipy
import torch
from torch import Tensor, distributions
from torch.distributions import constraints
from torch.nn import functional

from natpn_head.basics.precision import CPU, has_float64, placed
from natpn_head.families.base import Family
from natpn_head.families.special import gamma_entropy, log_rising
from natpn_head.labels import RealTargets

LOG_2PI = math.log(2 * math.pi)
# Above 2, so that the prior predictive has a variance.
PRIOR_EVIDENCE = 4.0
# In units of the targets' deviation. The bounds keep n·σ² and n₀·(μ − μ₀)² finite in float32.
MAX_MEAN, MAX_LOG_VARIANCE = 1e6, 20.0
# Squared residuals are never taken as smaller, so that an exact fit has a finite log variance.
NOISE_FLOOR = 1e-8


class StudentT(distributions.StudentT):
    """Adds quantiles, and a density that holds for any degrees of freedom."""

    def log_prob(self, value: Tensor) -> Tensor:
        squared = ((value - self.loc) / self.scale).square()
        normalizer = log_rising(self.df / 2, 0.5) - 0.5 * (self.df * math.pi).log()
        decay = (self.df + 1) / 2 * torch.log1p(squared / self.df)
        log_density: Tensor = normalizer - self.scale.log() - decay
        return log_density

    def cdf(self, value: Tensor) -> Tensor:
        return self._scipy(scipy.special.stdtr, (value - self.loc) / self.scale).to(self.loc.dtype)

    def icdf(self, value: Tensor) -> Tensor:
        standard = self._scipy(scipy.special.stdtrit, torch.as_tensor(value))
        return (self.loc + self.scale * standard).to(self.loc.dtype)

    def tail(self, value: Tensor) -> Tensor:
        """The probability beyond `value`, on its side of the centre."""
        return self._scipy(scipy.special.stdtr, -((value - self.loc) / self.scale).abs())

    def central(self, tail: Tensor) -> tuple[Tensor, Tensor]:
        """The values whose `tail` is at least the given one."""
        reach = (
            torch.where(tail > 0, -self._scipy(scipy.special.stdtrit, tail), math.inf) * self.scale
        )
        return (self.loc - reach).to(self.loc.dtype), (self.loc + reach).to(self.loc.dtype)

    def _scipy(self, function: Any, argument: Tensor) -> Tensor:
        arrays = (x.detach().cpu().double().numpy() for x in (self.df, argument))
        return placed(torch.from_numpy(np.asarray(function(*arrays))), self.loc.device)


class NormalInverseGamma(distributions.Distribution):
    """Over (mean, variance): variance ~ InverseGamma(α, β), mean ~ Normal(μ, variance/λ)."""

    arg_constraints: ClassVar = {
        "mu": constraints.real,
        "lam": constraints.positive,
        "alpha": constraints.positive,
        "beta": constraints.positive,
    }

    def __init__(self, mu: Tensor, lam: Tensor, alpha: Tensor, beta: Tensor) -> None:
        self.mu, self.lam, self.alpha, self.beta = (
            x.expand(mu.shape) for x in (mu, lam, alpha, beta)
        )
        super().__init__(mu.shape, torch.Size([2]), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return torch.stack([self.mu, self.beta / (self.alpha - 1)], -1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        variance = self.beta / distributions.Gamma(self.alpha, 1.0).sample(sample_shape)
        mean = self.mu + (variance / self.lam).sqrt() * torch.randn_like(variance)
        return torch.stack([mean, variance], -1).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        mean, variance = value.unbind(-1)
        given_variance: Any = distributions.Normal(self.mu, (variance / self.lam).sqrt())
        precision: Any = distributions.Gamma(self.alpha, self.beta)
        joint: Tensor = given_variance.log_prob(mean) + precision.log_prob(1 / variance)
        return joint - 2 * variance.log()

    def expected_log_likelihood(self, targets: Tensor) -> Tensor:
        error = (targets - self.mu).to(self.mu.dtype)
        fit = self.alpha / self.beta * error.square() + 1 / self.lam
        return 0.5 * (self.alpha.digamma() - self.beta.log() - LOG_2PI - fit)

    def entropy(self) -> Tensor:
        scales = 0.5 * (1 + LOG_2PI + 3 * self.beta.log() - self.lam.log())
        return scales + gamma_entropy(self.alpha) - 2.5 * self.alpha.digamma()

    def predictive(self) -> StudentT:
        scale = (self.beta / self.alpha * (1 + 1 / self.lam)).sqrt()
        return StudentT(2 * self.alpha, self.mu, scale, validate_args=False)


class NormalFamily(Family):
    """The estimate is (μ, log σ²) in the targets' units; the decoder works in standard units.

    The prior has the targets' mean and variance. The spread multiplies the predicted variance.
    """

    name = "normal"
    task = "regression"
    labels = RealTargets
    can_keep_classifier = True

    def __init__(
        self, shape: Sequence[int] = (), classes: int = 0, centre: Any = 0.0, deviation: Any = 1.0
    ) -> None:
        super().__init__(shape)
        self._set_units(np.asarray(centre), np.asarray(deviation))

    @property
    def stages(self) -> tuple[int, ...]:
        return super().stages * 2

    @property
    def log_prior_evidence(self) -> float:
        return math.log(PRIOR_EVIDENCE)

    def match_prior(self, targets: Tensor) -> None:
        values = targets.double().numpy()
        centre, deviation = values.mean(0), values.std(0)
        constant = deviation <= 1e-13 * np.abs(centre)
        self._set_units(centre, np.where(constant, 1e-6 * np.maximum(np.abs(centre), 1), deviation))

    def _set_units(self, centre: np.ndarray, deviation: np.ndarray) -> None:
        # Python floats rather than buffers, which `.float()` would round.
        self.centre, self.deviation = centre.tolist(), deviation.tolist()
        fits_float32 = (np.abs(centre) < 256 * deviation) & (np.abs(np.log10(deviation)) < 4)
        self.needs_float64 = not fits_float32.all()

    def _units(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' mean and deviation; on the CPU if they need float64 and the device lacks it."""
        dtype, device = like.dtype, like.device
        if self.needs_float64:
            dtype, device = torch.float64, device if has_float64(device) else CPU
        centre = torch.tensor(self.centre, dtype=dtype, device=device)
        return centre, torch.tensor(self.deviation, dtype=dtype, device=device)

    def adopt(self, logits: Tensor) -> Tensor:
        centre, deviation = self._units(logits)
        return ((logits.to(centre.device) - centre) / deviation).to(logits.dtype).to(logits.device)

    def stage_loss(self, outputs: Tensor, targets: Tensor, earlier: Tensor) -> Tensor:
        standard = self.adopt(targets.reshape(outputs.shape)).to(outputs.dtype).to(outputs.device)
        if earlier.shape[-1] == 0:
            return 0.5 * (outputs - standard).square().sum(-1)
        squared = (standard - earlier).square() + NOISE_FLOOR
        return 0.5 * (outputs + squared * (-outputs.clamp(min=-MAX_LOG_VARIANCE)).exp()).sum(-1)

    def link(self, outputs: Tensor) -> Tensor:
        mean, log_variance = self._per_output(outputs, 2).unbind(-1)
        centre, deviation = self._units(outputs)
        log_variance = (log_variance + self.log_spread).clamp(-MAX_LOG_VARIANCE, MAX_LOG_VARIANCE)
        mean, log_variance = mean.to(centre.device), log_variance.to(centre.device)
        mean = centre + deviation * mean.clamp(-MAX_MEAN, MAX_MEAN).to(centre.dtype)
        return torch.stack([mean, log_variance.to(centre.dtype) + 2 * deviation.log()], -1)

    def statistics(self, targets: Tensor) -> Tensor:
        return torch.stack([targets, torch.full_like(targets, -math.inf)], -1)

    def pool(self, estimates: Tensor, log_shares: Tensor) -> Tensor:
        means, log_variances = estimates.unbind(-1)
        shares = log_shares[..., 0].to(means.dtype).softmax(0)
        mean = (shares * means).sum(0)
        variance = (shares * (log_variances.exp() + (means - mean).square())).sum(0)
        return torch.stack([mean, variance.log()], -1)

    def update(self, estimate: Tensor, log_evidence: Tensor) -> NormalInverseGamma:
        mean, log_variance = estimate.unbind(-1)
        centre, deviation = self._units(estimate)
        log_n, n0 = log_evidence.to(mean.device).to(mean.dtype), PRIOR_EVIDENCE
        share = (-functional.softplus(math.log(n0) - log_n)).exp()
        offset = mean - centre
        twice_beta = (
            n0 * (deviation.square() + share * offset.square()) + (log_n + log_variance).exp()
        )
        n = n0 + log_n.exp()
        return NormalInverseGamma(centre + share * offset, n, n / 2, twice_beta / 2)

    def value(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        centre, _ = self._units(estimate)
        share = (
            (-functional.softplus(math.log(PRIOR_EVIDENCE) - log_evidence)).exp().to(centre.device)
        )
        return centre + self._per_target(share).to(centre.dtype) * (estimate[..., 0] - centre)

    def prior_deviation(self) -> Tensor:
        return self._units(self.log_spread)[1]

    def target_entropy(self, estimate: Tensor) -> Tensor:
        return 0.5 * (1 + LOG_2PI + estimate[..., 1])
