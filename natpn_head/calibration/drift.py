"""Has a batch moved from the calibration rows? A permutation test for each signal."""

import math
from dataclasses import dataclass, replace

import torch
from scipy import stats
from torch import Tensor

from natpn_head.data.rows import STATISTICS, Reading, Scores, mean_over_positions, statistics_of
from natpn_head.families.base import Family

MAX_DRIFT_ROWS, MAX_PREDICTION_COLUMNS, SKETCH_WIDTH = 2000, 64, 32
MIN_PERMUTATIONS, MAX_PERMUTATIONS = 1999, 199_999
# Added to the correlations of ranks, so that no noise direction dominates.
RIDGE = 0.05


@dataclass(frozen=True)
class Drift:
    """What `drift` returns. It is true if the batch has moved.

    Attributes:
        drifted: Whether any signal moved.
        p_value: The least of `signals`.
        signals: Each signal's p-value, corrected for their number.
        moved: The names of the signals that moved.

    >>> "latent" in head.drift(features + 3).moved
    True
    """

    drifted: bool
    p_value: float
    signals: dict[str, float]
    moved: list[str]

    def __bool__(self) -> bool:
        return self.drifted

    def __str__(self) -> str:
        verdict = f"Drift in: {', '.join(self.moved)}" if self.drifted else "No drift found"
        return f"{verdict} (p = {self.p_value:.3g})"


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
