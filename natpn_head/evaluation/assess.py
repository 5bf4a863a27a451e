"""From scored rows to metrics, and the details of the report."""

import re
import warnings
from dataclasses import replace

import numpy as np
from torch import Tensor

from natpn_head.calibration import DECISIONS
from natpn_head.evaluation import metrics
from natpn_head.evaluation.comparison import OURS, Comparison
from natpn_head.evaluation.details import Details, Example
from natpn_head.evaluation.findings import Display, Findings
from natpn_head.evaluation.result import Evaluation
from natpn_head.evaluation.verdict import verdict_of
from natpn_head.labels import Grades
from natpn_head.review.traffic import Traffic, plain_values

LEVEL = 0.9
PLOTTED_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, LEVEL, 0.95)
EXAMPLES = 12


def assess(
    familiar: Traffic,
    unfamiliar: Traffic | None,
    comparison: Comparison | None,
    display: Display,
    findings: Findings,
) -> Evaluation:
    """The metrics of the labelled items. `display` gives the texts or pictures of inputs."""
    rows, targets = familiar.scores.with_labels()
    traffic = replace(familiar, scores=rows)
    prediction, family = traffic.prediction, traffic.family
    decisions = np.array(prediction.decision)
    errors = family.errors(rows.value, targets).reshape(len(rows), -1).double()
    evidence, floor = rows.log_evidence.numpy(), float(traffic.calibration.floors[0])
    trust = evidence if prediction.confidence is None else prediction.confidence.numpy()
    details = Details(errors.mean(1).numpy(), trust, evidence, floor, findings)
    details.unit = family.error_unit
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # too few rows for a level shows in the coverage itself
        measure = _of_numbers if prediction.probs is None else _of_classes
        found = {"rows": len(rows), **measure(traffic, targets, errors, details)}
    found["log_loss"] = float(family.log_loss(rows.estimate, rows.log_evidence, targets).mean())
    found["accepted"] = float((decisions == "accept").mean())
    found["false_alarms"] = float(np.isin(decisions, ("unfamiliar", "shifted")).mean())
    if prediction.confidence is not None and found["accepted"]:
        found["accepted_error"] = float(details.errors[decisions == "accept"].mean())
    add_detection(found, details, unfamiliar, comparison)
    details.examples = _examples(traffic, targets, details, display)
    return Evaluation(found, verdict_of(found, details, traffic.calibration.false_alarm), details)


def add_detection(
    found: dict[str, float],
    details: Details,
    unfamiliar: Traffic | None,
    comparison: Comparison | None,
) -> None:
    """Adds how well unfamiliar inputs are caught to the metrics and the details, if that is known."""
    if unfamiliar is not None:
        found["unfamiliar_rejected"] = float((~unfamiliar.has_decision("accept")).double().mean())
    if comparison is not None:
        found |= {metric_name(name): value for name, value in comparison.aurocs.items()}
        details.aurocs, details.hidden_classes = comparison.aurocs, comparison.hidden_classes
        details.evidence = comparison.familiar.numpy()
        details.unfamiliar_evidence = comparison.unfamiliar.numpy()


def metric_name(method: str) -> str:
    return "auroc" if method == OURS else "auroc_" + "_".join(re.findall(r"\w+", method.lower()))


def _of_classes(
    traffic: Traffic, targets: Tensor, errors: Tensor, details: Details
) -> dict[str, float]:
    """The metrics of predicted labels. It also fills in each class's row of the report."""
    p, family = traffic.prediction, traffic.family
    assert p.probs is not None
    members = family.members(targets)
    sets = traffic.calibration.set_members(family, traffic.scores, LEVEL)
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
        **_of_grades(traffic, targets),
        "ece": metrics.ece(details.confidence, right),
        "brier": float((p.probs - members.float()).square().sum(-1).mean()),
        "aurc": metrics.aurc(details.confidence, details.errors),
        "coverage_90": float((sets | ~members).all(-1).float().mean()),
        "set_size_90": float(sets.sum(-1).float().mean()),
    }


def _of_grades(traffic: Traffic, targets: Tensor) -> dict[str, float]:
    """The mean absolute error, and Cohen's kappa with quadratic weights; nothing without an order."""
    if not isinstance(traffic.labels, Grades):
        return {}
    sizes = np.array(traffic.labels.sizes())
    truth, said = sizes[targets.numpy()], sizes[traffic.scores.value.numpy()]
    found = {"mae": float(np.abs(said - truth).mean())}
    if by_chance := truth.var() + said.var() + (truth.mean() - said.mean()) ** 2:
        found["weighted_kappa"] = float(1 - np.square(said - truth).mean() / by_chance)
    return found


def _of_numbers(
    traffic: Traffic, targets: Tensor, errors: Tensor, details: Details
) -> dict[str, float]:
    """The metrics of predicted numbers. It also fills in the report's intervals."""
    p = traffic.prediction
    intervals = {level: p.interval(level) for level in PLOTTED_LEVELS}
    details.coverage = {
        level: float(traffic.family.covers(*ends, targets).float().mean())
        for level, ends in intervals.items()
    }
    widths = traffic.family.width(*intervals[LEVEL]).reshape(len(targets), -1).mean(1)
    details.trust = -widths.numpy()
    if traffic.labels.is_vector:
        details.reaches = widths.numpy() / 2
    else:
        columns = (targets, p.value, *intervals[LEVEL])
        details.intervals = np.stack([x.double().reshape(len(x), -1)[:, 0] for x in columns], 1)
    return {
        "rmse": float(errors.square().mean().sqrt()),
        "mae": float(errors.mean()),
        "coverage_90": details.coverage[LEVEL],
        "width_90": float(widths.mean()),
    }


def _examples(
    traffic: Traffic, targets: Tensor, details: Details, display: Display
) -> dict[str, list[Example]]:
    """The items that the report lists, under each title."""
    p, owners = traffic.prediction, traffic.scores.owners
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
        truths = plain_values(traffic.labels, targets[chosen])
        rows = owners[chosen].tolist()
        records = p[chosen].to_records() if chosen else []
        facts = [{"truth": truth, **own} for truth, own in zip(truths, records, strict=True)]
        examples[title] = list(map(Example, rows, display(rows), facts))
    return examples
