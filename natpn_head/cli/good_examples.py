"""Data for `--task anomaly`, whose labels only say whether an input is good."""

import itertools
from pathlib import Path
from typing import Any

from natpn_head.basics.notices import listed, warn
from natpn_head.cli.cells import folded, is_blank
from natpn_head.cli.data import Data, cell_of
from natpn_head.cli.sheets import JUNK, Sheet

# What inspection data sets call the folder, or the label, of their good examples.
GOOD = ("good", "ok", "normal")


class GoodExamples(Data):
    what_to_type = '"good"'

    def labelled(self, task: str, known: list[Any], required: bool) -> tuple[list[Any], None]:
        good, other = self._good_and_other()
        if other:
            raise ValueError(
                f"{self.name} also holds {len(other):,} inputs whose label is not good. Give "
                "only the good ones, such as their sub-folder."
            )
        return good, None

    def for_report(self, task: str, known: list[Any]) -> tuple[list[Any], None, list[Any]]:
        good, other = self._good_and_other()
        return good, None, other

    def _good_and_other(self) -> tuple[list[Any], list[Any]]:
        """The inputs that are labelled good, and the rest. Without such a label, all are good."""
        records, inputs = self._rows
        names = self._records.class_names(self._label)
        cells = [cell_of(record, self._label) for record in records]
        cells = [dict(enumerate(names)).get(x, x) for x in cells] if names else cells
        labels = [None if is_blank(cell) else folded(str(cell)) for cell in cells]
        if self._records.is_folder:  # as in Images/Normal and Images/Anomaly
            folders = [{*map(folded, Path(record.place).parent.parts)} for record in records]
            words = {*GOOD} - set.intersection(*folders)
            if any(deeper := [min(own & words, default=None) for own in folders]):
                labels = [word or label for word, label in zip(deeper, labels, strict=True)]
        kinds = sorted({label for label in labels if label is not None})
        if not {*kinds} & {*GOOD}:
            if len(kinds) > 1:
                warn(f"{self.name} has the labels {listed(kinds)}, and all are taken to be good.")
            return inputs, []
        is_good = [label in (None, *GOOD) for label in labels]
        others = [item for item, good in zip(inputs, is_good, strict=True) if not good]
        return list(itertools.compress(inputs, is_good)), others


class GoodSheet(Sheet, GoodExamples):
    def corrections(self, task: str, known: list[Any]) -> dict[Any, Any]:
        """No corrections. Raises at any label but a good one, which would teach that a defect is good."""
        for record in self.marked(None):
            if folded(str(cell := cell_of(record, self._label))) not in GOOD:
                raise ValueError(
                    f'{record.place} has the label {cell!r}, but this head has no classes. Type "good" '
                    f'or "{JUNK}", or nothing.'
                )
        return {}
