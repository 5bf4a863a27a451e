"""From scored rows to metrics, and the details of the report."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_head.calibration import DECISIONS
from natpn_head.data.rows import Scores
from natpn_head.evaluation import metrics
from natpn_head.evaluation.comparison import OURS, Comparison
from natpn_head.evaluation.findings import Findings
from natpn_head.evaluation.result import Details, Evaluation, Example
from natpn_head.evaluation.verdict import verdict_of
from natpn_head.prediction import Prediction

LEVEL = 0.9
PLOTTED_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, LEVEL, 0.95)
EXAMPLES = 12


def assess(
    predict: Callable[[Scores], Prediction],
    scores: Scores,
    unfamiliar: Scores | None,
    comparison: Comparison | None,
    display: Callable[[list[int]], list[Any]],
    places: Tensor,
    findings: Findings,
) -> Evaluation:
    """`places` are where the scored inputs stood among those given."""
    rows, targets = scores.flat().with_labels()
    prediction = predict(rows)
    family, decisions = prediction._family, np.array(prediction.decision)
    errors = family.errors(rows.value, targets).reshape(len(rows), -1).double()
    details = Details(
        errors=errors.mean(1).numpy(),
        trust=(
            rows.log_evidence if prediction.confidence is None else prediction.confidence
        ).numpy(),
        evidence=rows.log_evidence.numpy(),
        evidence_floor=float(prediction._calibration.floors[0]),
        findings=findings,
        unit=family.error_unit,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # too few rows for a level shows in the coverage itself
        measure = _of_numbers if prediction.probs is None else _of_classes
        found = {"rows": len(rows), **measure(prediction, targets, errors, details)}
    found["log_loss"] = float(
        family.log_loss(prediction._scores.estimate, rows.log_evidence, targets).mean()
    )
    found["accepted"] = float((decisions == "accept").mean())
    found["false_alarms"] = float(np.isin(decisions, ("unfamiliar", "shifted")).mean())
    if prediction.confidence is not None and found["accepted"]:
        found["accepted_error"] = float(details.errors[decisions == "accept"].mean())
    if unfamiliar is not None:
        theirs = np.array(predict(unfamiliar.flat()).decision)
        found["unfamiliar_rejected"] = float((theirs != "accept").mean())
    if comparison is not None:
        found |= {metric_name(name): value for name, value in comparison.aurocs.items()}
        details.aurocs, details.hidden_classes = comparison.aurocs, comparison.hidden_classes
        details.evidence = comparison.familiar.numpy()
        details.unfamiliar_evidence = comparison.unfamiliar.numpy()
    owners = places if scores.mask is None else places[scores.mask.nonzero()[:, 0]]
    labelled = scores.flat().labelled
    details.examples = _examples(prediction, targets, details, owners[labelled], display)
    return Evaluation(
        found, verdict_of(found, details, prediction._calibration.false_alarm), details
    )


def metric_name(method: str) -> str:
    return "auroc" if method == OURS else "auroc_" + "_".join(re.findall(r"\w+", method.lower()))


def _of_classes(
    p: Prediction, targets: Tensor, errors: Tensor, details: Details
) -> dict[str, float]:
    assert p.probs is not None
    members, sets = p._family.members(targets), p._set_members(LEVEL)
    details.confidence, right = details.trust, 1 - details.errors
    decisions = np.array(p.decision)
    for label, rows in zip(p.classes or [], members.T.numpy(), strict=True):
        if rows.any():
            shares = {name: float((decisions[rows] == name).mean()) for name in DECISIONS}
            counted = {
                "label": label,
                "rows": int(rows.sum()),
                "accuracy": float(right[rows].mean()),
            }
            details.per_class.append(counted | shares)
    details.per_class.sort(key=lambda entry: entry["accept"])
    return {
        "accuracy": float(right.mean()),
        "ece": metrics.ece(details.confidence, right),
        "brier": float((p.probs - members.float()).square().sum(-1).mean()),
        "aurc": metrics.aurc(details.confidence, details.errors),
        "coverage_90": float((sets | ~members).all(-1).float().mean()),
        "set_size_90": float(sets.sum(-1).float().mean()),
    }


def _of_numbers(
    p: Prediction, targets: Tensor, errors: Tensor, details: Details
) -> dict[str, float]:
    intervals = {level: p.interval(level) for level in PLOTTED_LEVELS}
    details.coverage = {
        level: float(p._family.covers(*ends, targets).float().mean())
        for level, ends in intervals.items()
    }
    widths = p._family.width(*intervals[LEVEL]).reshape(len(targets), -1).mean(1)
    details.trust = -widths.numpy()
    if p._labels.is_vector:
        details.reaches = widths.numpy() / 2
    else:
        columns = (targets, p.value, *intervals[LEVEL])
        details.intervals = torch.stack(
            [x.double().reshape(len(x), -1)[:, 0] for x in columns], 1
        ).numpy()
    return {
        "rmse": float(errors.square().mean().sqrt()),
        "mae": float(errors.mean()),
        "coverage_90": details.coverage[LEVEL],
        "width_90": float(widths.mean()),
    }


def _examples(
    p: Prediction,
    targets: Tensor,
    details: Details,
    owners: Tensor,
    display: Callable[[list[int]], list[Any]],
) -> dict[str, list[Example]]:
    orders = {"Least familiar": p.log_evidence.numpy().argsort()}
    if details.confidence is None:
        orders["Most ambiguous"] = details.trust.argsort()
        orders["Largest errors"] = (-details.errors).argsort()
    else:
        unsure = details.confidence.argsort()
        orders["Most ambiguous"] = unsure[np.array(p.decision)[unsure] != "unfamiliar"]
        orders["Confidently wrong"] = unsure[details.errors[unsure] > 0][::-1]
    examples = {}
    for title, order in orders.items():
        chosen = order[:EXAMPLES].tolist()
        truths = p._labels.decode(targets[chosen])
        truths = truths.tolist() if isinstance(truths, Tensor) else truths
        rows = owners[chosen].tolist()
        records = p[chosen].to_records() if chosen else []
        examples[title] = [
            Example(row, shown, {"truth": truth, **record})
            for row, shown, truth, record in zip(rows, display(rows), truths, records, strict=True)
        ]
    return examples
