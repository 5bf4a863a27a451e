"""Targets that are numbers."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from natpn_head.labels.base import Label, Labels, Where


class RealTargets(Labels):
    """One number, or a fixed number of them, per row."""

    def ignored(self, targets: Tensor) -> Tensor:
        # As a whole row's target, -100 is a value like any other.
        return super().ignored(targets) if self.per_position else targets.isnan()

    def adopt(self, names: list[Label], rows: list[Any] | None) -> Self:
        return replace(self, shape=[len(names)] if len(names) > 1 else [], own_names=names)

    def decode(self, values: Tensor) -> Any:
        return values

    def _learn(self, values: list[Any], where: Where) -> Self:
        if self.own_names is not None or self.shape_is_known:
            self._encode(values, where)
            return self
        learned = replace(self, shape=list(np.shape(values[0]))[:1], shape_is_known=True)
        learned._encode(values, where)
        return learned

    def _encode(self, values: list[Any], where: Where) -> Tensor:
        width = math.prod(self.shape)
        try:
            targets = np.asarray(values, dtype=float)
            fits = targets.ndim <= 2 and targets.size == len(values) * width
        except (TypeError, ValueError):
            fits = False
        if not fits:
            index = next(i for i, value in enumerate(values) if not _has_numbers(value, width))
            raise ValueError(
                f"The target in {where(index)} is {values[index]!r}. "
                f"Give {width} number{'s' * (width > 1)} per row, or drop that row."
            )
        targets = targets.reshape(len(values), width)
        for bad, problem in self._problems(targets):
            if bad.any():
                index = int(bad.any(1).argmax())
                raise ValueError(f"The target in {where(index)} is {values[index]}: {problem}.")
        return torch.from_numpy(targets.reshape(len(values), *self.shape).copy())

    def _problems(self, targets: np.ndarray) -> Iterable[tuple[np.ndarray, str]]:
        yield ~np.isfinite(targets), "it is missing or infinite. Fill it in or drop that row"


def _has_numbers(value: Any, width: int) -> bool:
    try:
        array = np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        return False
    return array.ndim <= 1 and array.size == width


class Counts(RealTargets):
    """Whole numbers from zero up."""

    def as_targets(self, predictions: Tensor) -> Tensor:
        return super().as_targets(predictions.round())

    def ignored(self, targets: Tensor) -> Tensor:
        return Labels.ignored(self, targets)

    def _problems(self, targets: np.ndarray) -> Iterable[tuple[np.ndarray, str]]:
        yield from super()._problems(targets)
        yield targets < 0, 'counts cannot be negative. Correct it or use task="regression"'
        yield targets % 1 != 0, 'counts are whole numbers. Round it or use task="regression"'


class Angles(RealTargets):
    """Radians."""

    def ignored(self, targets: Tensor) -> Tensor:
        return Labels.ignored(self, targets)

    def _problems(self, targets: np.ndarray) -> Iterable[tuple[np.ndarray, str]]:
        yield from super()._problems(targets)
        beyond = np.abs(targets) > 8 * math.pi
        yield beyond, "angles are radians. Convert degrees, or wrap turns into (-pi, pi]"
