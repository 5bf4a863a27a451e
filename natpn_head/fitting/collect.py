"""One pass over the inputs, into a bounded sample."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from natpn_head.basics import limits
from natpn_head.basics.notices import listed
from natpn_head.data.rows import Reading, Table, at_most
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Batch, Pass
from natpn_head.encoding.targets import Targets
from natpn_head.families import Family, families_for
from natpn_head.fitting.patch_pool import PatchPool
from natpn_head.fitting.row_ids import RowIds
from natpn_head.fitting.sample import Sample, Sampler, merged
from natpn_head.labels import Labels

# Neighbouring pixels say nearly the same; more of one input's would only crowd the sample.
MAX_POSITIONS_PER_INPUT = 2048

Guess = Callable[[Reading], Tensor]


@dataclass(frozen=True)
class Job:
    """Checked training data. `groups` has one entry per input."""

    task: str
    source: Source
    labels: Labels
    has_labels: bool
    run: Pass
    groups: Tensor | None = None
    ids: RowIds | None = None

    def family(self) -> Family:
        return families_for(self.task)[0](self.labels.shape, len(self.labels.classes))


def collect(
    job: Job, batches: Iterable[Batch], earlier: Sample | None = None, guess: Guess | None = None
) -> Sample:
    """Without labels, a row's target is `guess` at it, or else the kept classifier's."""
    family = job.family()
    targets = Targets(job.labels, job.source) if job.has_labels else None
    own = Sampler(family.strata, None if earlier is None else earlier.is_embedding())
    pool = PatchPool()
    for batch in batches:
        assert batch.keys is not None
        reading = batch.reading
        own.device = reading.latent.device
        if targets is not None:
            values, wanted = targets.of(batch)
        else:
            guessed = guess(reading) if guess else family.own_value(cast(Tensor, reading.logits))
            values = job.labels.as_targets(guessed.cpu())
            everywhere = torch.ones(len(values), dtype=torch.bool)
            wanted = everywhere if reading.mask is None else reading.mask.cpu()
        table = _table(job, batch, values, wanted)
        _check(table, earlier)
        own.add(table, batch.keys)
        if reading.patches is not None:
            pool.add(reading.patches, table)
    if (ours := own.finish()) is not None:
        ours = replace(ours, patches=pool.finish())
    samples = [sample for sample in job.run.team.gather(ours) if sample is not None]
    if not any(len(sample.table) for sample in samples):
        raise ValueError("No labelled position is left once padding and truncation are removed.")
    sample = merged(samples) if len(samples) > 1 else samples[0]
    if job.ids is not None:
        sample = job.ids.named(sample, job.groups is not None)
    return sample if earlier is None else earlier.followed_by(sample)


def _table(job: Job, batch: Batch, values: Tensor, wanted: Tensor) -> Table:
    reading = replace(batch.reading, patches=None).map(
        lambda x: x.to("cpu", torch.float32 if x.is_floating_point() else None)
    )
    if reading.layers is not None:  # which halves the memory, and moves no score that matters
        reading = replace(reading, layers=reading.layers.bfloat16())
    chosen = wanted.nonzero()
    if reading.mask is not None:
        per_input = chosen.split(wanted.flatten(1).sum(1).tolist())
        chosen = torch.cat([x[at_most(len(x), MAX_POSITIONS_PER_INPUT)] for x in per_input])
    where, places = chosen.unbind(1), chosen[:, 0]
    owners = torch.tensor(batch.indices)[places]
    assert batch.keys is not None
    # Only readings of whole inputs have layers and statistics, and there `where` is the row.
    return Table(
        **replace(reading, mask=None).take(where).tensors(),
        targets=values[where],
        labelled=torch.full_like(places, job.has_labels, dtype=torch.bool),
        pinned=torch.zeros_like(places, dtype=torch.bool),
        keys=batch.keys[places],
        groups=batch.keys[places] if job.groups is None else job.groups[owners],
        owners=owners,
    )


def _check(table: Table, earlier: Sample | None) -> None:
    width = table.latent.shape[1]
    limits.check_width(width)
    if earlier is not None:
        limits.check_same_width(width, earlier.table.latent.shape[1])
    for values in (table.latent, table.logits, table.layers):
        if (
            values is not None
            and (bad := ~(values.flatten(1).norm(dim=1) < limits.MAX_FEATURE)).any()
        ):
            rows = table.owners[bad].unique().tolist()
            raise ValueError(
                f"The features of row{'s' * (len(rows) > 1)} {listed(rows)} are NaN, infinite or "
                f"beyond {limits.MAX_FEATURE:.0e}. Fix or drop those rows; if they come from a "
                "float16 backbone, run it in bfloat16 or float32."
            )
