"""The interface of a target family.

The decoder's `outputs` (..., width) pass through the family's link to an `estimate`
(..., *each, parameters), which stands for χ(x) in whichever form is numerically safe. `each`
is () for one target per row and (K,) for several. It is the `shape` of a row's label too, unless
that label is one vector.

An interval is a pair of tensors, by default (low, high), which only its family reads.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.data.rows import Reading
from natpn_head.labels import Labels

# Inside the posterior only. e^30 leaves room for any product that the closed forms take.
MAX_LOG_EVIDENCE = 30.0


class Posterior(Protocol):
    """A `torch.distributions` object over the target distribution's parameters."""

    def expected_log_likelihood(self, targets: Tensor) -> Tensor: ...

    def entropy(self) -> Tensor: ...

    def predictive(self) -> Any: ...


class Family(Part, ABC):
    """A target distribution with its conjugate prior."""

    task: ClassVar[str]
    labels: ClassVar[type[Labels]]
    # Whether the spread is a parameter of the likelihood, rather than a recalibration of it.
    needs_spread: ClassVar[bool] = False
    # Whether the outputs are logits, whose scale is a temperature.
    tempered: ClassVar[bool] = False
    # Whether the classes have an order.
    is_ordered: ClassVar[bool] = False
    # Whether a backbone's own outputs have one obvious meaning for this family.
    can_keep_classifier: ClassVar[bool] = False
    # Whether the prediction for an input of no known kind is sure to be wrong.
    errs_when_unfamiliar: ClassVar[bool] = True
    # Of `errors` and `width`, where it is not the targets' own.
    error_unit: ClassVar[str | None] = None
    # What a table calls the `interval_cells` of a 90% interval.
    interval_columns: ClassVar[tuple[str, ...]] = ("low_90", "high_90")

    # The fields of a prediction's records.
    recorded: ClassVar[tuple[str, ...]] = (
        *("value", "confidence", "familiarity", "decision"),
        *("log_evidence", "aleatoric", "epistemic"),
    )

    log_spread: Tensor

    def __init__(self, shape: Sequence[int] = (), classes: int = 0) -> None:
        super().__init__()
        self.shape, self.classes = tuple(shape), classes
        self.each = () if self.labels.is_vector else self.shape
        self.register_buffer("log_spread", torch.zeros(self.each))

    @property
    def strata(self) -> int:
        """How many classes the rows fall into; 0 where a row does not have exactly one."""
        return 0

    @property
    def stages(self) -> tuple[int, ...]:
        """Widths of the decoder's blocks of outputs; each is a convex fit given the ones before."""
        return (math.prod(self.shape),)

    @property
    @abstractmethod
    def log_prior_evidence(self) -> Tensor | float:
        """log n₀."""

    def require_target(self, wanted: str) -> None:
        """Raises if the family predicts nothing, and says that `wanted` needs a target."""

    @classmethod
    def require_own_head(cls, wanted: str) -> None:
        """Raises if the head only judges the backbone's answers, to which `wanted` does not apply."""

    def match_prior(self, targets: Tensor) -> None:
        """Sets the prior from the training targets, where it depends on them."""

    @abstractmethod
    def stage_loss(self, outputs: Tensor, targets: Tensor, earlier: Tensor) -> Tensor:
        """(rows,) loss of one stage, given the held-out outputs (rows, ...) of earlier stages."""

    @abstractmethod
    def link(self, outputs: Tensor) -> Tensor:
        """Turns the decoder's outputs into the estimate."""

    @abstractmethod
    def statistics(self, targets: Tensor) -> Tensor:
        """The sufficient statistics u(y), in the estimate's form."""

    @abstractmethod
    def update(self, estimate: Tensor, log_evidence: Tensor) -> Posterior:
        """The conjugate update; `log_evidence` is bounded above and broadcasts over `each`."""

    @abstractmethod
    def target_entropy(self, estimate: Tensor) -> Tensor:
        """(..., *each) entropy of the target distribution at χ(x)."""

    def pool(self, estimates: Tensor, log_shares: Tensor) -> Tensor:
        """The weighted mean of χ over the first dimension. By default χ is held as its log."""
        return (estimates + log_shares).logsumexp(0)

    def adopt(self, logits: Tensor) -> Tensor:
        """Turns a kept classifier's logits into the outputs of the decoder's first stage."""
        return logits

    def own_value(self, logits: Tensor) -> Tensor:
        """What a kept classifier itself predicts."""
        return logits.reshape(*logits.shape[:-1], *self.shape)

    def own_prediction(self, reading: Reading) -> Tensor:
        """What the backbone itself predicts, to stand in for labels that were not given."""
        assert reading.logits is not None
        return self.own_value(reading.logits)

    def posterior(self, estimate: Tensor, log_evidence: Tensor) -> Posterior:
        """The per-input update, for `log_evidence` of shape (...)."""
        return self.update(estimate, self._per_target(log_evidence.clamp(max=MAX_LOG_EVIDENCE)))

    def combine(self, estimates: Tensor, log_evidence: Tensor) -> tuple[Tensor, Tensor]:
        """Bayes' rule over the first dimension: evidence adds, and χ is its weighted mean."""
        log_shares = self._per_target(log_evidence.log_softmax(0))[..., None]
        return self.pool(estimates, log_shares), log_evidence.logsumexp(0)

    def observe(self, targets: Tensor) -> Posterior:
        """The posterior after N observations (N, *shape)."""
        statistics = self.statistics(targets)
        return self.posterior(*self.combine(statistics, statistics.new_zeros(len(targets))))

    def value(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        """The point prediction, in the form of the targets."""
        mean: Tensor = self.posterior(estimate, log_evidence).predictive().mean
        return mean

    def logits(self, estimate: Tensor, log_evidence: Tensor) -> Tensor | None:
        """What `forward` returns as logits."""
        return self.value(estimate, log_evidence)

    def probs(self, estimate: Tensor, log_evidence: Tensor) -> Tensor | None:
        """(..., C) posterior mean; None where the target has no classes."""
        return None

    def confidence(self, estimate: Tensor, log_evidence: Tensor, value: Tensor) -> Tensor | None:
        """(...) probability that `value` is right; None where the target is a number."""
        return None

    def members(self, targets: Tensor) -> Tensor:
        """Targets as columns: for classes, a (..., C) boolean mask."""
        return targets

    def total(self, per_target: Tensor) -> Tensor:
        """Sums a quantity over a row's several targets."""
        return per_target.sum(-1) if self.each else per_target

    def bayesian_loss(self, posterior: Posterior, targets: Tensor, entropy_weight: float) -> Tensor:
        """(...) values of −E[log P(y|θ)] − λ·H[Q]."""
        loss = -posterior.expected_log_likelihood(targets)
        return self.total(loss - entropy_weight * posterior.entropy() if entropy_weight else loss)

    def log_loss(self, estimate: Tensor, log_evidence: Tensor, targets: Tensor) -> Tensor:
        """(...) negative log density of the predictive distribution."""
        predictive = self.posterior(estimate, log_evidence).predictive()
        return -self.total(predictive.log_prob(targets.to(estimate.dtype)))

    def nonconformity(self, estimate: Tensor, log_evidence: Tensor, targets: Tensor) -> Tensor:
        """(..., *each) conformal scores: minus the log of the predictive tail beyond a target."""
        tail: Tensor = self.posterior(estimate, log_evidence).predictive().tail(targets)
        return -tail.log()

    def conforming(self, predictive: Any, bound: Tensor) -> tuple[Tensor, Tensor]:
        """The interval of the targets whose nonconformity is within `bound`."""
        low, high = predictive.central((-bound.double()).exp())
        return low, high

    def errors(self, values: Tensor, targets: Tensor) -> Tensor:
        """(..., *each) sizes of the prediction errors."""
        return (values - targets).abs()

    def residuals(self, values: Tensor, targets: Tensor) -> Tensor:
        """Errors on a scale where their sizes are about half-normal. Negative ones are harmless."""
        return self.errors(values, targets)

    def opened(self, estimate: Tensor, log_evidence: Tensor, value: Tensor) -> Tensor:
        """The mean, or the probability of `value`, on a scale where its noise is about even."""
        return self.value(estimate, log_evidence)

    def closed(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the ends of an interval back from the scale of `opened`."""
        return low, high

    def credible(self, centre: Tensor, deviation: Tensor, level: float) -> tuple[Tensor, Tensor]:
        """The interval around an `opened` centre, whose `open_gap` has this root mean square."""
        reach = NormalDist().inv_cdf(0.5 + level / 2) * deviation
        return self.closed(centre - reach, centre + reach)

    def open_gap(self, first: Tensor, second: Tensor) -> Tensor:
        return first - second

    def prior_deviation(self) -> Tensor:
        """The deviation on the scale of `opened` before any row is seen; by default an unknown angle's."""
        return torch.tensor(math.pi / math.sqrt(3))

    def unsettled(self, estimate: Tensor, log_evidence: Tensor) -> Tensor | float:
        """A further variance on the scale of `opened`, for errors that all fits on few rows share."""
        return 0.0

    def interval_cells(self, low: Tensor, high: Tensor, /) -> tuple[Tensor, ...]:
        return low, high

    def width(self, low: Tensor, high: Tensor, /) -> Tensor:
        return high - low

    def covers(self, low: Tensor, high: Tensor, targets: Tensor, /) -> Tensor:
        return (low <= targets) & (targets <= high)

    def _per_target(self, per_row: Tensor) -> Tensor:
        return per_row[..., None] if self.each else per_row

    def _per_output(self, outputs: Tensor, parameters: int = 1) -> Tensor:
        """Reshapes (..., parameters · K) outputs to (..., *shape, parameters)."""
        blocks = outputs.unflatten(-1, (parameters, -1)).transpose(-1, -2)
        per_output: Tensor = blocks if self.shape else blocks.squeeze(-2)
        return per_output


class ClassFamily(Family):
    """A family whose predictions are labels, with probabilities and label sets."""

    tempered = can_keep_classifier = True
    interval_columns = ()

    @property
    def stages(self) -> tuple[int, ...]:
        return (self.classes,)

    @abstractmethod
    def probs(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        """(..., C) posterior mean."""

    @abstractmethod
    def confidence(self, estimate: Tensor, log_evidence: Tensor, value: Tensor) -> Tensor:
        """(...) probability that `value` is right."""

    def opened(self, estimate: Tensor, log_evidence: Tensor, value: Tensor) -> Tensor:
        return self.probs(estimate, log_evidence).clamp(max=1).sqrt().asin()

    def closed(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return low.clamp(min=0).sin().square(), high.clamp(max=math.pi / 2).sin().square()

    def prior_deviation(self) -> Tensor:
        return torch.tensor(0.5)

    def unsettled(self, estimate: Tensor, log_evidence: Tensor) -> Tensor | float:
        """A share of the chance of error, since more rows would change some uncertain labels."""
        probs = self.probs(estimate, log_evidence)
        return 0.25 * (torch.minimum(probs, 1 - probs) if self.shape else 1 - probs.amax(-1))

    def label_scores(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        """(..., C) nonconformity of each label; −∞ for those that every set must hold."""
        scores = -self.probs(estimate, log_evidence).clamp(min=1e-30).log()
        predicted = self.members(self.value(estimate, log_evidence))
        prior_wins = (log_evidence < self.log_prior_evidence)[..., None]
        return scores.masked_fill(predicted | prior_wins, -math.inf)

    def completed(self, inside: Tensor) -> Tensor:
        """A (..., C) mask of label sets, with any further labels that such a set must hold."""
        return inside

    def nonconformity(self, estimate: Tensor, log_evidence: Tensor, targets: Tensor) -> Tensor:
        scores = self.label_scores(estimate, log_evidence)
        return scores.masked_fill(~self.members(targets), -math.inf).amax(-1)

    def errors(self, values: Tensor, targets: Tensor) -> Tensor:
        return (self.members(values) != self.members(targets)).any(-1).to(torch.float32)
