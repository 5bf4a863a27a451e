"""The confidence above which the error rate is within a bound, by exact binomial tests."""

import math

import numpy as np
from scipy import stats

RISK = 0.1  # the bound holds with 90% confidence
# Two fixed sequences of tests share that risk: (share of rows to start at, share of the risk).
# The late start has the power to go far; the early one rescues a model that is often wrong.
SEQUENCES = ((0.5, 0.8), (0.1, 0.2))


def confidence_floor(confidence: np.ndarray, wrong: np.ndarray, max_error: float) -> float:
    """Rows with a confidence above the result err at most `max_error` of the time."""
    order = np.argsort(-confidence, kind="stable")
    confidence, errors = confidence[order], np.concatenate([[0], wrong[order].cumsum()])
    accepted = _most_accepted(confidence, errors, max_error)
    if accepted == 0:
        raise ValueError(_refusal(confidence, errors, max_error))
    return float(confidence[accepted]) if accepted < len(confidence) else -1.0


def _rows_needed(max_error: float, risk: float = RISK) -> int:
    return math.ceil(math.log(risk) / math.log1p(-max_error))


def _most_accepted(confidence: np.ndarray, errors: np.ndarray, max_error: float) -> int:
    rows = len(confidence)
    if rows == 0:
        return 0
    few = rows < 2 * _rows_needed(max_error)
    best = 0
    for start, share in ((0.0, 1.0),) if few else SEQUENCES:
        for size in _test_sizes(rows, max_error, RISK * share, start):
            # A threshold cannot part tied rows, so all of them fall outside.
            kept = size if size == rows else int(np.searchsorted(-confidence, -confidence[size]))
            if kept == 0 and errors[size] == 0:
                continue  # accepts nothing, so it has nothing to prove
            if stats.binom.cdf(errors[kept], kept, max_error) > RISK * share:
                break
            best = max(best, kept)
    return best


def _test_sizes(rows: int, max_error: float, risk: float, start: float) -> list[int]:
    """The sizes at which one more error becomes tolerable; they do not depend on the labels."""
    tolerated = np.arange(math.ceil(rows * max_error) + 1)
    sizes = stats.nbinom.isf(risk, tolerated + 1, max_error) + tolerated + 1
    inside = sizes[(sizes >= start * rows) & (sizes < rows)].astype(int)
    return [*inside[:: max(1, len(inside) // 200)].tolist(), rows]


def _refusal(confidence: np.ndarray, errors: np.ndarray, max_error: float) -> str:
    rows, needed = len(confidence), _rows_needed(max_error)
    bounds = sorted({float(f"{b:.2g}") for b in np.geomspace(max_error, 0.95, 100)})
    within = next((b for b in bounds if _most_accepted(confidence, errors, b)), None)
    reach = f"The best budget within reach is max_error={within}." if within else ""
    if rows < needed:
        return (
            f"max_error={max_error} needs at least {needed} familiar labelled rows, even if none "
            f"is wrong, and there are {rows}. Add rows. {reach}"
        ).strip()
    return (
        f"max_error={max_error} cannot be guaranteed: {errors[rows // 2]} of the {rows // 2} most "
        f"confident rows are wrong. More rows or a better model would help. {reach}"
    ).strip()
