"""What the report draws and lists, beside the metrics."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from natpn_head.evaluation.findings import Findings


@dataclass(frozen=True)
class Example:
    """One input for the report: `shown` is its text, its picture or None."""

    row: int
    shown: Any
    facts: dict[str, Any]
    # The picture under its anomaly map.
    overlay: Any = None


@dataclass
class Details:
    """What the report draws. Arrays have one entry per labelled item, so none for good examples."""

    errors: np.ndarray
    trust: np.ndarray
    evidence: np.ndarray
    evidence_floor: float
    findings: Findings
    confidence: np.ndarray | None = None
    unfamiliar_evidence: np.ndarray | None = None
    aurocs: dict[str, float] = field(default_factory=dict)
    hidden_classes: int = 0
    per_class: list[dict[str, Any]] = field(default_factory=list)
    examples: dict[str, list[Example]] = field(default_factory=dict)
    coverage: dict[float, float] = field(default_factory=dict)
    # (rows, 4) of the first output: target, prediction, low and high.
    intervals: np.ndarray | None = None
    # For a target that is one vector, in their place: how far each 90% interval reaches.
    reaches: np.ndarray | None = None
    # Of errors and widths, where it is not the targets' own.
    unit: str | None = None
    # For a model's own answers: its own log odds, and the same details of their parts.
    own_trust: np.ndarray | None = None
    parts: "Details | None" = None
