"""The metrics in plain words, losses included."""

import math

from natpn_head.evaluation.comparison import OURS
from natpn_head.evaluation.details import Details

# Differences of AUROC within this are noise on a few thousand rows.
LEVEL_WITHIN = 0.005
STRONG_AUROC, WEAK_AUROC = 0.9, 0.7


def verdict_of(found: dict[str, float], details: Details, false_alarm: float) -> str:
    return " ".join(
        [_quality(found, details.unit), _alarms(found, false_alarm), _detection(details)]
    )


def verdict_on_alarms(found: dict[str, float], details: Details, false_alarm: float) -> str:
    said = f"The head was given {found['rows']:,} good inputs. {_alarms(found, false_alarm)}"
    if "unfamiliar_rejected" not in found:
        return f"{said} To measure what it catches, give some bad inputs as unfamiliar."
    caught = f"It catches {found['unfamiliar_rejected']:.1%} of the unfamiliar inputs."
    return f"{said} {caught} {_detection(details)}"


def verdict_on_answers(found: dict[str, float], details: Details, false_alarm: float) -> str:
    said = [_answers(found, "", "answers"), _alarms(found, false_alarm)]
    said += [_answers(found, "item_", "items")] if details.parts else []
    return " ".join([*said, _detection(details)] if details.aurocs else said)


def _answers(found: dict[str, float], prefix: str, what: str) -> str:
    """How often the answers, or their items, are right, and how well the wrong ones are found."""
    own = {name.removeprefix(prefix): x for name, x in found.items() if name.startswith(prefix)}
    among = f", of which {own['accepted_error']:.1%} are wrong" if own["accepted"] else ""
    said = (
        f"The model is right on {own['accuracy']:.1%} of {own['rows']:,} {what}. The head accepts "
        f"{own['accepted']:.1%}{among}."
    )
    if "auroc_errors" not in own:
        return said
    return (
        f"{said} It tells right {what} from wrong ones with an AUROC of "
        f"{100 * own['auroc_errors']:.1f}, against {100 * own['auroc_errors_own']:.1f} for the "
        "model's own probability."
    )


def _quality(found: dict[str, float], unit: str | None) -> str:
    if unit is not None:
        return (
            f"On {found['rows']:,} rows the mean error is {found['mae']:.3g} {unit}. The 90% "
            f"intervals reach {found['width_90'] / 2:.3g} {unit} from the prediction on average, "
            f"and cover {found['coverage_90']:.1%} of the targets."
        )
    if "accuracy" not in found:
        return (
            f"On {found['rows']:,} rows the RMSE is {found['rmse']:.4g}, and the 90% intervals "
            f"cover {found['coverage_90']:.1%} of the targets."
        )
    among = f", and wrong on {found['accepted_error']:.1%} of those" if found["accepted"] else ""
    off = f", and is off by {found['mae']:.2f} on average" if "mae" in found else ""
    return (
        f"The head is right on {found['accuracy']:.1%} of {found['rows']:,} rows{off}. It is sure enough "
        f"to accept {found['accepted']:.1%}{among}."
    )


def _alarms(found: dict[str, float], allowed: float) -> str:
    said = f"It calls {found['false_alarms']:.1%} of them unfamiliar or shifted"
    noise = 3 * math.sqrt(allowed * (1 - allowed) / found["rows"])
    if found["false_alarms"] > 1.2 * allowed + noise:
        return f"{said}, well over the budget of {allowed:.1%}: calibrate on rows like these."
    return f"{said}, against a budget of {allowed:.1%}."


def _detection(details: Details) -> str:
    if not details.aurocs:
        return (
            "Detection of unfamiliar inputs was not measured: that takes some such inputs, or at "
            "least three classes so that some can be hidden."
        )
    ours, hidden = details.aurocs[OURS], details.hidden_classes
    what = f"hidden classes ({hidden} at a time)" if hidden else "the unfamiliar inputs"
    how = "well" if ours >= STRONG_AUROC else "partly" if ours >= WEAK_AUROC else "poorly"
    said = f"Its evidence tells {what} from familiar ones {how}, with an AUROC of {100 * ours:.1f}."
    baselines = {name: value for name, value in details.aurocs.items() if name != OURS}
    if not baselines:
        return said
    name = max(baselines, key=lambda method: baselines[method])
    best = f"{100 * baselines[name]:.1f}"
    if baselines[name] > ours + LEVEL_WITHIN:
        return f"{said} A free baseline wins here: {name} scores {best}."
    if baselines[name] < ours - LEVEL_WITHIN:
        return f"{said} That is ahead of the best free baseline, {name} at {best}."
    return f"{said} That is level with the best free baseline, {name} at {best}."
