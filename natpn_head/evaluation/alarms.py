"""Metrics and examples for task="anomaly": the good inputs flagged, and the bad ones caught."""

import numpy as np
from PIL import Image
from torch import Tensor

from natpn_head.data.placements import Placement
from natpn_head.evaluation.assess import EXAMPLES, metric_name
from natpn_head.evaluation.comparison import Comparison
from natpn_head.evaluation.details import Details, Example
from natpn_head.evaluation.findings import Display, Findings
from natpn_head.evaluation.result import Evaluation
from natpn_head.evaluation.verdict import verdict_on_alarms
from natpn_head.review.traffic import Traffic

SHOWN_SIDE, MOST_LIKE_GOOD = 160, "Unfamiliar inputs that look most like good ones"
# Values of a map, and the red, green, blue and opacity that they get.
LEVELS, COLOURS = (0.75, 1.0, 1.4), ((255, 230, 0, 0), (255, 210, 0, 110), (230, 0, 0, 170))


def assess_alarms(
    good: Traffic,
    bad: Traffic | None,
    comparison: Comparison | None,
    display: Display,
    findings: Findings,
) -> Evaluation:
    """`assess` for a head without targets: only how often it flags each kind of input."""
    nothing, floor = np.zeros(0), float(good.calibration.floors[0])
    details = Details(nothing, nothing, good.scores.log_evidence.numpy(), floor, findings)
    flagged = float((~good.has_decision("accept")).double().mean())
    found = {"rows": len(good), "accepted": 1 - flagged, "false_alarms": flagged}
    details.examples["Least familiar good inputs"] = _examples(good, False, display)
    if bad is not None and comparison is not None:
        found["unfamiliar_rejected"] = float((~bad.has_decision("accept")).double().mean())
        found |= {metric_name(name): value for name, value in comparison.aurocs.items()}
        details.aurocs = comparison.aurocs
        details.unfamiliar_evidence = bad.scores.log_evidence.numpy()
        details.examples["Clearest unfamiliar inputs"] = _examples(bad, False, display)
        details.examples[MOST_LIKE_GOOD] = _examples(bad, True, display)
    verdict = verdict_on_alarms(found, details, good.calibration.false_alarm)
    return Evaluation(found, verdict, details)


def _examples(traffic: Traffic, most_familiar: bool, display: Display) -> list[Example]:
    """The least or the most familiar inputs, each picture also under its map."""
    scores = traffic.scores
    rows = scores.log_evidence.argsort(descending=most_familiar, stable=True)[:EXAMPLES].tolist()
    examples = []
    for row, shown in zip(rows, display(scores.owners[rows].tolist()), strict=True):
        overlay, maps, placements = None, scores.patch_map, traffic.inputs.placements
        if isinstance(shown, Image.Image) and maps is not None and placements is not None:
            shown = _shrunk(shown)
            overlay = overlay_of(shown, maps[row], placements[scores.owners[row]])
        examples.append(Example(row, shown, traffic.prediction[row].to_records()[0], overlay))
    return examples


def _shrunk(picture: Image.Image) -> Image.Image:
    small = picture.copy()
    small.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
    return small


def overlay_of(picture: Image.Image, patch_map: Tensor, packed_placement: Tensor) -> Image.Image:
    """The picture under its anomaly map, in yellow and red."""
    placement, grid = Placement.unpacked(packed_placement)
    values = placement._replace(height=picture.height, width=picture.width).drawn(patch_map[grid])
    channels = [np.interp(values.numpy(), LEVELS, own) for own in zip(*COLOURS, strict=True)]
    colours = Image.fromarray(np.stack(channels, -1).astype(np.uint8))
    return Image.alpha_composite(picture.convert("RGBA"), colours).convert("RGB")
