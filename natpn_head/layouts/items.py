"""Takes arranged outputs apart again, into one row per item."""

from dataclasses import replace

import torch

from natpn_head.data.answers import packed_answers, unpacked_answers
from natpn_head.data.rows import Arranged, Scores


def items_of(rows: Arranged) -> Arranged:
    """The parts of answers, the real positions of a padded prediction, or else the rows themselves."""
    owners = torch.arange(len(rows))
    if rows.mask is not None:
        places = rows.mask.nonzero()
        own = {name: x[rows.mask] for name, x in rows.outputs().items()}
        owners, locations = places[:, 0], places[:, 1:]
        return Arranged(**own, truncated=rows.truncated[owners], owners=owners, locations=locations)
    answers = [] if rows.answers is None else unpacked_answers(rows.answers)
    if all(answer.parts is None for answer in answers):
        return rows if rows.owners is not None else replace(rows, owners=owners)
    parts = Scores(**rows.outputs(), owners=owners).parts()
    packed = packed_answers([part for answer in answers for part in answer.parts or []])
    own, truncated = parts.outputs() | {"answers": packed}, rows.truncated[parts.owners]
    return Arranged(**own, truncated=truncated, owners=parts.owners)
