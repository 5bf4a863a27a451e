"""Metrics and examples for task="answers": our confidence beside the model's own probability."""

from dataclasses import replace
from typing import Any

import numpy as np

from natpn_head.evaluation import metrics
from natpn_head.evaluation.assess import EXAMPLES, add_detection
from natpn_head.evaluation.comparison import Comparison
from natpn_head.evaluation.details import Details, Example
from natpn_head.evaluation.findings import Display, Findings
from natpn_head.evaluation.result import Evaluation
from natpn_head.evaluation.verdict import verdict_on_answers
from natpn_head.prediction import Prediction
from natpn_head.review.traffic import Traffic


def assess_answers(
    familiar: Traffic,
    unfamiliar: Traffic | None,
    comparison: Comparison | None,
    display: Display,
    findings: Findings,
) -> Evaluation:
    """`assess` for a model's own answers, as wholes and then item by item."""
    p, calibration = familiar.prediction, familiar.calibration
    found, details = _measured(familiar, findings)
    found["false_alarms"] = float(np.isin(p.decision, ("unfamiliar", "shifted")).mean())
    if len(parts := familiar.scores.parts().with_labels()[0]):
        of_parts = replace(familiar, scores=parts, calibration=calibration.of_parts())
        own, details.parts = _measured(of_parts, findings)
        found |= {f"item_{name}": value for name, value in own.items()}
    add_detection(found, details, unfamiliar, comparison)
    unsure = details.trust.argsort()
    orders = {"Least familiar": details.evidence.argsort(), "Most doubtful": unsure}
    orders["Confidently wrong"] = unsure[details.errors[unsure] > 0][::-1]
    for title, order in orders.items():
        rows = order[:EXAMPLES].tolist()
        owners = familiar.scores.owners[rows].tolist()
        facts = [_facts(p[row], not details.errors[row]) for row in rows]
        details.examples[title] = list(map(Example, owners, display(owners), facts))
    return Evaluation(found, verdict_on_answers(found, details, calibration.false_alarm), details)


def _measured(traffic: Traffic, findings: Findings) -> tuple[dict[str, float], Details]:
    """The metrics of judged answers, or of their parts, and what the report draws of them."""
    rows, p = traffic.scores, traffic.prediction
    assert rows.targets is not None
    assert rows.own_log_odds is not None
    assert p.confidence is not None
    right, confidence, own = (
        x.numpy() for x in (rows.targets, p.confidence, rows.own_log_odds[:, 0])
    )
    floor, is_accepted = (
        float(traffic.calibration.floors[0]),
        traffic.has_decision("accept").numpy(),
    )
    details = Details(1.0 * ~right, confidence, rows.log_evidence.numpy(), floor, findings)
    details.confidence, details.own_trust = confidence, own
    found = {"rows": len(rows), "accuracy": float(right.mean())}
    found["ece"] = metrics.ece(confidence, right)
    for ending, trust in {"": confidence, "_own": own}.items():
        found[f"aurc{ending}"] = metrics.aurc(trust, details.errors)
        if right.any() and not right.all():
            found[f"auroc_errors{ending}"] = metrics.auroc(trust[right], trust[~right])
    found["accepted"] = float(np.mean(is_accepted))
    if found["accepted"]:
        found["accepted_error"] = float(details.errors[is_accepted].mean())
    return found, details


def _facts(one: Prediction, is_right: bool) -> dict[str, Any]:
    """An answer's record for the report. `pieces` are its items, each with whether it is doubtful."""
    record = one.to_records()[0]
    pieces = [
        (_named(item["value"]), item["confidence"] < 0.5 or item["decision"] == "ambiguous")
        for item in record.get("items", [])
    ]
    return record | {"truth": "right" if is_right else "wrong", "pieces": pieces}


def _named(item: Any) -> str:
    """A word as it is, an entity with its type, and a box by its label."""
    if isinstance(item, str):
        return item
    return f"[{item['word']}: {item['entity_group']}]" if "word" in item else f"[{item['label']}]"
