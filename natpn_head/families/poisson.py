"""Counts: a Poisson with a Gamma posterior."""

import numpy as np
import scipy
import torch
from torch import Tensor, distributions

from natpn_head.families.counts import (
    MAX_PRIOR_EVIDENCE,
    CountFamily,
    CountPredictive,
    as_array,
    count_entropy,
)
from natpn_head.families.special import gamma_entropy, log_rising


class GammaPoisson(CountPredictive, distributions.NegativeBinomial):
    """The negative binomial that a Gamma(α, β) rate gives."""

    def __init__(self, alpha: Tensor, beta: Tensor) -> None:
        super().__init__(alpha, logits=-beta.log(), validate_args=False)
        self.alpha, self.beta = alpha, beta

    @property
    def mean(self) -> Tensor:
        return self.alpha / self.beta

    def log_prob(self, value: Tensor) -> Tensor:
        ways = log_rising(self.alpha, value) - torch.lgamma(value + 1.0)
        return ways - self.alpha * torch.log1p(1 / self.beta) - value * self.beta.log1p()

    def mass(self, counts: np.ndarray, above: bool) -> np.ndarray:
        function = scipy.special.betainc if above else scipy.special.betaincc
        return np.asarray(function(counts + 1, as_array(self.alpha), 1 / (1 + as_array(self.beta))))


class Gamma(distributions.Gamma):
    def expected_log_likelihood(self, targets: Tensor) -> Tensor:
        """(ψ(α) − log β)·y − α/β − log y!."""
        alpha, beta, y = self.concentration, self.rate, targets.to(self.rate.dtype)
        return (alpha.digamma() - beta.log()) * y - alpha / beta - (y + 1).lgamma()

    def entropy(self) -> Tensor:
        return gamma_entropy(self.concentration) - self.rate.log()

    def predictive(self) -> GammaPoisson:
        return GammaPoisson(self.concentration, self.rate)


class PoissonFamily(CountFamily):
    """The prior predictive has the targets' mean and variance."""

    name = "poisson"

    @property
    def log_prior_evidence(self) -> Tensor:
        excess = (self.prior_variance / self.prior_mean - 1).clamp(min=1 / MAX_PRIOR_EVIDENCE)
        return -excess.max().log()

    def stage_loss(self, outputs: Tensor, targets: Tensor, earlier: Tensor) -> Tensor:
        ratio = (targets / self.prior_mean).reshape(outputs.shape).to(outputs.dtype)
        return (outputs.clamp(max=40).exp() - ratio * outputs.clamp(max=40)).sum(-1)

    def update(self, estimate: Tensor, log_evidence: Tensor) -> Gamma:
        return Gamma(*self.pseudo_counts(estimate, log_evidence), validate_args=False)

    def target_entropy(self, estimate: Tensor) -> Tensor:
        log_rate = estimate.cpu().double()
        rate = log_rate.exp()
        reach = 8 * rate[..., 0].sqrt()
        entropy = count_entropy(
            lambda y: y * log_rate - rate - (y + 1).lgamma(),
            (rate[..., 0] - reach).clamp(min=0),
            rate[..., 0] + reach,
        )
        # Beyond this rate the sum cancels even in float64, and the normal limit is exact.
        normal = 0.5 * (log_rate[..., 0] + np.log(2 * np.pi * np.e))
        return torch.where(rate[..., 0] > 1e5, normal, entropy).to(estimate)
