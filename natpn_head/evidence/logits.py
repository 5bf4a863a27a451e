"""The logsumexp of the classes' logits, also known as the energy score."""

from typing import Self

import torch
from torch import Tensor

from natpn_head.density.affine import Affine
from natpn_head.density.reductions import log_sum_exp
from natpn_head.evidence.term import Term, Training, Views


class Logits(Term):
    """Bounded above, because logits grow without limit away from the data.

    Heads of format 1 take them from `probe`, a private copy of the decoder.
    """

    name = "logits"
    ceiling: Tensor

    def __init__(self, probe: Affine | None, ceiling: Tensor) -> None:
        super().__init__()
        self.probe = probe
        self.keep(ceiling=ceiling)

    def forward(self, views: Views) -> Tensor:
        logits = views.logits if self.probe is None else self.probe.forward(views.latent)
        assert logits is not None
        return torch.minimum(log_sum_exp(logits), self.ceiling)

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        unbounded = torch.tensor(torch.finfo(torch.float32).max)
        return cls(None, unbounded) if training.has_logits else None

    def settle(self, held_out: Tensor) -> Tensor:
        self.ceiling = held_out.max()
        return held_out
