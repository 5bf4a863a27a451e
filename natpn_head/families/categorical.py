"""Categorical targets with a Dirichlet posterior."""

import math
from typing import Any

import torch
from torch import Tensor, distributions
from torch.nn import functional

from natpn_head.families.base import MAX_LOG_EVIDENCE, ClassFamily
from natpn_head.families.special import gamma_entropy
from natpn_head.labels import ClassLabels


class Dirichlet(distributions.Dirichlet):
    def expected_log_likelihood(self, targets: Tensor) -> Tensor:
        """ψ(α_y) − ψ(α₀)."""
        alpha = self.concentration
        return (
            alpha.gather(-1, targets.long()[..., None])[..., 0].digamma() - alpha.sum(-1).digamma()
        )

    def entropy(self) -> Tensor:
        """The textbook form, regrouped into Gamma entropies so that nothing large cancels."""
        alpha, total = self.concentration, self.concentration.sum(-1)
        others = alpha.shape[-1] - 1
        return gamma_entropy(alpha).sum(-1) - gamma_entropy(total) - others * total.digamma()

    def predictive(self) -> Any:
        return distributions.Categorical(self.mean, validate_args=False)


class CategoricalFamily(ClassFamily):
    """The estimate is log χ. The prior has α = 1 per class; the spread is a temperature."""

    name = "categorical"
    task = "classification"
    labels = ClassLabels

    @property
    def strata(self) -> int:
        return self.classes

    @property
    def log_prior_evidence(self) -> float:
        return math.log(self.classes)

    def stage_loss(self, outputs: Tensor, targets: Tensor, earlier: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none")

    def link(self, outputs: Tensor) -> Tensor:
        return (outputs / self.log_spread.exp()).log_softmax(-1)

    def statistics(self, targets: Tensor) -> Tensor:
        return self.members(targets).to(self.log_spread.dtype).log()

    def update(self, estimate: Tensor, log_evidence: Tensor) -> Dirichlet:
        return Dirichlet(1 + (estimate + log_evidence[..., None]).exp(), validate_args=False)

    def target_entropy(self, estimate: Tensor) -> Tensor:
        entropy: Tensor = torch.special.entr(estimate.exp()).sum(-1)
        return entropy

    def value(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        # Not from the posterior mean, which ties when evidence is tiny.
        return estimate.argmax(-1)

    def own_value(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def logits(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        """The log of the posterior mean, so that a softmax gives that mean."""
        bounded = log_evidence.clamp(max=MAX_LOG_EVIDENCE)
        return functional.softplus(estimate + bounded[..., None]).log_softmax(-1)

    def probs(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        return self.logits(estimate, log_evidence).exp()

    def opened(self, estimate: Tensor, log_evidence: Tensor, value: Tensor) -> Tensor:
        return super().opened(estimate, log_evidence, value).gather(-1, value[..., None])[..., 0]

    def confidence(self, estimate: Tensor, log_evidence: Tensor, value: Tensor) -> Tensor:
        """The share of `value`, which for a kept classifier need not be the greatest."""
        return self.probs(estimate, log_evidence).gather(-1, value[..., None])[..., 0]

    def members(self, targets: Tensor) -> Tensor:
        return targets[..., None] == torch.arange(self.classes, device=targets.device)

    def log_loss(self, estimate: Tensor, log_evidence: Tensor, targets: Tensor) -> Tensor:
        return -self.logits(estimate, log_evidence).gather(-1, targets[..., None])[..., 0]
