"""No target: the head has evidence, and predicts nothing."""

from typing import NoReturn

import torch
from torch import Tensor

from natpn_head.families.base import Family
from natpn_head.labels import NoLabels


def no_target(wanted: str) -> NoReturn:
    raise ValueError(
        f'task="anomaly" has no labels and predicts none, so {wanted} does not apply. It gives '
        "decision, familiarity, log_evidence and, for pictures, anomaly_map."
    )


class NoTargetFamily(Family):
    """Estimates and values are zeros, which only keep the rows' count."""

    name = "none"
    task = "anomaly"
    labels = NoLabels
    recorded = ("familiarity", "decision", "log_evidence")
    interval_columns = ()

    def require_target(self, wanted: str) -> NoReturn:
        no_target(wanted)

    def logits(self, estimate: Tensor, log_evidence: Tensor) -> None:
        return None

    def members(self, targets: Tensor) -> Tensor:
        return targets[:, None][:, :0]

    @property
    def stages(self) -> tuple[int, ...]:
        return ()

    @property
    def log_prior_evidence(self) -> float:
        return 0.0

    def link(self, outputs: Tensor) -> Tensor:
        return outputs.new_zeros(*outputs.shape[:-1], 1)

    def value(self, estimate: Tensor, log_evidence: Tensor) -> Tensor:
        return torch.zeros_like(log_evidence)

    def nonconformity(self, estimate: Tensor, log_evidence: Tensor, targets: Tensor) -> Tensor:
        return log_evidence[:0]

    def pool(self, estimates: Tensor, log_shares: Tensor) -> Tensor:
        return estimates[0]

    def stage_loss(self, outputs: Tensor, targets: Tensor, earlier: Tensor) -> NoReturn:
        no_target("a loss")

    def statistics(self, targets: Tensor) -> NoReturn:
        no_target("a posterior")

    def update(self, estimate: Tensor, log_evidence: Tensor) -> NoReturn:
        no_target("a posterior")

    def target_entropy(self, estimate: Tensor) -> NoReturn:
        no_target("an entropy")
