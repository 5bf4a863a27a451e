"""Whether a model's own answer is right: a Bernoulli with a Beta posterior."""

import math
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.data.rows import Reading
from natpn_head.families.base import Family
from natpn_head.families.bernoulli import Beta
from natpn_head.labels import Verdicts

# What a user may ask for, and needs classes or numbers.
NOT_FOR_ANSWERS = ("interval", "credible_interval", "label_sets", "rename_labels", "remove_labels")


def not_for_answers(wanted: str) -> NoReturn:
    raise ValueError(
        f'task="answers" only judges the answers that a model gives, so {wanted} does not apply.'
    )


class CorrectnessFamily(Family):
    """The estimate is two log odds: of χ(x), and of the prior's mean.

    The prior is worth two rows, and its mean rests on the model's own scores alone. So where the
    evidence is gone, so is all that was learnt from the layers. The value is always True, since an
    answer claims to be right.
    """

    name = "correctness"
    task = "answers"
    labels = Verdicts
    tempered = True
    interval_columns = ()
    errs_when_unfamiliar = False

    @property
    def stages(self) -> tuple[int, ...]:
        return (2,)

    @property
    def log_prior_evidence(self) -> float:
        return math.log(2)

    def require_target(self, wanted: str) -> None:
        if wanted in NOT_FOR_ANSWERS:
            not_for_answers(wanted)

    @classmethod
    def require_own_head(cls, wanted: str) -> None:
        not_for_answers(wanted)

    def stage_loss(self, outputs: Tensor, targets: Tensor, earlier: Tensor) -> Tensor:
        return functional.softplus(torch.where(targets.bool(), -outputs[..., 0], outputs[..., 0]))

    def link(self, outputs: Tensor) -> Tensor:
        return outputs

    def statistics(self, targets: Tensor) -> Tensor:
        log_odds = targets.to(self.log_spread.dtype).logit()
        return torch.stack([log_odds, torch.zeros_like(log_odds)], -1)

    def pool(self, estimates: Tensor, log_shares: Tensor) -> Tensor:
        return (estimates.sigmoid() * log_shares.exp()).sum(0).clamp(0, 1).logit()

    def update(self, estimate: Tensor, log_evidence: Tensor) -> Beta:
        counts = torch.stack([log_evidence.exp(), torch.full_like(log_evidence, 2.0)], -1)
        right, wrong = ((counts * (sign * estimate).sigmoid()).sum(-1) for sign in (1, -1))
        return Beta(right.clamp(min=1e-30), wrong.clamp(min=1e-30))

    def target_entropy(self, estimate: Tensor) -> Tensor:
        both = torch.stack([estimate[..., 0], -estimate[..., 0]], -1).sigmoid()
        entropy: Tensor = torch.special.entr(both).sum(-1)
        return entropy

    def value(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        return torch.ones_like(log_evidence, dtype=torch.bool)

    def own_prediction(self, reading: Reading) -> Tensor:
        return torch.ones(len(reading), dtype=torch.bool)

    def confidence(self, estimate: Tensor, log_evidence: Tensor, value: Tensor) -> Tensor:
        share = (log_evidence - self.log_prior_evidence).sigmoid()
        return torch.lerp(estimate[..., 1].sigmoid(), estimate[..., 0].sigmoid(), share)

    def members(self, targets: Tensor) -> Tensor:
        return targets[:, None][:, :0]

    def nonconformity(self, estimate: Tensor, log_evidence: Tensor, targets: Tensor) -> Tensor:
        return log_evidence[:0]

    def errors(self, values: Tensor, targets: Tensor) -> Tensor:
        return (~targets).float()
