"""Held-out rows' scores, and the familiarity, decisions and conformal bounds that they give."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from natpn_head.drift import signals_of
from natpn_head.families import Family
from natpn_head.network import NO_EVIDENCE
from natpn_head.part import Part
from natpn_head.rows import Scores

DECISIONS = ("accept", "unfamiliar", "ambiguous", "shifted")
ACCEPT, UNFAMILIAR, AMBIGUOUS, SHIFTED = range(4)
DEFAULT_FALSE_ALARM = 0.05
# The shift signal's part of the false-alarm budget. Shifts are gross, so it needs less.
SHIFT_SHARE = 0.3
# Keeps a saved head small. A random subset of exchangeable rows is still exchangeable.
MAX_REFERENCE_ROWS = 50_000
MAX_DRIFT_ROWS = 2000


def alarms_allowed(false_alarm: float, rows: int) -> int:
    """The k for which a new row is among the k lowest with probability at most `false_alarm`."""
    return math.floor(false_alarm * (rows + 1) + 1e-9)


def rows_needed(false_alarm: float) -> int:
    return math.ceil(1 / false_alarm - 1e-9) - 1


class Calibration(Part):
    """`guaranteed` says that the rows were fresh ones given to `calibrate`, not cross-fitted."""

    evidence: Tensor  # (m,), ascending
    nonconformity: Tensor  # (labelled rows, *shape), ascending
    floors: Tensor  # for the evidence, the shift score and the confidence
    signals: Tensor  # (rows, sum of signal_widths)

    def __init__(
        self,
        false_alarm: float = DEFAULT_FALSE_ALARM,
        max_error: float | None = None,
        guaranteed: bool = False,
        signal_widths: list[tuple[str, int]] | None = None,
    ) -> None:
        super().__init__()
        self.false_alarm, self.max_error, self.guaranteed = false_alarm, max_error, guaranteed
        self.signal_widths = signal_widths or []
        self.declare("evidence", "nonconformity", "floors", "signals")

    def settings(self) -> dict[str, Any]:
        names = ("false_alarm", "max_error", "guaranteed", "signal_widths")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def of(cls, family: Family, scores: Scores, false_alarm: float = DEFAULT_FALSE_ALARM) -> Self:
        signals = signals_of(family, scores) if scores.sketch is not None else {}
        calibration = cls(false_alarm, signal_widths=[(n, x.shape[1]) for n, x in signals.items()])
        if signals:
            joined = torch.cat(list(signals.values()), 1)
            calibration.signals = joined[at_most(len(joined), MAX_DRIFT_ROWS)]
        rows = scores.flat()
        rows = rows.take(at_most(len(rows), MAX_REFERENCE_ROWS))
        calibration.evidence = rows.log_evidence.sort().values
        labelled, targets = rows.with_labels()
        if len(targets):
            found = family.nonconformity(labelled.estimate, labelled.log_evidence, targets)
            calibration.nonconformity = found.to(rows.log_evidence.dtype).sort(0).values

        # Whole ranks are shared out, so that the two signals together keep the budget exactly.
        alarms = alarms_allowed(false_alarm, len(rows))
        for_shift = 0 if rows.shift is None else round(SHIFT_SHARE * alarms)
        floors = [
            _kth_lowest(rows.log_evidence, alarms - for_shift),
            _kth_lowest(rows.shift, for_shift),
            -1.0,
        ]
        calibration.floors = rows.log_evidence.new_tensor(floors)
        return calibration

    def familiarity(self, log_evidence: Tensor) -> Tensor:
        """(1 + held-out rows with no more evidence)/(m + 1)."""
        if torch.compiler.is_exporting():  # ONNX has no sorted search
            below = (self.evidence <= log_evidence[..., None]).sum(-1)
        else:
            below = torch.searchsorted(self.evidence, log_evidence.contiguous(), right=True)
        return (1 + below).to(log_evidence.dtype) / (len(self.evidence) + 1)

    def decide(self, scores: Scores, confidence: Tensor | None) -> Tensor:
        """Indices into `DECISIONS`."""
        codes = torch.full_like(scores.log_evidence, ACCEPT, dtype=torch.long)
        if confidence is not None:
            codes = torch.where(confidence <= self.floors[2], AMBIGUOUS, codes)
        if scores.shift is not None:
            codes = torch.where(scores.shift < self.floors[1], SHIFTED, codes)
        return torch.where(scores.log_evidence < self.floors[0], UNFAMILIAR, codes)

    def conformal_bound(self, level: float) -> Tensor | None:
        """The nonconformity that `level` of new rows stay within; None if the rows are too few."""
        rows = len(self.nonconformity)
        rank = rows + 1 - alarms_allowed(1 - level, rows)
        return self.nonconformity[max(rank, 1) - 1] if rank <= rows else None

    def reference_signals(self) -> dict[str, Tensor]:
        names, widths = zip(*self.signal_widths, strict=True)
        return dict(zip(names, self.signals.cpu().split(widths, 1), strict=True))


def at_most(rows: int, most: int) -> Tensor:
    """Indices of all rows, or of a fixed random subset, in order."""
    if rows <= most:
        return torch.arange(rows)
    return torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:most].sort().values


def _kth_lowest(values: Tensor | None, k: int) -> float:
    # Unreadable rows are flagged even where there are too few rows to flag anything else.
    lowest = NO_EVIDENCE / 2
    return lowest if values is None or k == 0 else max(float(values.kthvalue(k).values), lowest)
