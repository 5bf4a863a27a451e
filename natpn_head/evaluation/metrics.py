"""Metrics on arrays."""

import numpy as np
import scipy
from numpy.typing import ArrayLike

ECE_BINS = 15


def auroc(familiar: ArrayLike, unfamiliar: ArrayLike) -> float:
    """The chance that a familiar input scores above an unfamiliar one; ties count half."""
    high, low = np.asarray(familiar), np.asarray(unfamiliar)
    ranks = scipy.stats.rankdata(np.concatenate([high, low]))[: len(high)]
    return float((ranks.mean() - (len(high) + 1) / 2) / len(low))


def reliability(confidence: ArrayLike, right: ArrayLike, bins: int = ECE_BINS) -> np.ndarray:
    """(occupied bins, 3): mean confidence, accuracy and number of rows."""
    claimed = np.asarray(confidence, dtype=float)
    which = np.minimum(claimed * bins, bins - 1).astype(int)
    counts = np.bincount(which)
    sums = [np.bincount(which, values) for values in (claimed, np.asarray(right, dtype=float))]
    return np.stack([*(total / counts.clip(1) for total in sums), counts], 1)[counts > 0]


def ece(confidence: ArrayLike, right: ArrayLike) -> float:
    claimed, actual, counts = reliability(confidence, right).T
    return float(np.average(np.abs(claimed - actual), weights=counts))


def risks(trust: ArrayLike, errors: ArrayLike) -> np.ndarray:
    """The mean error among the 1, 2, … most trusted rows. Tied rows share their errors."""
    _, tie, counts = np.unique(-np.asarray(trust), return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(tie, np.asarray(errors, dtype=float)) / counts, counts)
    return np.asarray(ordered.cumsum() / np.arange(1, len(ordered) + 1))


def aurc(trust: ArrayLike, errors: ArrayLike) -> float:
    """The area under the risk-coverage curve."""
    return float(risks(trust, errors).mean())
