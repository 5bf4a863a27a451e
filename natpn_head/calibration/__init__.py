"""From scores to decisions with guarantees: thresholds, conformal bounds, errors and drift."""

from natpn_head.calibration.thresholds import (
    DECISIONS,
    DEFAULT_FALSE_ALARM,
    Calibration,
    rows_needed,
    sharpened,
)

__all__ = ["DECISIONS", "DEFAULT_FALSE_ALARM", "Calibration", "rows_needed", "sharpened"]
