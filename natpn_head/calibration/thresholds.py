"""Held-out rows' scores, and the familiarity, decisions and conformal bounds that they give."""

import math
from typing import Any, Self, cast

import numpy as np
import scipy
import torch
from torch import Tensor

from natpn_head.basics.limits import share
from natpn_head.basics.notices import warn
from natpn_head.basics.part import Part
from natpn_head.calibration.drift import MAX_DRIFT_ROWS, signals_of
from natpn_head.calibration.error_bound import design_effect
from natpn_head.calibration.two_sample import Signals, design_effects
from natpn_head.data.rows import Outputs, Scores, at_most
from natpn_head.families.base import ClassFamily, Family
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


def alarms_allowed(false_alarm: float, rows: int, per_draw: float = 1.0) -> int:
    """The k for which a new row is among the k lowest with probability at most `false_alarm`.

    Where `per_draw` related rows are worth one independent draw, a new draw counts as that many
    rows, as in conformal risk control. That never takes k from 1 to 0.
    """
    plain, related = (math.floor(false_alarm * (rows + x) - x + 1 + 1e-9) for x in (1, per_draw))
    return max(related, min(plain, 1))


def rows_needed(false_alarm: float) -> int:
    return math.ceil(1 / false_alarm - 1e-9) - 1


class Calibration(Part):
    """The scores of held-out rows, and the thresholds that they set.

    `guaranteed` says that the rows were fresh ones given to `calibrate`, not those of a fit.

    Rows are ranked by their log evidence, plus an offset if their class is rare. `sharpening`
    multiplies a kept classifier's logits, so that its confidence is calibrated. `standard_error` is
    that of a prediction, on the family's open scale, for credible intervals. `precision` is what
    the backbone computed in when the thresholds were set. `design_effects` say, for each of drift's
    signals, how alike the rows of one group are. `per_draw` is how many items of one input, or of
    one group, are worth one independent draw. `part_floor` is the floor of the confidence for an
    answer's entities, words or boxes.
    """

    name = "calibration"
    evidence: Tensor  # (m,), ascending
    nonconformity: Tensor  # (labelled rows, *shape), ascending
    floors: Tensor  # for the evidence, the shift score and the confidence
    signals: Tensor  # (rows, sum of signal_widths)
    keys: Tensor | None  # (rows,): hashes of those rows' inputs
    class_offsets: Tensor | None  # (2, C): offsets of the log evidence, and log rarities
    standard_error: Tensor | None  # (*shape)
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
        class_offsets: Tensor | None = None,
        sharpening: float | None = None,
        standard_error: Tensor | None = None,
        outcomes: Tensor | None = None,
        precision: str | None = None,
        keys: Tensor | None = None,
        design_effects: list[tuple[str, float]] | None = None,
        per_draw: float = 1.0,
        part_floor: float = NO_CONFIDENCE_FLOOR,
    ) -> None:
        super().__init__()
        self.design_effects, self.per_draw, self.part_floor = design_effects, per_draw, part_floor
        self.false_alarm, self.max_error, self.guaranteed = false_alarm, max_error, guaranteed
        self.signal_widths, self.sharpening, self.precision = signal_widths, sharpening, precision
        self.keep(class_offsets=class_offsets, standard_error=standard_error, outcomes=outcomes)
        self.keep(evidence=evidence, nonconformity=nonconformity, floors=floors)
        self.keep(signals=signals, keys=keys)

    @classmethod
    def of(
        cls,
        family: Family,
        scores: Scores,
        false_alarm: float = DEFAULT_FALSE_ALARM,
        class_offsets: Tensor | None = None,
        guaranteed: bool = False,
    ) -> Self:
        """Sets thresholds on held-out scores. Only `guaranteed` ones allow for related items."""
        reference = Signals({}, torch.zeros(0, dtype=torch.long))
        if scores.sketch is not None:
            reference = signals_of(family, scores)
            reference = reference.take(at_most(len(reference), MAX_DRIFT_ROWS))
        blocks, effects = reference.blocks, design_effects(reference)
        rows = scores.take(at_most(len(scores), MAX_REFERENCE_ROWS))
        labelled, targets = rows.with_labels()
        misses = torch.zeros(0)
        if len(targets):
            misses = family.nonconformity(labelled.estimate, labelled.log_evidence, targets)
        evidence = _with_class_offsets(rows, class_offsets)
        scored = [(evidence, rows), (misses, labelled)] * guaranteed
        per_draw = max([1.0, *(_per_draw(*own) for own in scored if len(own[0]))])
        # Whole ranks are shared out, so that the two signals together keep the rate exactly.
        alarms = alarms_allowed(false_alarm, len(rows), per_draw)
        for_shift = 0 if rows.shift is None else round(SHIFT_SHARE * alarms)
        # Unreadable rows are flagged by their evidence, whatever is left for the shift signal.
        for_shift = min(for_shift, max(alarms - int((evidence < NO_EVIDENCE / 2).sum()) - 1, 0))
        lowest = _kth_lowest(evidence, alarms - for_shift), _kth_lowest(rows.shift, for_shift)
        return cls(
            evidence.sort().values,
            misses.to(rows.log_evidence.dtype).sort(0).values,
            rows.log_evidence.new_tensor([*lowest, NO_CONFIDENCE_FLOOR]),
            torch.cat(list(blocks.values()), 1) if blocks else torch.zeros(0),
            [(name, block.shape[1]) for name, block in blocks.items()],
            false_alarm,
            guaranteed=guaranteed,
            per_draw=per_draw,
            class_offsets=class_offsets,
            outcomes=_outcomes(family, labelled, targets),
            keys=reference.keys,
            design_effects=list(effects.items()) if effects else None,
        )

    @classmethod
    def joined(cls, members: list["Calibration"]) -> Self:
        """An approximate calibration for an ensemble, whose evidence is the sum of its members'.

        It assumes that all members rank inputs alike. Where they do not, false alarms are fewer.
        """
        rows, floors = min(len(m.evidence) for m in members), members[0].floors.cpu().clone()
        ranks = torch.arange(1, rows + 1)
        each = [m.evidence.cpu()[ranks * (len(m.evidence) + 1) // (rows + 1) - 1] for m in members]
        evidence, floors[2] = torch.stack(each).logsumexp(0), NO_CONFIDENCE_FLOOR
        if rank := int((each[0] <= floors[0]).sum()):
            floors[0] = evidence[rank - 1]
        first, nothing = members[0].on_cpu(), torch.zeros(0)
        own = cls(evidence, nothing, floors, nothing, [], first.false_alarm)
        return own.replace(class_offsets=first.class_offsets, standard_error=first.standard_error)

    def with_confidence_floor(self, floor: float) -> Self:
        """A copy that calls rows "ambiguous" if their confidence is at most `floor`."""
        return self.replace(floors=torch.cat([self.floors[:2], self.floors.new_tensor([floor])]))

    def of_parts(self) -> Self:
        """A copy that decides on an answer's entities, words or boxes, by their own floor."""
        return self.with_confidence_floor(self.part_floor)

    def has_confidence_floor(self) -> bool:
        return bool(self.floors.tolist()[2] > NO_CONFIDENCE_FLOOR)

    def familiarity(self, scores: Outputs) -> Tensor:
        """Each row's conformal p-value: its rank by evidence among the m held-out rows, over m + 1."""
        log_evidence = _with_class_offsets(scores, self.class_offsets)
        if torch.compiler.is_exporting():  # ONNX has no sorted search
            below = (self.evidence <= log_evidence[..., None]).sum(-1)
        else:
            below = torch.searchsorted(self.evidence, log_evidence.contiguous(), right=True)
        return (1 + below).to(log_evidence.dtype) / (len(self.evidence) + 1)

    def decide(self, scores: Outputs, confidence: Tensor | None) -> Tensor:
        """Each row's decision, as an index into `DECISIONS`."""
        given = (scores.log_evidence, scores.estimate, self.class_offsets, scores.shift, confidence)
        if torch.compiler.is_compiling() or not self.floors.is_cpu:
            return cast(Tensor, _decisions(torch.where, self.floors, *given))
        # For one input, NumPy takes a fifth of the time.
        arrays = (None if x is None else x.numpy(force=True) for x in (self.floors, *given))
        return torch.from_numpy(_decisions(np.where, *arrays))

    def accepts_all_from(self, log_evidence: float) -> bool:
        """Whether so much evidence is enough for any row that is not shifted."""
        least, _, confidence = self.floors.tolist()
        return bool(log_evidence >= least and confidence <= NO_CONFIDENCE_FLOOR)

    def conformal_bound(self, level: float) -> Tensor | None:
        """The nonconformity that `level` of new rows stay within; None to trust the posterior."""
        rows = len(self.nonconformity)
        if misses := alarms_allowed(1 - share("level", level), rows, self.per_draw):
            return self.nonconformity[max(rows - misses, 0)] if rows else None
        if rows:
            warn(
                f"Coverage of {level} takes {rows_needed(1 - level)} labelled calibration rows, and "
                f"there are {rows}, so this {'excludes nothing' if self.guaranteed else 'is unchecked'}"
                ". Calibrate on more rows, or lower the level."
            )
        return torch.tensor(math.inf) if rows and self.guaranteed else None

    def set_members(self, family: Family, scores: Outputs, level: float) -> Tensor:
        """A (..., C) mask of the labels in each set that holds the true one at this `level`."""
        if not isinstance(family, ClassFamily):
            raise ValueError("These targets have no classes; use interval(level).")
        bound = self.conformal_bound(level)
        own = (scores.estimate, scores.log_evidence)
        inside = family.label_scores(*own) <= (-math.inf if bound is None else bound)
        inside |= family.members(scores.value)
        if bound is None:
            rising, order = family.probs(*own).sort()
            inside |= torch.empty_like(inside).scatter_(-1, order, rising.cumsum(-1) > 1 - level)
        return family.completed(inside)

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
    """Rescales log probabilities by an inverse temperature, if there is one."""
    return estimate if factor is None else (factor * estimate).log_softmax(-1)


def _decisions(
    where: Any,
    floors: Any,
    log_evidence: Any,
    estimate: Any,
    offsets: Any,
    shift: Any,
    confidence: Any,
) -> Any:
    """`Calibration.decide` on tensors or on arrays, with the `where` of their library."""
    codes = ACCEPT if confidence is None else where(confidence <= floors[2], AMBIGUOUS, ACCEPT)
    codes = codes if shift is None else where(shift < floors[1], SHIFTED, codes)
    return where(_raised(log_evidence, estimate, offsets) < floors[0], UNFAMILIAR, codes)


def _raised(log_evidence: Any, estimate: Any, class_offsets: Any) -> Any:
    """The log evidence, raised for the rows that would be of a rare class."""
    if class_offsets is None:
        return log_evidence
    # The likeliest class if all were equally common, since a rare one is seldom the prediction.
    return log_evidence + class_offsets[0][(estimate + class_offsets[1]).argmax(-1)]


def _with_class_offsets(scores: Outputs, class_offsets: Tensor | None) -> Tensor:
    raised: Tensor = _raised(scores.log_evidence, scores.estimate, class_offsets)
    return raised.to(scores.log_evidence.dtype)


def _per_draw(values: Tensor, rows: Scores) -> float:
    """How many rows are worth one independent draw: the design effect of their values' ranks."""
    ranks = scipy.stats.rankdata(values.reshape(len(rows), -1).amax(1).numpy())
    return design_effect(ranks, rows.clusters().numpy())


def _outcomes(family: Family, rows: Scores, targets: Tensor) -> Tensor | None:
    """(rows, 2): some labelled rows' confidence, and 1 where they were right. None without classes."""
    some = at_most(len(rows), MAX_DRIFT_ROWS)
    rows = rows.take(some)
    confidence = family.confidence(rows.estimate, rows.log_evidence, rows.value)
    if confidence is None or not len(rows):
        return None
    return torch.stack([confidence, 1 - family.errors(rows.value, targets[some])], 1)


def _kth_lowest(values: Tensor | None, k: int) -> float:
    """The threshold under which a row is flagged: the k-th lowest of the held-out values."""
    # Unreadable rows are flagged even where there are too few rows to flag anything else.
    lowest = NO_EVIDENCE / 2
    if values is None or k == 0:
        return lowest
    floor = float(values.kthvalue(k).values)
    # All copies of a popular input must stay on one side, though rounding moves them a little.
    is_tied = int(((values - floor).abs() < ROUNDING).sum()) > 1
    return max(floor - 2 * ROUNDING * is_tied, lowest)
