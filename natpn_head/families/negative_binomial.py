"""Overdispersed counts: a negative binomial of fixed dispersion r with a Beta posterior.

P(y | p) = C(y + r − 1, y) · p^r · (1 − p)^y, and p ~ Beta(1 + r·n, n·χ), whose predictive mean is χ.
"""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import scipy
import torch
from torch import Tensor, distributions
from torch.distributions import constraints
from torch.nn import functional

from natpn_head.families.bernoulli import Beta
from natpn_head.families.counts import (
    MAX_PRIOR_EVIDENCE,
    CountFamily,
    CountPredictive,
    as_array,
    count_entropy,
)
from natpn_head.families.special import log_rising

# Standard deviations of logit p at which the Beta is integrated out; denser near its centre.
NODES = np.sinh(np.linspace(-3.2, 3.2, 48))
MAX_LOG_DISPERSION = 9.0


def _log_ways(r: Tensor, y: Tensor) -> Tensor:
    return log_rising(r, y) - (y + 1).lgamma()


class BetaNegativeBinomial(CountPredictive, distributions.Distribution):
    arg_constraints: ClassVar = dict.fromkeys(("r", "alpha", "beta"), constraints.positive)
    support = constraints.nonnegative_integer

    def __init__(self, r: Tensor, alpha: Tensor, beta: Tensor) -> None:
        self.r, self.alpha, self.beta = r.expand(alpha.shape), alpha, beta
        super().__init__(alpha.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.r * self.beta / (self.alpha - 1)

    @property
    def variance(self) -> Tensor:
        r, a, b = self.r, self.alpha, self.beta
        return self.mean * (a + r - 1) / (a - 2) * (a + b - 1) / (a - 1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        r, a, b = (
            distributions.Gamma(x, 1.0).sample(sample_shape)
            for x in (self.r, self.alpha, self.beta)
        )
        return torch.poisson(r * b / a)

    def log_prob(self, value: Tensor) -> Tensor:
        r, a, b, y = self.r, self.alpha, self.beta, value.to(self.alpha.dtype)
        return _log_ways(r, y) + log_rising(a, r) + log_rising(b, y) - log_rising(a + b, r + y)

    def mass(self, counts: np.ndarray, above: bool) -> np.ndarray:
        # Given p, P(Y ≤ y) = P(B ≤ p) with B ~ Beta(r, y + 1): a race between two Betas, best
        # integrated over the narrower one.
        r, a, b, y = np.broadcast_arrays(*self._arrays, counts + 1)
        swap = 1 / r + 1 / y < 1 / a + 1 / b
        narrow = np.where(swap, y, a)[..., None], np.where(swap, r, b)[..., None]
        wide = np.where(swap, b, r)[..., None], np.where(swap, a, y)[..., None]
        log_odds, weights = _beta_nodes(*narrow)
        if above:
            wide, log_odds = wide[::-1], -log_odds
        masses = scipy.special.betainc(*wide, scipy.special.expit(log_odds))
        return np.asarray((weights * masses).sum(-1))

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [as_array(x) for x in (self.r, self.alpha, self.beta)]


def _beta_nodes(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quadrature nodes in logit p, and their weights, for Beta(a, b)."""
    mode = np.log(a / b)
    steps = np.sqrt(1 / a + 1 / b + 1 / a**2 + 1 / b**2) * NODES
    # The log density relative to its mode, in a form that holds for huge a and b.
    share = a / (a + b)
    near = np.log1p(share * np.expm1(steps.clip(-30, 30)))
    far = np.logaddexp(np.log(b / (a + b)), np.log(share) + steps)
    log_density = a * steps - (a + b) * np.where(np.abs(steps) < 1, near, far)
    return mode + steps, scipy.special.softmax(log_density + 0.5 * np.log1p(NODES**2), axis=-1)


class NegativeBinomialBeta(Beta):
    """The Beta over p, which knows the dispersion of its likelihood."""

    def __init__(self, r: Tensor, alpha: Tensor, beta: Tensor) -> None:
        super().__init__(alpha, beta)
        self.r = r

    def expected_log_likelihood(self, targets: Tensor) -> Tensor:
        a, b = self.concentration1, self.concentration0
        y, both = targets.to(a.dtype), (a + b).digamma()
        return _log_ways(self.r, y) + self.r * (a.digamma() - both) + y * (b.digamma() - both)

    def predictive(self) -> BetaNegativeBinomial:
        return BetaNegativeBinomial(self.r, self.concentration1, self.concentration0)


class NegativeBinomialFamily(CountFamily):
    """The spread is 1/r. The prior predictive has the targets' mean and variance."""

    name = "negative_binomial"
    needs_spread = True

    @property
    def dispersion(self) -> Tensor:
        return (-self.log_spread.clamp(-MAX_LOG_DISPERSION, MAX_LOG_DISPERSION)).exp()

    @property
    def log_prior_evidence(self) -> Tensor:
        r, mean, variance = self.dispersion, self.prior_mean, self.prior_variance
        known_mean = mean * (r + mean)  # r times the variance, were the mean known
        inverse = (variance * r - known_mean) / (variance + known_mean)
        matched = 1 / inverse.max().clamp(min=1 / MAX_PRIOR_EVIDENCE)
        return torch.maximum(matched, 1.05 / r.min()).log()  # r·n > 1 keeps the variance finite

    def match_prior(self, targets: Tensor) -> None:
        super().match_prior(targets)
        # A first dispersion for the decoder's fit, by moments; held-out rows refine it.
        excess = (self.prior_variance - self.prior_mean) / self.prior_mean.square()
        self.log_spread = excess.clamp(0.01, 10).log()

    def stage_loss(self, outputs: Tensor, targets: Tensor, earlier: Tensor) -> Tensor:
        y, r = targets.reshape(outputs.shape).to(outputs.dtype), self.dispersion
        log_odds = outputs + (self.prior_mean / r).log()
        loss = r * functional.softplus(log_odds) + y * functional.softplus(-log_odds)
        return (loss * (1 / r + 1 / self.prior_mean)).sum(-1)  # unit curvature at the mean

    def update(self, estimate: Tensor, log_evidence: Tensor) -> NegativeBinomialBeta:
        total, n = self.pseudo_counts(estimate, log_evidence)
        return NegativeBinomialBeta(self.dispersion, 1 + self.dispersion * n, total)

    def target_entropy(self, estimate: Tensor) -> Tensor:
        r = self.dispersion.cpu().double()[..., None]
        log_odds = estimate.cpu().double() - r.log()
        mean = r * log_odds.exp()
        reach = 8 * (mean + mean.square() / r).sqrt()
        entropy = count_entropy(
            lambda y: (
                _log_ways(r, y)
                - r * functional.softplus(log_odds)
                - y * functional.softplus(-log_odds)
            ),
            (mean - reach).clamp(min=0)[..., 0],
            (mean + reach + 20 * mean / r)[..., 0],
        )
        return entropy.to(estimate)
