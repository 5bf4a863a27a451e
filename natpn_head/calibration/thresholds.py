"""Held-out rows' scores, and the familiarity, decisions and conformal bounds that they give."""

import math
from typing import Self

import torch
from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.calibration.drift import MAX_DRIFT_ROWS, signals_of
from natpn_head.calibration.two_sample import Signals, design_effects
from natpn_head.data.rows import Scores, at_most
from natpn_head.families import Family
from natpn_head.network import NO_EVIDENCE

DECISIONS = ("accept", "unfamiliar", "ambiguous", "shifted")
ACCEPT, UNFAMILIAR, AMBIGUOUS, SHIFTED = range(4)
DEFAULT_FALSE_ALARM = 0.05
NO_CONFIDENCE_FLOOR = -1.0
# The shift signal's part of the false alarms. Shifts are gross, so it needs less.
SHIFT_SHARE = 0.3
# Keeps a saved head small. A random subset of exchangeable rows is still exchangeable.
MAX_REFERENCE_ROWS = 50_000
# How far the other inputs of its batch can move an input's score.
ROUNDING = 5e-4


def alarms_allowed(false_alarm: float, rows: int) -> int:
    """The k for which a new row is among the k lowest with probability at most `false_alarm`."""
    return math.floor(false_alarm * (rows + 1) + 1e-9)


def rows_needed(false_alarm: float) -> int:
    return math.ceil(1 / false_alarm - 1e-9) - 1


