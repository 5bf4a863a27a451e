"""The confidence above which the error rate is within a bound, by binomial tests.

The tests are exact for independent rows. Where rows come in clusters, such as one user's, the counts
are divided by the design effect of the errors, as in Korn and Graubard's interval for surveys.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy

RISK = 0.1  # the bound holds with 90% confidence
# Two fixed sequences of tests share that risk: (share of rows to start at, share of the risk).
# The late start has the power to go far; the early one rescues a model that is often wrong.
SEQUENCES = ((0.5, 0.8), (0.1, 0.2))


@dataclass(frozen=True)
class _Ranked:
    """Rows by falling confidence. Those with equal `clusters` belong together."""

    confidence: np.ndarray
    wrong: np.ndarray
    clusters: np.ndarray

    def design_effect(self, rows: int) -> float:
        """How many of the first `rows` rows are worth one independent row."""
        return design_effect(self.wrong[:rows], self.clusters[:rows])


def design_effect(values: np.ndarray, clusters: np.ndarray) -> float:
    """The factor, 1 or more, by which rows' likeness within clusters widens their mean's variance."""
    if not len(values):
        return 1.0
    clusters = np.unique(clusters, return_inverse=True)[1]
    # Where all values are equal, nothing shows how they cluster, so assume the worst.
    gaps = np.ones(len(values)) if values.min() == values.max() else values - values.mean()
    effect = np.square(np.bincount(clusters, gaps)).sum() / np.square(gaps).sum()
    return max(round(float(effect), 6), 1.0)


def confidence_floor(
    confidence: np.ndarray, wrong: np.ndarray, max_error: float, clusters: np.ndarray | None = None
) -> float:
    """The lowest confidence above which rows are wrong at most `max_error` of the time.

    Raises, with the best budget within reach, if no such threshold can be proved.
    """
    order = np.argsort(-confidence, kind="stable")
    clusters = order if clusters is None else clusters[order]
    ranked = _Ranked(confidence[order], wrong[order], clusters)
    accepted = _most_accepted(ranked, max_error)
    if accepted == 0:
        raise ValueError(_refusal(ranked, max_error))
    return float(ranked.confidence[accepted]) if accepted < len(confidence) else -1.0


def check_enough_inputs(inputs: int, max_error: float) -> None:
    """Raises if so few inputs could not prove the bound, however many items they have.

    The design effect shows only in the inputs at hand, and a rare one may be wrong throughout.
    """
    if inputs < (needed := rows_to_prove(max_error)):
        raise ValueError(
            f"max_error={max_error} needs at least {needed} labelled inputs, however many items "
            f"each has, and there are {inputs}. Add rows."
        )


def rows_to_prove(max_error: float, effect: float = 1.0) -> int:
    """The fewest rows that can prove the bound, which they do if none is wrong."""
    return math.ceil(effect * math.log(RISK) / math.log1p(-max_error))


def _most_accepted(ranked: _Ranked, max_error: float) -> int:
    """How many of the most confident rows can be accepted; each sequence stops at a failed test."""
    confidence, rows = ranked.confidence, len(ranked.confidence)
    if rows == 0:
        return 0
    errors, overall = np.concatenate([[0], ranked.wrong.cumsum()]), ranked.design_effect(rows)
    few = rows < 2 * rows_to_prove(max_error, overall)
    best = 0
    for start, share in ((0.0, 1.0),) if few else SEQUENCES:
        for size in _test_sizes(rows, max_error, RISK * share, start, overall):
            # A threshold cannot part tied rows, so all of them fall outside.
            kept = size if size == rows else int(np.searchsorted(-confidence, -confidence[size]))
            if kept == 0 and errors[size] == 0:
                continue  # accepts nothing, so it has nothing to prove
            effect = max(overall, ranked.design_effect(kept)) if errors[kept] else overall
            right, wrong = (kept - errors[kept]) / effect, errors[kept] / effect
            # The binomial distribution function, which this extends to fractional counts.
            if not right or scipy.special.betainc(right, wrong + 1, 1 - max_error) > RISK * share:
                break
            best = max(best, kept)
    return best


def _test_sizes(rows: int, max_error: float, risk: float, start: float, effect: float) -> list[int]:
    """The numbers of rows at which one more error becomes tolerable."""
    tolerated = np.arange(math.ceil(rows * max_error) + 1)
    sizes = np.ceil(
        effect * (scipy.stats.nbinom.isf(risk, tolerated + 1, max_error) + tolerated + 1)
    )
    inside = sizes[(sizes >= start * rows) & (sizes < rows)].astype(int)
    return [*inside[:: max(1, len(inside) // 200)].tolist(), rows]


def _refusal(ranked: _Ranked, max_error: float) -> str:
    """Why the bound cannot be proved, and the best one that can."""
    rows = len(ranked.wrong)
    needed = rows_to_prove(max_error, ranked.design_effect(rows))
    bounds = sorted({float(f"{b:.2g}") for b in np.geomspace(max_error, 0.95, 100)})
    within = next((b for b in bounds if _most_accepted(ranked, b)), None)
    reach = f"The best budget within reach is max_error={within}." if within else ""
    if rows < needed:
        related = " as related as these" * (needed > rows_to_prove(max_error))
        return (
            f"max_error={max_error} needs at least {needed} familiar labelled rows{related}, even "
            f"if none is wrong, and there are {rows}. Add rows. {reach}"
        ).strip()
    return (
        f"max_error={max_error} cannot be guaranteed: {ranked.wrong[: rows // 2].sum()} of the "
        f"{rows // 2} most confident rows are wrong. More rows or a better model would help. {reach}"
    ).strip()
