"""Targets that are numbers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from natpn_head.labels.base import Label, Labels, Where, in_row, is_sequence

# How far a direction's length may be from 1: enough for components rounded to two decimals.
LENGTH_TOLERANCE = 0.02
MAX_SHOWN = 8


class RealTargets(Labels):
    """One number, or a fixed number of them, per row."""

    def ignored(self, targets: Tensor) -> Tensor:
        # As a whole input's target, -100 is a value like any other.
        return targets.isnan()

    def adopt(self, names: list[Label], rows: list[Any] | None) -> Self:
        return replace(self, shape=[len(names)] if len(names) > 1 else [], own_names=names)

    def decode(self, values: Tensor) -> Any:
        return values

    def learn(self, values: list[Any], where: Where = in_row) -> Self:
        if self.own_names is not None or self.shape_is_known:
            self.encode(values, where)
            return self
        learned = replace(self, shape=list(np.shape(values[0]))[:1], shape_is_known=True)
        learned.encode(values, where)
        return learned

    def encode(self, values: list[Any], where: Where = in_row) -> Tensor:
        width = math.prod(self.shape)
        try:
            targets = np.asarray(values, dtype=float)
            fits = targets.ndim <= 2 and targets.size == len(values) * width
        except (TypeError, ValueError):
            fits = False
        if not fits:
            index = next(i for i, value in enumerate(values) if not _has_numbers(value, width))
            raise ValueError(
                f"The target in {where(index)} is {_brief(values[index], repr)}. "
                f"Give {width} number{'s' * (width > 1)} per row, or drop that row."
            )
        targets = targets.reshape(len(values), width)
        for bad, problem in self._problems(targets):
            if bad.any():
                index = int(bad.any(1).argmax())
                shown = _brief(values[index], str)
                raise ValueError(f"The target in {where(index)} is {shown}: {problem}.")
        return torch.from_numpy(targets.reshape(len(values), *self.shape).copy())

    def _problems(self, targets: np.ndarray) -> Iterable[tuple[np.ndarray, str]]:
        """Yields a mask of the invalid targets, with what is wrong, for each kind of fault."""
        yield ~np.isfinite(targets), "it is missing or infinite. Fill it in or drop that row"


def _brief(value: Any, spelled: Callable[[Any], str]) -> str:
    is_long = is_sequence(value) and len(value) > MAX_SHOWN
    return f"a list of {len(value)} values" if is_long else spelled(value)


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
    """One angle in radians, or a fixed number of them, per row."""

    def ignored(self, targets: Tensor) -> Tensor:
        return Labels.ignored(self, targets)

    def _problems(self, targets: np.ndarray) -> Iterable[tuple[np.ndarray, str]]:
        yield from super()._problems(targets)
        beyond = np.abs(targets) > 8 * math.pi
        yield beyond, "angles are radians. Convert degrees, or wrap turns into (-pi, pi]"


class Directions(RealTargets):
    """Unit vectors in three or more dimensions."""

    is_vector = True

    def ignored(self, targets: Tensor) -> Tensor:
        return Labels.ignored(self, targets)

    def learn(self, values: list[Any], where: Where = in_row) -> Self:
        if not self.shape_is_known:
            # Most rows' size, so that an odd first row is the one to be named.
            sizes = Counter(len(value) for value in values if is_sequence(value))
            size = sizes.most_common(1)[0][0] if sizes else 1
            if size < 3:
                raise ValueError(
                    f"A direction has three or more numbers, and the target in {where(0)} is "
                    f"{_brief(values[0], str)}. For an angle, or a direction in a plane, give "
                    'radians and use task="angle". For latitude a and longitude b, give '
                    "(cos a cos b, cos a sin b, sin a)."
                )
            return replace(self, shape=[size], shape_is_known=True).learn(values, where)
        return super().learn(values, where)

    def encode(self, values: list[Any], where: Where = in_row) -> Tensor:
        return torch.nn.functional.normalize(super().encode(values, where), dim=-1)

    def _problems(self, targets: np.ndarray) -> Iterable[tuple[np.ndarray, str]]:
        yield from super()._problems(targets)
        lengths = np.linalg.norm(targets, axis=1, keepdims=True)
        yield lengths == 0, "a zero vector has no direction. Fill it in or drop that row"
        if (is_off := np.abs(lengths - 1) > LENGTH_TOLERANCE).any():
            yield (
                is_off,
                f"its length is {lengths[is_off][0]:.3g}, not 1. Divide each vector by its length, "
                'or use task="regression" if the length matters. For latitude a and longitude b, '
                "give (cos a cos b, cos a sin b, sin a)",
            )
