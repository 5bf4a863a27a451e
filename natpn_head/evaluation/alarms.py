"""Metrics and examples for task="anomaly": the good inputs flagged, and the bad ones caught."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from natpn_head.data.placements import Placement
from natpn_head.data.rows import Scores
from natpn_head.evaluation.assess import EXAMPLES, metric_name
from natpn_head.evaluation.comparison import Comparison
from natpn_head.evaluation.findings import Display, Findings
from natpn_head.evaluation.result import Details, Evaluation, Example
from natpn_head.evaluation.verdict import verdict_on_alarms
from natpn_head.prediction import Prediction

SHOWN_SIDE = 160
# Values of a map, and the red, green, blue and opacity that they get.
LEVELS, COLOURS = (0.75, 1.0, 1.4), ((255, 230, 0, 0), (255, 210, 0, 110), (230, 0, 0, 170))


def assess_alarms(
    predict: Callable[[Scores], Prediction],
    good: Scores,
    bad: Scores | None,
    comparison: Comparison | None,
    display: Display,
    findings: Findings,
) -> Evaluation:
    """`display` numbers the bad inputs after the good ones."""
    p, nothing = predict(good), np.zeros(0)
    floor = float(p._calibration.floors[0])
    details = Details(
        nothing, nothing, good.log_evidence.numpy(), floor, findings, has_targets=False
    )
    flagged = float(np.mean(np.array(p.decision) != "accept"))
    found = {"rows": len(good), "accepted": 1 - flagged, "false_alarms": flagged}
    details.examples["Least familiar good inputs"] = _examples(p, False, 0, display)
    if bad is not None and comparison is not None:
        theirs = predict(bad)
        found["unfamiliar_rejected"] = float(np.mean(np.array(theirs.decision) != "accept"))
        found |= {metric_name(name): value for name, value in comparison.aurocs.items()}
        details.aurocs, details.unfamiliar_evidence = comparison.aurocs, bad.log_evidence.numpy()
        details.examples["Clearest unfamiliar inputs"] = _examples(theirs, False, len(p), display)
        details.examples["Unfamiliar inputs that look most like good ones"] = _examples(
            theirs, True, len(p), display
        )
    return Evaluation(found, verdict_on_alarms(found, details, p._calibration.false_alarm), details)


def _examples(p: Prediction, most_familiar: bool, start: int, display: Display) -> list[Example]:
    rows = p.log_evidence.argsort(descending=most_familiar, stable=True)[:EXAMPLES].tolist()
    examples = []
    for row, shown in zip(rows, display([start + row for row in rows]), strict=True):
        one, overlay = p[row], None
        if isinstance(shown, Image.Image) and one._scores.patch_map is not None:
            shown = _shrunk(shown)
            overlay = _overlay(shown, one._scores.take(0))
        examples.append(Example(row, shown, one.to_records()[0], overlay))
    return examples


def _shrunk(picture: Image.Image) -> Image.Image:
    small = picture.copy()
    small.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
    return small


def _overlay(picture: Image.Image, scores: Scores) -> Image.Image:
    assert scores.placements is not None
    assert scores.patch_map is not None
    placement, grid = Placement.unpacked(scores.placements)
    values = placement._replace(height=picture.height, width=picture.width).drawn(
        scores.patch_map[grid]
    )
    channels = [np.interp(values.numpy(), LEVELS, own) for own in zip(*COLOURS, strict=True)]
    colours = Image.fromarray(np.stack(channels, -1).astype(np.uint8))
    return Image.alpha_composite(picture.convert("RGBA"), colours).convert("RGB")
