"""The state of a head under review, in words for someone who does not write code."""

from collections import defaultdict
from typing import Any

from natpn_head.calibration.drift import Drift
from natpn_head.desk.desk import Desk
from natpn_head.desk.labelling import Labelling
from natpn_head.desk.log import HOUR, SKIP

MEGABYTE, HOURS_SHOWN = 2**20, 48


def guarantees_in_words(guarantees: dict[str, float | None] | None) -> list[str]:
    if guarantees is None:
        return ["No guarantee is in force. The thresholds are estimates from the training rows."]
    said = [
        f"At most {guarantees['false_alarm']:.1%} of ordinary inputs are refused as unfamiliar."
    ]
    if (error := guarantees["max_error"]) is not None:
        said.append(f"At most {error:.1%} of the accepted ones are wrong, with 90% confidence.")
    return [*said, "This holds for inputs of the known classes, while traffic stays as it was."]


def sample_in_words(desk: Desk, labelling: Labelling) -> str:
    """How far the uniform sample has been labelled."""
    marks, lacking = [entry.mark for entry in desk.log.sample()], labelling.labels_lacking()
    said = f"{len(marks) - marks.count(SKIP):,} inputs of the random sample are labelled. "
    said += (
        f"At least {lacking:,} more are needed to give the next version its guarantees."
        if lacking
        else "Apply will calibrate on them. A few hundred give steadier thresholds."
    )
    if skipped := marks.count(SKIP):
        said += f" The guarantees say nothing of inputs like the {skipped:,} that were skipped."
    return said


def log_in_words(desk: Desk) -> str:
    caps = desk.intake.caps
    return (
        f"The log holds {desk.log.count():,} inputs. It keeps at most {caps.rows:,} and "
        f"{caps.size // MEGABYTE:,} MB, for {caps.days:g} days. The random sample takes "
        f"{desk.intake.sample_share:.1%} of all inputs."
    )


def drift_in_words(drift: Drift, inputs: int) -> list[str]:
    how = "differ from" if drift.drifted else "look like"
    said = [f"The latest {inputs:,} inputs {how} those that set the thresholds."]
    if drift.unfamiliar_share is not None:
        said.append(f"About {drift.unfamiliar_share} of them are of no known kind.")
    if drift.accuracy is not None:
        said.append(f"About {drift.accuracy} are answered rightly, refused ones included.")
    return said


def decisions_over_time(desk: Desk) -> list[dict[str, Any]]:
    """The count of each decision: by the hour, or past two days by the day in UTC."""
    rows = desk.log.decisions()
    hours = 24 if rows and rows[-1][0] - rows[0][0] > HOURS_SHOWN else 1
    periods: dict[int, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for hour, decision, count in rows:
        periods[hour // hours * hours * HOUR][decision] += count
    return [{"time": start, "hours": hours, "counts": counts} for start, counts in periods.items()]
