"""Known strays: examples of what must be refused. They are remembered, but are never a class."""

from dataclasses import replace

import torch
from torch import Tensor

from natpn_head.basics import limits
from natpn_head.data.ids import Id, packed
from natpn_head.data.rows import StrayNames, Strays, at_most
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.processes import ALONE
from natpn_head.fitting.sample import Sample

MAX_STRAYS = 2000


def with_strays(
    sample: Sample,
    encoder: Encoder,
    source: Source | None,
    run: Pass,
    ids: list[Id] | None = None,
    groups: Tensor | None = None,
) -> Sample:
    """The sample with these inputs among its strays, under their `ids` and `groups` if any.

    Training rows with the same inputs stop being training rows, and leave their ids and groups to
    the strays, so that `forget` still finds them.
    """
    if source is None:
        return sample
    parts, keys = [], torch.zeros(source.count(), dtype=torch.long)
    for batch in encoder.batches(source, replace(run, statistics=False, keyed=True, team=ALONE)):
        assert batch.keys is not None
        keys[batch.indices] = batch.keys
        reading = replace(batch.reading, patches=None).map(
            lambda tensor: tensor.to("cpu", torch.float32)
        )
        limits.check_same_width(reading.latent.shape[-1], sample.table.latent.shape[1])
        # Unreadable inputs are refused anyway.
        lengths = torch.stack([x.flatten(1).norm(dim=1) for x in reading.tensors().values()])
        readable = (lengths < limits.MAX_FEATURE).all(0)
        parts.append(Strays(**reading.tensors(), keys=batch.keys).take(readable))
    if not sum(map(len, parts)):
        return sample
    new = Strays.join(parts)
    is_moved = torch.isin(sample.table.keys, new.keys)
    if is_moved.all():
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
    sample = replace(
        sample,
        table=sample.table.take(~is_moved),
        strays=new,
        stray_names=StrayNames.join(names) if names else None,
    )
    return sample.with_only_strays(at_most(len(new), MAX_STRAYS))
