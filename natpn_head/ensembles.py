"""NatPE: several fitted models, whose updates are joined by Bayes' rule."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from natpn_head.calibration import Calibration
from natpn_head.evaluation.comparison import Comparison, of_own_score
from natpn_head.families import Family
from natpn_head.inputs.batches import Pass
from natpn_head.inputs.source import Source
from natpn_head.labels import Labels
from natpn_head.learner import Learner
from natpn_head.predictor import Predictor
from natpn_head.rows import Scores
from natpn_head.saving.folder import Writer


def ensemble(models: Iterable[Learner]) -> "Ensemble":
    """Joins fitted models or heads of one task: evidence adds up, and weighs their predictions."""
    return Ensemble(models)


class Ensemble(Predictor):
    """The prior and the shift signal are the first member's."""

    def __init__(self, models: Iterable[Learner]) -> None:
        super().__init__()
        self._members = list(models)
        if not self._members or not all(isinstance(member, Learner) for member in self._members):
            raise ValueError("ensemble needs a list of one or more fitted models or heads.")
        self._registered = nn.ModuleList(self._members)
        self.task = self._members[0].task
        self._restart()

    def _restart(self) -> None:
        heads = [member._fitted() for member in self._members]
        described = [
            (
                head.network.family.name,
                head.labels.classes,
                head.labels.shape,
                head.labels.per_position,
            )
            for head in heads
        ]
        for index, own in enumerate(described):
            if own != described[0]:
                raise ValueError(
                    f"Members 0 and {index} differ in task, family or classes: {described[0][:3]} "
                    f"against {own[:3]}. Fit all of them on the same labels, in the same way."
                )
        self._calibration = _rank_by_rank([head.calibration for head in heads])
        self._heads = heads

    def _fitted_parts(self) -> tuple[Labels, Family, Calibration]:
        if any(m._fitted() is not head for m, head in zip(self._members, self._heads, strict=True)):
            self._restart()  # a member was fitted again, which voids the calibration
        return *self._members[0]._fitted_parts()[:2], self._calibration

    def _set_calibration(self, calibration: Calibration) -> None:
        self._calibration = calibration

    def _check_ready(self, verb: str) -> None:
        for member in self._members:
            member._check_ready("predict" if verb == "evaluate" else verb)

    def _source(self, inputs: Any) -> Source:
        source = self._members[0]._source(inputs)
        if not source.shuffled:
            source.make_indexable()
        return source

    def _score(
        self, source: Source, run: Pass, labelled: bool = False, latents: bool = False
    ) -> Scores:
        source.make_indexable()  # every member must see the same order
        family = self._fitted_parts()[1].on_cpu()
        each = [member._score(source, run, labelled) for member in self._members]
        if len({scores.log_evidence.shape for scores in each}) > 1:
            raise ValueError("The members give different numbers of positions; use equal grids.")
        estimate, log_evidence = family.combine(
            torch.stack([scores.estimate for scores in each]),
            torch.stack([scores.log_evidence for scores in each]),
        )
        value = family.value(estimate, log_evidence)
        return replace(each[0], estimate=estimate, log_evidence=log_evidence, value=value)

    def _display(self, source: Source, indices: list[int]) -> list[Any]:
        return self._members[0]._display(source, indices)

    def _overlap(self, scores: Scores) -> int:
        assert scores.keys is not None
        seen = torch.cat([member._memory.seen() for member in self._members])
        return int(torch.isin(scores.keys, seen).sum())

    def _compare(self, familiar: Scores, unfamiliar: Scores | None) -> Comparison | None:
        return None if unfamiliar is None else of_own_score(familiar, unfamiliar)

    def _describe(self, writer: Writer) -> dict[str, Any]:
        calibration = self._fitted_parts()[2]
        return {
            "kind": "ensemble",
            "task": self.task,
            "members": [member._describe(writer) for member in self._members],
            "calibration": calibration.settings(),
            "weights": writer.add_tensors("calibration", calibration.state_dict()),
        }


def _rank_by_rank(members: list[Calibration]) -> Calibration:
    """As if all members ranked inputs alike. Where they do not, false alarms are fewer."""
    first, rows = members[0].on_cpu(), min(len(member.evidence) for member in members)

    def thinned(member: Calibration) -> torch.Tensor:
        places = torch.arange(1, rows + 1) * (len(member.evidence) + 1) // (rows + 1) - 1
        return member.evidence.cpu()[places]

    joined = Calibration(first.false_alarm)
    joined.evidence = torch.stack([thinned(member) for member in members]).logsumexp(0)
    joined.floors = first.floors.clone()
    joined.floors[2] = -1.0
    if rank := int((thinned(first) <= first.floors[0]).sum()):
        joined.floors[0] = joined.evidence[rank - 1]
    return joined
