"""The signals by which `drift` compares a batch with the calibration rows, and its result."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from natpn_head.basics.notices import require
from natpn_head.calibration.two_sample import Signals, p_values
from natpn_head.data.rows import STATISTICS, Reading, Scores, statistics_of
from natpn_head.density.moments import group_means
from natpn_head.families.base import Family

MAX_DRIFT_ROWS, MAX_PREDICTION_COLUMNS, SKETCH_WIDTH = 2000, 64, 32


@dataclass(frozen=True)
class Estimate:
    """A share that was estimated without labels: its `value`, and a 90% interval.

    >>> share = head.drift(fresh_features).unfamiliar_share
    >>> share.low <= share.value <= share.high < 0.2
    True
    """

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


@dataclass(frozen=True)
class Drift:
    """What `drift` returns. It is true if the batch has moved.

    Attributes:
        drifted: Whether any signal moved.
        p_value: The least of `signals`.
        signals: Each signal's p-value, corrected for their number.
        moved: The names of the signals that moved.
        unfamiliar_share: The share of the batch that is of no known kind, flagged or not. None
            per token or pixel.
        accuracy: On the whole batch, with that share counted as wrong. None also where there are
            no classes, or no labelled rows to go by: `calibrate` with labels gives some. For a
            model's own answers, that share only widens the interval.

    >>> "latent" in head.drift(features + 3).moved
    True
    """

    drifted: bool
    p_value: float
    signals: dict[str, float]
    moved: list[str]
    unfamiliar_share: Estimate | None = None
    accuracy: Estimate | None = None

    def __bool__(self) -> bool:
        return self.drifted

    def __str__(self) -> str:
        verdict = f"Drift in: {', '.join(self.moved)}" if self.drifted else "No drift found"
        estimates = {"Unfamiliar": self.unfamiliar_share, "Accuracy": self.accuracy}
        lines = [f"{name}: about {x}" for name, x in estimates.items() if x is not None]
        return "\n".join([f"{verdict} (p = {self.p_value:.3g})", *lines])

    def to_records(self) -> list[dict[str, Any]]:
        """Gives one flat dict, to append to a log of batches.

        >>> head.drift(features + 3).to_records()[0]["drifted"]
        True
        """
        record: dict[str, Any] = {"drifted": self.drifted, "p_value": self.p_value}
        for name in ("unfamiliar_share", "accuracy"):
            for end, suffix in {"value": "", "low": "_low", "high": "_high"}.items():
                record[name + suffix] = getattr(getattr(self, name), end, None)
        return [record | {"moved": list(self.moved)}]

    def to_pandas(self) -> Any:
        """Gives that record as a data frame of one row.

        >>> len(head.drift(features).to_pandas())
        1
        """
        return require("pandas", "pandas").DataFrame(self.to_records())


def signal_columns(reading: Reading, sketching: Tensor) -> dict[str, Tensor]:
    """What `drift` needs of each item beside its outputs. `sketching` is a random projection."""
    sketch = reading.latent.to(sketching.dtype).nan_to_num(0, 0, 0) @ sketching
    return {"sketch": sketch} | {STATISTICS[name]: x for name, x in statistics_of(reading).items()}


def signals_of(family: Family, scores: Scores) -> Signals:
    """What `drift` compares: for each input, the mean over its items."""
    predictions = family.members(scores.value).unsqueeze(-1).flatten(1).float()
    columns = predictions.shape[-1]
    if columns > MAX_PREDICTION_COLUMNS:
        buckets = predictions.new_zeros(len(scores), MAX_PREDICTION_COLUMNS)
        predictions = buckets.index_add(-1, torch.arange(columns) % buckets.shape[-1], predictions)
    assert scores.sketch is not None
    assert scores.keys is not None
    own = {"evidence": scores.log_evidence[:, None], "predictions": predictions}
    own |= {"latent": scores.sketch} | statistics_of(scores)
    _, owners, counts = scores.owners.unique_consecutive(return_inverse=True, return_counts=True)
    own = {name: values.float().nan_to_num() for name, values in own.items() if values.shape[1]}
    blocks = {name: group_means(values, owners, len(counts)) for name, values in own.items()}
    last, groups = counts.cumsum(0) - 1, scores.groups
    return Signals(blocks, scores.keys[last], None if groups is None else groups[last])


def compare(reference: Signals, batch: Signals, level: float, is_fresh: bool = True) -> Drift:
    """Tests each signal. `is_fresh` says that the reference is of `calibrate`, and not of `fit`.

    A fit scores its held-out rows with less data than it ends with, and never beside their copies
    or their group. Unchanged traffic has more evidence than those, so then only less is drift.
    """
    signals = p_values(reference, batch, level, None if is_fresh else "evidence")
    moved = [name for name, p_value in signals.items() if p_value <= level]
    return Drift(bool(moved), min(signals.values()), signals, moved)
