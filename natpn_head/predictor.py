"""The verbs that a head, a model and an ensemble share once they are fitted."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from natpn_head import drift
from natpn_head.calibration import (
    ACCEPT,
    MAX_DRIFT_ROWS,
    Calibration,
    alarms_allowed,
    at_most,
    rows_needed,
)
from natpn_head.evaluation import Evaluation
from natpn_head.evaluation.assess import assess
from natpn_head.evaluation.comparison import Comparison
from natpn_head.families.base import ClassFamily, Family
from natpn_head.inputs.batches import Pass
from natpn_head.inputs.source import Source
from natpn_head.labels import Label, Labels
from natpn_head.notices import warn
from natpn_head.prediction import Prediction
from natpn_head.rows import Scores
from natpn_head.saving.card import model_card
from natpn_head.saving.folder import Writer
from natpn_head.training.error_budget import confidence_floor


class Predictor(nn.Module, ABC):
    task: str

    @abstractmethod
    def _fitted_parts(self) -> tuple[Labels, Family, Calibration]:
        """Raises before `fit`."""

    @abstractmethod
    def _set_calibration(self, calibration: Calibration) -> None: ...

    @abstractmethod
    def _source(self, inputs: Any) -> Source: ...

    @abstractmethod
    def _score(
        self, source: Source, run: Pass, labelled: bool = False, latents: bool = False
    ) -> Scores:
        """In input order, on the CPU. With `run.keyed`, adds the keys and the drift signals."""

    @abstractmethod
    def _overlap(self, scores: Scores) -> int:
        """How many of the scored inputs were also in `fit`."""

    @abstractmethod
    def _compare(self, familiar: Scores, unfamiliar: Scores | None) -> Comparison | None: ...

    @abstractmethod
    def _describe(self, writer: Writer) -> dict[str, Any]:
        """Hands its tensors to the writer, and returns its settings."""

    def _display(self, source: Source, indices: list[int]) -> list[Any]:
        """A text, a picture or None for each of these inputs."""
        return [None] * len(indices)

    def _check_ready(self, verb: str) -> None:
        """Raises, or warns, if the verb's result could not be trusted."""

    @property
    def classes(self) -> list[Label] | None:
        """The labels, in the order of the columns of `probs`; None where there are no classes."""
        labels = self._fitted_parts()[0]
        return list(labels.classes) if labels.has_classes else None

    @property
    def family(self) -> str:
        """The target distribution's name, such as "poisson" or "negative_binomial"."""
        return self._fitted_parts()[1].name

    @property
    def guarantees(self) -> dict[str, float | None] | None:
        """The budgets that `calibrate` guarantees; None before it, and once they are void."""
        calibration = self._fitted_parts()[2]
        if not calibration.guaranteed:
            return None
        return {"false_alarm": calibration.false_alarm, "max_error": calibration.max_error}

    def predict(self, inputs: Any, *, batch_size: int = 32, progress: bool = True) -> Prediction:
        """One row per input, in order, without gradients."""
        self._check_ready("predict")
        source = self._source(inputs)
        if source.shuffled:
            warn("This DataLoader shuffles, so the predictions are not in its data set's order.")
        return self._prediction(self._score(source, Pass(batch_size, progress)))

    def calibrate(
        self,
        inputs: Any,
        labels: Any = None,
        *,
        false_alarm: float = 0.05,
        max_error: float | None = None,
        batch_size: int = 32,
        progress: bool = True,
    ) -> Self:
        """Sets the thresholds on fresh rows, with guarantees for inputs exchangeable with them.

        `false_alarm` bounds the share of familiar inputs called "unfamiliar" or "shifted".
        `max_error` bounds the error rate among accepted inputs, with 90% confidence.
        """
        self._check_ready("calibrate")
        known, family, earlier = self._fitted_parts()
        false_alarm = _share("false_alarm", false_alarm)
        source = self._source(inputs)
        labelled = self._check_labels(source, labels)
        if max_error is not None:
            max_error = _share("max_error", max_error)
            if not known.has_classes:
                raise ValueError("max_error counts wrong labels; for these targets use interval().")
            if not labelled:
                raise ValueError("max_error needs the rows' labels; pass them too.")
        if not source.count() or not (
            known.per_position or alarms_allowed(false_alarm, source.count())
        ):
            raise ValueError(
                f"false_alarm={false_alarm} needs at least {rows_needed(false_alarm)} rows, and "
                f"there are {source.count()}. Add rows, or allow {1 / (source.count() + 1):.3g}."
            )
        scores = self._score(source, Pass(batch_size, progress, keyed=True), labelled)
        calibration = Calibration.of(family.on_cpu(), scores, false_alarm)
        if not labelled:
            calibration.nonconformity = earlier.nonconformity
        if max_error is not None:
            calibration.floors[2] = _ambiguity_floor(
                family.on_cpu(), calibration, scores, max_error
            )
        calibration.max_error, calibration.guaranteed = max_error, True
        if seen := self._overlap(scores):
            warn(
                f"{seen} of these {len(scores)} rows were also in fit. Unless new inputs repeat "
                "training rows as often, the guarantees do not hold: calibrate on fresh rows."
            )
        self._set_calibration(calibration.to(earlier.floors.device))
        return self

    def drift(
        self, inputs: Any, *, level: float = 0.05, batch_size: int = 32, progress: bool = True
    ) -> drift.Drift:
        """Has this batch moved from the calibration rows? It needs no labels."""
        self._check_ready("drift")
        _, family, calibration = self._fitted_parts()
        level = _share("level", level)
        if not calibration.signal_widths:
            raise RuntimeError("drift has no rows to compare with. Call calibrate first.")
        scores = self._score(self._source(inputs), Pass(batch_size, progress, keyed=True))
        if not len(scores):
            raise ValueError("drift needs a batch of inputs, and there are none.")
        signals = drift.signals_of(family, scores.take(at_most(len(scores), MAX_DRIFT_ROWS)))
        return drift.compare(calibration.reference_signals(), signals, level)

    def evaluate(
        self,
        inputs: Any,
        labels: Any = None,
        unfamiliar: Any = None,
        *,
        batch_size: int = 32,
        progress: bool = True,
    ) -> Evaluation:
        """Metrics on labelled rows that `fit` never saw, with the free baselines beside ours.

        Without `unfamiliar` inputs, some classes are hidden to stand in for them.
        """
        self._check_ready("evaluate")
        source, run = self._source(inputs), Pass(batch_size, progress, keyed=True)
        if source.shuffled and labels is None:
            source.make_indexable()
        if not source.count() or not self._check_labels(source, labels):
            raise ValueError("evaluate needs at least one input, and a label for each.")
        scores = self._score(source, run, labelled=True, latents=True)
        if seen := self._overlap(scores):
            warn(f"{seen} of these {len(scores)} rows were also in fit; that flatters the figures.")
        others = None
        if unfamiliar is not None:
            others = self._score(self._source(unfamiliar), run, latents=True)
            if not len(others):
                raise ValueError("unfamiliar is empty. Pass some inputs, or leave it out.")
        comparison = self._compare(scores, others)
        return assess(self._prediction, scores, others, comparison, partial(self._display, source))

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Writes a folder that `load` opens. An interrupted save leaves the earlier one whole."""
        self._check_ready("save_pretrained")
        with Writer(Path(path)) as writer:
            description = self._describe(writer)
            writer.commit(description, model_card(description))

    def _prediction(self, scores: Scores) -> Prediction:
        labels, family, calibration = self._fitted_parts()
        return Prediction(scores, labels, family.on_cpu(), calibration.on_cpu())

    def _check_labels(self, source: Source, labels: Any) -> bool:
        """Whether there are labels; raises, before the backbone runs, at any that is unknown."""
        known, rows = self._fitted_parts()[0], source.find_labels(labels)
        if rows and not known.per_position:
            known.encode(rows)
        elif rows:
            replace(known, per_position=False).encode(
                known.learn(rows).classes[len(known.classes) :]
            )
        return bool(rows)


def _share(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(
            f"{name}={value!r} is not valid; use a share between 0 and 1, such as 0.05."
        )
    return float(value)


def _ambiguity_floor(
    family: Family, calibration: Calibration, scores: Scores, max_error: float
) -> float:
    assert isinstance(family, ClassFamily)
    rows, targets = scores.flat().with_labels()
    confidence: Tensor = family.confidence(family.probs(rows.estimate, rows.log_evidence))
    passed = calibration.decide(rows, None) == ACCEPT
    wrong = family.errors(rows.value, targets).to(torch.long)
    return confidence_floor(confidence[passed].numpy(), wrong[passed].numpy(), max_error)
