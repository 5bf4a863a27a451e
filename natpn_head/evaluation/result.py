"""What `evaluate` returns."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from natpn_head.basics.text_table import format_table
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
    """What the report draws. Arrays have one entry per labelled row."""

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
    # Without them, there are no `errors` and no `trust`.
    has_targets: bool = True


class Evaluation(Mapping[str, float]):
    """What `evaluate` returns: metrics by name. It prints as a table under its `verdict`.

    >>> head.evaluate(fresh_features, labels)["accuracy"]
    1.0
    """

    def __init__(self, metrics: dict[str, float], verdict: str, details: Details) -> None:
        self._metrics, self.verdict, self._details = metrics, verdict, details

    def __getitem__(self, name: str) -> float:
        return self._metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)

    def __repr__(self) -> str:
        return f"{self.verdict}\n\n{format_table(['metric', 'value'], list(self.items()))}"

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the report, as one self-contained page.

        Args:
            path: The file.

        >>> head.evaluate(fresh_features, labels).save_html("report.html")
        """
        from natpn_head.evaluation.report import write_report

        write_report(Path(path), self._metrics, self.verdict, self._details)
