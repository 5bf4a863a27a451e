"""The layout of task="anomaly": whole inputs without labels, and of a picture also its patches."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from natpn_head.adapter import Adapter, Encoded
from natpn_head.basics.notices import listed, warn
from natpn_head.data.placements import Placement
from natpn_head.data.rows import Batch, Inputs, Reading
from natpn_head.data.source import Source
from natpn_head.labels import Labels, as_rows
from natpn_head.labels.absent import NO_LABELS
from natpn_head.labels.base import is_missing
from natpn_head.layouts.whole import WholeInputs

# A picture of which the backbone sees a smaller share than this was cropped.
WHOLE_PICTURE = 0.97


class InspectedInputs(WholeInputs):
    """Every input is a good example. A picture's placement is kept, to draw its map of defects."""

    name = "inspected"
    reads_patches = True
    rank_advice = (
        'task="anomaly" judges whole inputs, so it takes neither pooling="none" nor features '
        "with positions. Pool them; for a map of a picture, attach the backbone as it is."
    )

    def check_inputs(self, adapter: Adapter, source: Source) -> None:
        if adapter.pooling == "none":
            raise ValueError(self.rank_advice)
        for item, _ in itertools.islice(source, 1):
            placement = adapter.placement_of(item, False)
            if placement is not None and (seen := placement.share_seen()) < WHOLE_PICTURE:
                warn(
                    f"This processor crops away {1 - seen:.0%} of a picture. A defect there cannot "
                    "be found, and the map is 0 there. Resize the whole picture, unless that is meant."
                )

    def notes_on(self, adapter: Adapter, item: Any) -> Placement | None:
        return adapter.placement_of(item, False)

    def split(self, reading: Reading, rows: Sequence[Encoded], inputs: Inputs) -> Batch:
        if reading.patches is not None:
            # Where the picture is not known, the patches stand for its pixels.
            height, width = reading.patches.shape[1:3]
            own = [(row.notes or Placement(height, width)).packed((height, width)) for row in rows]
            inputs = replace(inputs, placements=torch.stack(own))
        return super().split(reading, rows, inputs)

    def find_labels(
        self, source: Source, given: Any, known: Labels, learns: bool = True
    ) -> list[Any]:
        """Gives every input the label None. Several kinds of label may mean that some are bad."""
        if given is not None and len(as_rows(given)) != source.count():
            raise ValueError(NO_LABELS)
        found = source.find_labels(given) or []
        kinds = list({repr(x): x for x in found if not is_missing(x)}.values())
        if given is not None and (len(kinds) > 1 or any(np.ndim(x) for x in kinds)):
            raise ValueError(NO_LABELS)
        if len(kinds) > 1:
            warn(
                f'These inputs carry the labels {listed(kinds, 3)}, and task="anomaly" takes them '
                "all to be good. Leave out any bad ones."
            )
        source.labels = [None] * source.count()
        return source.labels
