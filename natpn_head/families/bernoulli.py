"""Multi-label targets: one Bernoulli per label, each with a Beta posterior."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.nn import functional

from natpn_head.families.base import MAX_LOG_EVIDENCE, ClassFamily
from natpn_head.families.categorical import Dirichlet
from natpn_head.labels import LabelSets


class Beta(distributions.Beta):
    def __init__(self, concentration1: Tensor, concentration0: Tensor) -> None:
        super().__init__(concentration1, concentration0, validate_args=False)

    def expected_log_likelihood(self, targets: Tensor) -> Tensor:
        """y·ψ(α) + (1 − y)·ψ(β) − ψ(α + β)."""
        alpha, beta = self.concentration1, self.concentration0
        return torch.where(targets > 0, alpha, beta).digamma() - (alpha + beta).digamma()

    def entropy(self) -> Tensor:
        pair = torch.stack([self.concentration1, self.concentration0], -1)
        return Dirichlet(pair, validate_args=False).entropy()

    def predictive(self) -> Any:
        log_odds = self.concentration1.log() - self.concentration0.log()
        return distributions.Bernoulli(logits=log_odds, validate_args=False)


class BernoulliFamily(ClassFamily):
    """The estimate is (log χ, log(1 − χ)). The prior is Beta(1, 1); the spread is a temperature."""

    name = "bernoulli"
    task = "multilabel"
    labels = LabelSets

    def __init__(self, shape: Sequence[int] = (), classes: int = 0) -> None:
        super().__init__((classes,), classes)
        # One temperature for all labels: rare labels cannot support their own.
        self.log_spread = torch.zeros(())

    @property
    def log_prior_evidence(self) -> float:
        return math.log(2)

    def stage_loss(self, outputs: Tensor, targets: Tensor, earlier: Tensor) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        return losses.sum(-1)

    def link(self, outputs: Tensor) -> Tensor:
        log_odds = outputs / self.log_spread.exp()
        return -functional.softplus(torch.stack([-log_odds, log_odds], -1))

    def statistics(self, targets: Tensor) -> Tensor:
        return torch.stack([targets, 1 - targets], -1).to(self.log_spread.dtype).log()

    def update(self, estimate: Tensor, log_evidence: Tensor) -> Beta:
        return Beta(*(1 + (estimate + log_evidence[..., None]).exp()).unbind(-1))

    def target_entropy(self, estimate: Tensor) -> Tensor:
        entropy: Tensor = torch.special.entr(estimate.exp()).sum(-1)
        return entropy

    def value(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        return estimate[..., 0] > estimate[..., 1]

    def own_value(self, logits: Tensor) -> Tensor:
        return logits > 0

    def logits(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        """The log odds of the posterior mean, so that a sigmoid gives that mean."""
        bounded = log_evidence.clamp(max=MAX_LOG_EVIDENCE)
        log_counts = functional.softplus(estimate + bounded[..., None, None])
        return log_counts[..., 0] - log_counts[..., 1]

    def probs(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        return self.logits(estimate, log_evidence).sigmoid()

    def confidence(self, estimate: Tensor, log_evidence: Tensor, value: Tensor) -> Tensor:
        """The probability that every label is called correctly."""
        probs = self.probs(estimate, log_evidence)
        return torch.maximum(probs, 1 - probs).log().sum(-1).exp()

    def members(self, targets: Tensor) -> Tensor:
        return targets.bool()

    def label_scores(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        # The likeliest label stays even where none is predicted, so no set is empty.
        likeliest = (estimate[..., 0] - estimate[..., 1]).argmax(-1, keepdim=True)
        return super().label_scores(estimate, log_evidence).scatter(-1, likeliest, -math.inf)
