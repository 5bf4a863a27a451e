"""One pass over the inputs, into a bounded sample."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from natpn_head.basics import limits
from natpn_head.basics.notices import listed
from natpn_head.data.rows import Batch, Items, Reading, Table, at_most_per_owner
from natpn_head.data.source import Source
from natpn_head.encoding.batches import Pass
from natpn_head.families import Family, families_for
from natpn_head.fitting.gathering.parts import PartPool
from natpn_head.fitting.gathering.patch_pool import PatchPool
from natpn_head.fitting.gathering.row_ids import RowIds
from natpn_head.fitting.gathering.sample import Sample, Sampler, merged
from natpn_head.labels import Labels

# Neighbouring pixels say nearly the same; more of one input's would only crowd the sample.
MAX_ITEMS_PER_INPUT = 2048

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
    """Gathers the batches' labelled items into a sample, after the rows of an `earlier` one.

    Without labels, an item's target is the `guess` at it, or else the backbone's own prediction.
    """
    family = job.family()
    targets = job.run.layout.targets(job.labels, job.source) if job.has_labels else None
    own = Sampler(family.strata, None if earlier is None else earlier.is_embedding())
    pool, parts = PatchPool(), PartPool()
    for batch in batches:
        assert batch.inputs.keys is not None
        items = batch.items
        own.device = items.latent.device
        if targets is not None:
            values, wanted, *of_parts = targets(batch)
            for verdicts in of_parts:
                parts.add(items, verdicts, batch.item_keys())
        else:
            guessed = guess(items) if guess else family.own_prediction(items)
            values, wanted = job.labels.as_targets(guessed.cpu()), items.owners >= 0
        table = _table(job, batch, values, wanted.nonzero()[:, 0])
        _check(table, earlier)
        own.add(table, batch.inputs.keys)
        if items.patches is not None:
            pool.add(items.patches, table)
    if (ours := own.finish()) is not None:
        ours = replace(ours, patches=pool.finish(), parts=parts.finish())
    samples = [sample for sample in job.run.team.gather(ours) if sample is not None]
    if not any(len(sample.table) for sample in samples):
        raise ValueError("No labelled position is left once padding and truncation are removed.")
    sample = merged(samples) if len(samples) > 1 else samples[0]
    if job.ids is not None:
        sample = job.ids.named(sample, job.groups is not None)
    return sample if earlier is None else earlier.followed_by(sample)


def _table(job: Job, batch: Batch, targets: Tensor, wanted: Tensor) -> Table:
    """The batch's items at the indices `wanted`, as training rows."""
    wanted = wanted[at_most_per_owner(batch.items.owners[wanted], MAX_ITEMS_PER_INPUT)]
    items = stored(batch.items).take(wanted)
    # This halves the memory, and moves no score that matters.
    halved = {name: x.bfloat16() for name, x in items.tensors().items() if name.endswith("layers")}
    items = Items.of(items.tensors() | halved)
    owners, keys = batch.inputs.indices[items.owners], batch.item_keys()[wanted]
    return Table(
        **replace(items, owners=owners).tensors(),
        targets=targets[wanted],
        labelled=torch.full_like(owners, job.has_labels, dtype=torch.bool),
        was_trained_on=torch.zeros_like(owners, dtype=torch.bool),
        keys=keys,
        groups=keys if job.groups is None else job.groups[owners],
    )


def stored(items: Items) -> Items:
    """Items as a sample holds them: on the CPU, in float32, and without patches, parts or texts."""
    if items.answer_layers is not None and items.own_scores is not None:
        layers, scores = items.answer_layers[:, :1].clone(), items.own_scores[:, :1]
        items = replace(items, answers=None, answer_layers=layers, own_scores=scores)
    return replace(items, patches=None).map(
        lambda x: x.to("cpu", torch.float32 if x.is_floating_point() else None)
    )


def _check(table: Table, earlier: Sample | None) -> None:
    """Raises if the latents are too wide, of another width than the earlier rows', or not finite."""
    width = table.latent.shape[1]
    limits.check_width(width)
    if earlier is not None:
        limits.check_same_width(width, earlier.table.latent.shape[1])
    read = (table.latent, table.logits, table.layers, table.answer_layers, table.own_scores)
    for values in (x for x in read if x is not None):
        if (bad := ~(values.flatten(1).norm(dim=1) < limits.MAX_FEATURE)).any():
            rows = table.owners[bad].unique().tolist()
            raise ValueError(
                f"The features of row{'s' * (len(rows) > 1)} {listed(rows)} are NaN, infinite or "
                f"beyond {limits.MAX_FEATURE:.0e}. Fix or drop those rows; if they come from a "
                "float16 backbone, run it in bfloat16 or float32."
            )
