"""Early exits: small heads on earlier layers, and the rule for which head answers an input.

An input's first answer is that of the first exit whose bars it meets, or else the whole head's.
This does not depend on any threshold, so thresholds that are set on first answers are exact. An
exit's answer stands only if they accept it. Otherwise the whole head answers, with the greater of
the two evidences. That can only make a refusal rarer, and a p-value larger.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from natpn_head.basics.part import Part
from natpn_head.calibration.thresholds import ACCEPT, Calibration, sharpened
from natpn_head.data.rows import Outputs, Reading
from natpn_head.families import Family
from natpn_head.network import PosteriorNetwork

Answers = TypeVar("Answers", bound=Outputs)
ANSWERED = ("estimate", "log_evidence", "value")


class Exit(Part):
    """A small head on one of `Reading.layers`, which is the output of `block` of the backbone's `blocks`.

    `bars` are the least confidence and the least log evidence with which an input leaves.
    `sharpening` then makes leavers as confident, on average, as the whole head would be. `share` is
    that of the held-out rows which left here.
    """

    name = "exit"
    bars: Tensor

    def __init__(
        self,
        layer: int,
        block: int,
        blocks: int,
        network: PosteriorNetwork,
        bars: Tensor,
        sharpening: float,
        share: float,
    ) -> None:
        super().__init__()
        self.layer, self.block, self.blocks, self.share = layer, block, blocks, share
        self.network, self.sharpening = network.requires_grad_(False), sharpening
        self.keep(bars=bars)

    def forward(self, pooled: Tensor) -> tuple[Outputs, Tensor]:
        """The answers for rows of its layer, and a mask of those that meet its bars."""
        own = self.network.score(Reading(latent=pooled[:, : self.network.width]))
        confidence = self.network.family.confidence(own.estimate, own.log_evidence, own.value)
        assert confidence is not None
        meets = (confidence >= self.bars[0]) & (own.log_evidence >= self.bars[1])
        return replace(own, estimate=sharpened(own.estimate, self.sharpening)), meets


class Cascade(Part):
    """A model's exits, the shallowest first."""

    name = "cascade"

    def __init__(self, exits: Iterable[Exit]) -> None:
        super().__init__()
        self.exits: Any = nn.ModuleList(exits)

    def first_answers(self, whole: Answers, layers: Tensor) -> Answers:
        """The whole head's answers, replaced by those of the first exit whose bars a row meets."""
        for own in reversed(self.exits):
            early, meets = own.forward(layers[:, own.layer])
            whole = answers_where(meets, early, whole)
        return whole


def answers_where(mask: Tensor, chosen: Outputs, others: Answers) -> Answers:
    """The `others`, with the `chosen` answers in the rows that the mask marks."""

    def mixed(name: str) -> Tensor:
        ours, theirs = getattr(chosen, name), getattr(others, name)
        return torch.where(mask[:, None] if ours.ndim > 1 else mask, ours.to(theirs.dtype), theirs)

    return replace(others, **{name: mixed(name) for name in ANSWERED})


def second_answers(first: Outputs, whole: Answers) -> Answers:
    """What the rows get if their first answers are not accepted."""
    return replace(whole, log_evidence=torch.maximum(first.log_evidence, whole.log_evidence))


def is_accepted(answers: Outputs, family: Family, calibration: Calibration) -> Tensor:
    """A mask of the rows that the thresholds accept, at the calibrated temperature."""
    answers = replace(answers, estimate=sharpened(answers.estimate, calibration.sharpening))
    confidence = None
    if torch.compiler.is_exporting() or calibration.has_confidence_floor():
        confidence = family.confidence(answers.estimate, answers.log_evidence, answers.value)
    return calibration.decide(answers, confidence) == ACCEPT


def settled(first: Outputs, whole: Answers, family: Family, calibration: Calibration) -> Answers:
    """The answers that stand: the first ones where they are accepted, and elsewhere the second."""
    accepted = is_accepted(first, family, calibration)
    return answers_where(accepted, first, second_answers(first, whole))
