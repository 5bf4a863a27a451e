"""Known strays: examples of what must be refused. They are remembered, but are never a class."""

from dataclasses import replace

import torch
from torch import Tensor

from natpn_head.basics import limits
from natpn_head.data.ids import Id, packed
from natpn_head.data.rows import StrayNames, Strays, at_most, at_most_per_owner
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.processes import ALONE
from natpn_head.fitting.gathering.collect import stored
from natpn_head.fitting.gathering.sample import Sample

MAX_STRAYS = 2000


def with_strays(
    sample: Sample,
    encoder: Encoder,
    source: Source | None,
    run: Pass,
    ids: list[Id] | None = None,
    groups: Tensor | None = None,
) -> Sample:
    """The sample with these inputs' items among its strays, under their `ids` and `groups` if any.

    Training rows with the same inputs stop being training rows, and leave their ids and groups to
    the strays, so that `forget` still finds them.
    """
    if source is None:
        return sample
    parts, keys = [], torch.zeros(source.count(), dtype=torch.long)
    per_input = -(-MAX_STRAYS // max(len(keys), 1))
    for batch in encoder.batches(source, replace(run, statistics=False, keyed=True, team=ALONE)):
        assert batch.inputs.keys is not None
        keys[batch.inputs.indices], reading = batch.inputs.keys, stored(batch.items).reading()
        limits.check_same_width(reading.latent.shape[-1], sample.table.latent.shape[1])
        # Unreadable items are refused anyway.
        lengths = torch.stack([x.flatten(1).norm(dim=1) for x in reading.tensors().values()])
        rows = (lengths < limits.MAX_FEATURE).all(0).nonzero()[:, 0]
        rows = rows[at_most_per_owner(batch.items.owners[rows], per_input)]
        parts.append(Strays(**reading.tensors(), keys=batch.item_keys()).take(rows))
    if not sum(map(len, parts)):
        return sample
    new = Strays.join(parts)
    is_moved = torch.isin(sample.table.keys, new.keys)
    if is_moved.all() and sample.names is None:
        raise ValueError("Every training input is also in unfamiliar. Pass other inputs there.")
    moved = sample.table.take(is_moved)
    names = [] if sample.stray_names is None else [sample.stray_names]
    if len(moved):
        names.append(StrayNames(keys=moved.keys, ids=moved.row_ids(), groups=moved.groups))
    if ids is not None or groups is not None:
        own = packed([""] * len(keys) if ids is None else ids)
        names.append(StrayNames(keys=keys, ids=own, groups=keys if groups is None else groups))
    if sample.strays is not None:
        new = Strays.join([sample.strays.take(~torch.isin(sample.strays.keys, new.keys)), new])
    joined = StrayNames.join(names) if names else None
    sample = replace(sample, table=sample.table.take(~is_moved), strays=new, stray_names=joined)
    return sample.with_only_strays(at_most(len(new), MAX_STRAYS))
