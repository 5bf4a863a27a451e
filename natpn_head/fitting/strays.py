"""Known strays: examples of what must be refused. They are remembered, but are never a class."""

from dataclasses import replace

import torch

from natpn_head.basics import limits
from natpn_head.data.rows import Strays, at_most
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.processes import ALONE
from natpn_head.fitting.sample import Sample

MAX_STRAYS = 2000


def with_strays(sample: Sample, encoder: Encoder, source: Source | None, run: Pass) -> Sample:
    """With these inputs among its strays. Any that were training rows are so no longer."""
    if source is None:
        return sample
    parts = []
    for batch in encoder.batches(source, replace(run, statistics=False, keyed=True, team=ALONE)):
        assert batch.keys is not None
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
    table = sample.table.take(~torch.isin(sample.table.keys, new.keys))
    if not len(table):
        raise ValueError("Every training input is also in unfamiliar. Pass other inputs there.")
    if sample.strays is not None:
        new = Strays.join([sample.strays.take(~torch.isin(sample.strays.keys, new.keys)), new])
    return replace(sample, table=table, strays=new.take(at_most(len(new), MAX_STRAYS)))
