"""What `evaluate` returns."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from natpn_head.basics.text_table import format_table
from natpn_head.evaluation.details import Details
from natpn_head.evaluation.report import write_report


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
        write_report(Path(path), self._metrics, self.verdict, self._details)