class Calibration(Part):
    """`guaranteed` says that the rows were fresh ones given to `calibrate`, not cross-fitted.

    Rows are ranked by their log evidence plus the allowance of their class, if that is rare.
    `sharpening` multiplies a kept classifier's logits, so that its confidence is calibrated.
    `doubt` is the deviation behind credible intervals, on the family's open scale.
    `precision` is what the backbone computed in when the thresholds were set.
    `design_effects` say, for each of drift's signals, how alike the rows of one group are.
    """

    name = "calibration"
    evidence: Tensor  # (m,), ascending
    nonconformity: Tensor  # (labelled rows, *shape), ascending
    floors: Tensor  # for the evidence, the shift score and the confidence
    signals: Tensor  # (rows, sum of signal_widths)
    keys: Tensor | None  # (rows,): hashes of those rows' inputs
    allowances: Tensor | None  # (2, C): allowances, and log rarities
    doubt: Tensor | None  # (*shape)
    outcomes: Tensor | None  # (labelled rows, 2): the confidence, and 1 where the class was right

    def __init__(
        self,
        evidence: Tensor,
        nonconformity: Tensor,
        floors: Tensor,
        signals: Tensor,
        signal_widths: list[tuple[str, int]],
        false_alarm: float,
        max_error: float | None = None,
        guaranteed: bool = False,
        allowances: Tensor | None = None,
        sharpening: float | None = None,
        doubt: Tensor | None = None,
        outcomes: Tensor | None = None,
        precision: str | None = None,
        keys: Tensor | None = None,
        design_effects: list[tuple[str, float]] | None = None,
    ) -> None:
        super().__init__()
        self.design_effects = design_effects
        self.false_alarm, self.max_error, self.guaranteed = false_alarm, max_error, guaranteed
        self.signal_widths, self.sharpening, self.precision = signal_widths, sharpening, precision
        self.keep(allowances=allowances, doubt=doubt, outcomes=outcomes, keys=keys)
        self.keep(evidence=evidence, nonconformity=nonconformity, floors=floors, signals=signals)

    @classmethod
    def of(
        cls,
        family: Family,
        scores: Scores,
        false_alarm: float = DEFAULT_FALSE_ALARM,
        allowances: Tensor | None = None,
    ) -> Self:
        reference = Signals({}, torch.zeros(0, dtype=torch.long))
        if scores.sketch is not None:
            reference = signals_of(family, scores).take(at_most(len(scores), MAX_DRIFT_ROWS))
        blocks, effects = reference.blocks, design_effects(reference)
        rows = scores.flat()
        rows = rows.take(at_most(len(rows), MAX_REFERENCE_ROWS))
        labelled, targets = rows.with_labels()
        misses = torch.zeros(0)
        if len(targets):
            misses = family.nonconformity(labelled.estimate, labelled.log_evidence, targets)
        evidence = _allowing(rows, allowances)
        # Whole ranks are shared out, so that the two signals together keep the rate exactly.
        alarms = alarms_allowed(false_alarm, len(rows))
        for_shift = 0 if rows.shift is None else round(SHIFT_SHARE * alarms)
        # Unreadable rows are flagged by their evidence, whatever is left for the shift signal.
        for_shift = min(for_shift, max(alarms - int((evidence < NO_EVIDENCE / 2).sum()) - 1, 0))
        lowest = (
            _kth_lowest(evidence, alarms - for_shift),
            _kth_lowest(rows.shift, for_shift),
        )
        return cls(
            evidence.sort().values,
            misses.to(rows.log_evidence.dtype).sort(0).values,
            rows.log_evidence.new_tensor([*lowest, NO_CONFIDENCE_FLOOR]),
            torch.cat(list(blocks.values()), 1) if blocks else torch.zeros(0),
            [(name, block.shape[1]) for name, block in blocks.items()],
            false_alarm,
            allowances=allowances,
            outcomes=_outcomes(family, labelled, targets),
            keys=reference.keys,
            design_effects=list(effects.items()) if effects else None,
        )

    @classmethod
    def joined(cls, members: list["Calibration"]) -> Self:
        """For added evidence, as if all members ranked inputs alike. If not, alarms are fewer."""
        rows, floors = min(len(m.evidence) for m in members), members[0].floors.cpu().clone()
        ranks = torch.arange(1, rows + 1)
        each = [m.evidence.cpu()[ranks * (len(m.evidence) + 1) // (rows + 1) - 1] for m in members]
        evidence, floors[2] = torch.stack(each).logsumexp(0), NO_CONFIDENCE_FLOOR
        if rank := int((each[0] <= floors[0]).sum()):
            floors[0] = evidence[rank - 1]
        return cls(
            evidence,
            torch.zeros(0),
            floors,
            torch.zeros(0),
            [],
            members[0].false_alarm,
            allowances=members[0].on_cpu().allowances,
            doubt=members[0].on_cpu().doubt,
        )

    def with_confidence_floor(self, floor: float) -> Self:
        """Calls rows of no more confidence than this "ambiguous"."""
        return self.replace(floors=torch.cat([self.floors[:2], self.floors.new_tensor([floor])]))

    def has_confidence_floor(self) -> bool:
        return bool(self.floors.tolist()[2] > NO_CONFIDENCE_FLOOR)

    def familiarity(self, scores: Scores) -> Tensor:
        """(1 + held-out rows with no more evidence)/(m + 1)."""
        log_evidence = _allowing(scores, self.allowances)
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
        return torch.where(_allowing(scores, self.allowances) < self.floors[0], UNFAMILIAR, codes)

    def conformal_bound(self, level: float) -> Tensor | None:
        """The nonconformity that `level` of new rows stay within; None if the rows are too few."""
        rows = len(self.nonconformity)
        rank = rows + 1 - alarms_allowed(1 - level, rows)
        return self.nonconformity[max(rank, 1) - 1] if rank <= rows else None

    def reference_signals(self) -> Signals:
        """The rows that `drift` compares a batch with."""
        names, widths = zip(*self.signal_widths, strict=True)
        blocks = dict(zip(names, self.signals.cpu().split(widths, 1), strict=True))
        # Formats 1 and 2 kept no hashes, but equal latents show the copies among these rows.
        keys = self.keys
        if keys is None:
            keys = blocks["latent"].unique(dim=0, return_inverse=True)[1]
        return Signals(blocks, keys.cpu(), None, dict(self.design_effects or []))


def sharpened(estimate: Tensor, factor: float | None) -> Tensor:
    """Log probabilities, at another temperature."""
    return estimate if factor is None else (factor * estimate).log_softmax(-1)


def _allowing(scores: Scores, allowances: Tensor | None) -> Tensor:
    if allowances is None:
        return scores.log_evidence
    # The likeliest class if all were equally common, since a rare one is seldom the prediction.
    likeliest = (scores.estimate + allowances[1]).argmax(-1)
    return scores.log_evidence + allowances[0][likeliest].to(scores.log_evidence.dtype)


def _outcomes(family: Family, rows: Scores, targets: Tensor) -> Tensor | None:
    some = at_most(len(rows), MAX_DRIFT_ROWS)
    rows = rows.take(some)
    confidence = family.confidence(family.probs(rows.estimate, rows.log_evidence))
    if confidence is None or not len(rows):
        return None
    return torch.stack([confidence, 1 - family.errors(rows.value, targets[some])], 1)


def _kth_lowest(values: Tensor | None, k: int) -> float:
    # Unreadable rows are flagged even where there are too few rows to flag anything else.
    lowest = NO_EVIDENCE / 2
    if values is None or k == 0:
        return lowest
    floor = float(values.kthvalue(k).values)
    # All copies of a popular input must stay on one side, though rounding moves them a little.
    is_tied = int(((values - floor).abs() < ROUNDING).sum()) > 1
    return max(floor - 2 * ROUNDING * is_tied, lowest)
