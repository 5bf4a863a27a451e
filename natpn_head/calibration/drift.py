"""Has a batch moved from the calibration rows? A permutation test for each signal."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from natpn_head.basics.notices import require
from natpn_head.data.rows import STATISTICS, Reading, Scores, mean_over_positions, statistics_of
from natpn_head.families.base import Family

MAX_DRIFT_ROWS, MAX_PREDICTION_COLUMNS, SKETCH_WIDTH = 2000, 64, 32
MIN_PERMUTATIONS, MAX_PERMUTATIONS = 1999, 199_999
# Added to the correlations of ranks, so that no noise direction dominates.
RIDGE = 0.05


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
            no classes, or no labelled rows to go by: `calibrate` with labels gives some.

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


def with_signals(scores: Scores, reading: Reading, sketching: Tensor) -> Scores:
    """Adds what `drift` compares, one row per input. `sketching` projects the latent at random."""
    latent = reading.latent.to(sketching.dtype).nan_to_num(0, 0, 0)
    if reading.mask is not None:
        latent = mean_over_positions(latent, reading.mask)
    statistics = {field: getattr(reading, field) for field in STATISTICS.values()}
    return replace(scores, sketch=latent @ sketching, **statistics)


def signals_of(family: Family, scores: Scores) -> dict[str, Tensor]:
    """Named (inputs, width) blocks."""
    predictions = family.members(scores.value).reshape(*scores.log_evidence.shape, -1).double()
    columns = predictions.shape[-1]
    if columns > MAX_PREDICTION_COLUMNS:
        buckets = predictions.new_zeros(*predictions.shape[:-1], MAX_PREDICTION_COLUMNS)
        predictions = buckets.index_add(-1, torch.arange(columns) % buckets.shape[-1], predictions)
    own = {"evidence": scores.log_evidence[..., None], "predictions": predictions}
    if not family.labels.has_targets:
        del own["predictions"]
    if scores.mask is not None:
        own = {name: mean_over_positions(values, scores.mask) for name, values in own.items()}
    assert scores.sketch is not None
    signals = own | {"latent": scores.sketch} | statistics_of(scores)
    return {name: values.float().nan_to_num() for name, values in signals.items()}


def compare(reference: dict[str, Tensor], batch: dict[str, Tensor], level: float) -> Drift:
    permutations = max(MIN_PERMUTATIONS, math.ceil(10 * len(reference) / level))
    if permutations > MAX_PERMUTATIONS:
        least = 10 * len(reference) / MAX_PERMUTATIONS
        raise ValueError(f"level={level} is finer than the test resolves; use {least:.1g} or more.")
    blocks = [_whitened_ranks(torch.cat([batch[name], reference[name]])) for name in reference]
    pooled, widths = torch.cat(blocks, 1), [block.shape[1] for block in blocks]
    size = len(batch["evidence"])

    def distances(sums: Tensor) -> Tensor:
        return torch.stack([block.square().sum(-1) for block in sums.split(widths, -1)], -1)

    observed = distances(pooled[:size].sum(0))
    generator = torch.Generator().manual_seed(0)
    reached = torch.ones(len(blocks), dtype=torch.float64)
    for chunk in torch.arange(permutations).split(1000):
        draws = torch.rand(len(chunk), len(pooled), generator=generator, dtype=pooled.dtype)
        chosen = torch.zeros_like(draws).scatter_(1, draws.topk(size, sorted=False).indices, 1.0)
        reached += (distances(chosen @ pooled) >= observed * (1 - 1e-4)).sum(0)
    corrected = (len(blocks) * reached / (permutations + 1)).clamp(max=1)
    signals = dict(zip(reference, corrected.tolist(), strict=True))
    moved = [name for name, p_value in signals.items() if p_value <= level]
    return Drift(bool(moved), min(signals.values()), signals, moved)


def _whitened_ranks(values: Tensor) -> Tensor:
    """Computed on both samples together, so that shuffling rows between them stays exact."""
    ranks = torch.from_numpy(stats.rankdata(values.numpy(), axis=0))
    centred = ranks - ranks.mean(0)
    standard = centred / centred.square().mean(0).sqrt().clamp(min=1e-9)
    variances, axes = torch.linalg.eigh(standard.T @ standard / len(standard))
    whitened: Tensor = standard @ (axes / (variances + RIDGE).sqrt())
    return whitened.float()
