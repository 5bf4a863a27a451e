"""A scorer gives the scores of inputs: from one fitted head, or from several joined."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from natpn_head.backends import OnnxBackbone
from natpn_head.basics.notices import warn
from natpn_head.calibration import Calibration, sharpened
from natpn_head.calibration.drift import with_signals
from natpn_head.config import HeadConfig
from natpn_head.data.placements import Placement
from natpn_head.data.rows import Reading, Scores
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.fingerprint import OTHER_WEIGHTS
from natpn_head.encoding.targets import Targets
from natpn_head.evaluation.comparison import Comparison, compare, of_own_score
from natpn_head.fitting.context import Context
from natpn_head.prediction import Prediction
from natpn_head.state import FitState

STALE = (
    "The weights were trained since the density was fitted, so it is stale. Call refresh(inputs)."
)


class Scorer(ABC):
    """Labels, family and preprocessing are those of the first of its `members`."""

    def __init__(self, members: list["OneScorer"], calibration: Calibration) -> None:
        self.members, self.calibration = members, calibration
        self.labels, self.family = members[0].state.labels, members[0].state.network.family

    @abstractmethod
    def score(
        self,
        source: Source,
        run: Pass,
        labelled: bool = False,
        latents: bool = False,
        layers: bool = False,
    ) -> Scores:
        """In input order, on the CPU. With `run.keyed`, adds the keys and the drift signals."""

    def compare(self, familiar: Scores, unfamiliar: Scores | None) -> Comparison | None:
        """How well the evidence, and any baselines, tell the two apart."""
        return None if unfamiliar is None else of_own_score(familiar, unfamiliar)

    def source(self, inputs: Any) -> Source:
        return self.members[0].encoder.source(inputs, self.members[0].state.columns)

    def prediction(self, scores: Scores, index: Any = None) -> Prediction:
        scores = replace(scores, estimate=sharpened(scores.estimate, self.calibration.sharpening))
        family, calibration = self.family.on_cpu(), self.calibration.on_cpu()
        return Prediction(scores, self.labels, family, calibration, index)

    def overlap(self, scores: Scores) -> int:
        """How many of the scored inputs were also in `fit`, or were trained on."""
        assert scores.keys is not None
        memories = [member.state.memory for member in self.members]
        seen = torch.cat([keys for m in memories for keys in (m.seen(), m.trained)])
        return int(torch.isin(scores.keys, seen).sum())

    def is_stale(self) -> bool:
        return any(
            m.state.head_changed() or m.state.backbone_changed(m.encoder) for m in self.members
        )

    def precision(self) -> str | None:
        return ", ".join(filter(None, (m.encoder.precision() for m in self.members))) or None

    def has_other_precision(self) -> bool:
        """Than the one that the thresholds were set at."""
        return self.calibration.precision not in (None, self.precision())

    def guarantees(self) -> dict[str, float | None] | None:
        """The one place that says whether the calibration still holds."""
        if not self.calibration.guaranteed or self.is_stale() or self.has_other_precision():
            return None
        return {
            "false_alarm": self.calibration.false_alarm,
            "max_error": self.calibration.max_error,
        }

    def check_weights(self, tolerates_stale: bool = False, thorough: bool = True) -> None:
        """Raises, or warns, where the weights are no longer those that the head was fitted on."""
        for member in self.members:
            changed = member.state.backbone_changed(member.encoder, thorough)
            if changed and member.encoder.thaw is None:
                raise RuntimeError(OTHER_WEIGHTS)
            if changed or member.state.head_changed(thorough):
                if not tolerates_stale:
                    raise RuntimeError(STALE)
                warn(STALE)


class OneScorer(Scorer):
    """An encoder and a state."""

    def __init__(self, encoder: Encoder, state: FitState, task: str, config: HeadConfig) -> None:
        self.encoder, self.state, self.task, self.config = encoder, state, task, config
        super().__init__([self], state.calibration)

    def context(self, progress: bool = False) -> Context:
        return Context(self.task, self.config, self.encoder.device, self.encoder.dtype, progress)

    @torch.no_grad()
    def score(
        self,
        source: Source,
        run: Pass,
        labelled: bool = False,
        latents: bool = False,
        layers: bool = False,
    ) -> Scores:
        state = self.state
        per_position, for_drift = self.labels.per_position, run.keyed and self.config.shift_signal
        statistics = state.shift is not None or (for_drift and not per_position)
        run = replace(run, per_position=per_position, statistics=statistics)
        targets = Targets(self.labels, source) if labelled else None
        parts, order, cut = [], [], []
        may_have_moved = self.encoder.thaw is not None or state.was_saved_stale
        with_votes = not (may_have_moved and state.latents_moved(self.encoder, thorough=False))
        score: Callable[[Reading], Scores] = partial(state.score, with_votes=with_votes)
        if isinstance(self.encoder, OnnxBackbone) and with_votes:
            score = self.encoder.scoring(state)
        placements: dict[int, Placement | None] = {}
        if per_position or state.network.reads_patches():
            place = partial(self.encoder.placement_of, per_position=per_position)
            source = source.observed(lambda index, item: placements.update({index: place(item)}))
        for batch in self.encoder.batches(source, run):
            reading = batch.reading
            scores = _placed(score(reading), [placements.pop(i, None) for i in batch.indices])
            if run.keyed:
                scores = replace(with_signals(scores, reading, state.sketching), keys=batch.keys)
            if targets is not None:
                values, present = targets.of(batch)
                scores = replace(scores, targets=values, labelled=present)
            if latents:
                scores = replace(
                    scores,
                    latent=reading.latent,
                    logits=reading.logits,
                    layers=reading.layers if layers else None,
                )
            parts.append(scores.map(Tensor.cpu))
            order += batch.indices
            cut += batch.truncated or []
        if not parts:
            nothing = state.network.blank(0, *[1] * self.labels.per_position)
            return state.network.score(nothing).map(Tensor.cpu)
        joined = replace(Scores.join(parts), truncated=torch.tensor(cut) if any(cut) else None)
        return joined if order == sorted(order) else joined.take(torch.tensor(order).argsort())

    def compare(self, familiar: Scores, unfamiliar: Scores | None) -> Comparison | None:
        return compare(self.state, self.context(), familiar, unfamiliar)


def _placed(scores: Scores, placements: list[Placement | None]) -> Scores:
    """With each picture's place on its grid. Patches of an unknown picture stand for its pixels."""
    cells = scores.mask if scores.patch_map is None else scores.patch_map
    if cells is None or cells.ndim != 3 or (scores.patch_map is None and None in placements):
        return scores
    grid = cells.shape[1:]
    rows = [(own or Placement(grid[0], grid[1])).packed(grid) for own in placements]
    return replace(scores, placements=torch.stack(rows))


class JoinedScorer(Scorer):
    """NatPE: the members' updates, joined by Bayes' rule."""

    def source(self, inputs: Any) -> Source:
        source = super().source(inputs)
        if not source.shuffled:
            source.make_indexable()
        return source

    def score(
        self,
        source: Source,
        run: Pass,
        labelled: bool = False,
        latents: bool = False,
        layers: bool = False,
    ) -> Scores:
        source.make_indexable()  # every member must see the same order
        each = [
            member.score(source, run, labelled, latents and not place, layers)
            for place, member in enumerate(self.members)
        ]
        if len({scores.log_evidence.shape for scores in each}) > 1:
            raise ValueError("The members give different numbers of positions; use equal grids.")
        family = self.family.on_cpu()
        estimate, log_evidence = family.combine(
            torch.stack([scores.estimate for scores in each]),
            torch.stack([scores.log_evidence for scores in each]),
        )
        value = family.value(estimate, log_evidence)
        cuts = [scores.truncated for scores in each if scores.truncated is not None]
        joined = replace(each[0], truncated=torch.stack(cuts).any(0) if cuts else None)
        return replace(joined, estimate=estimate, log_evidence=log_evidence, value=value)
