"""Adds the classes' names, and inputs without labels, to a sample."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from natpn_head.basics import limits
from natpn_head.data.rows import Batch, ClassNames, Table, Unlabelled, at_most
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Encoder
from natpn_head.fitting.gathering.collect import Job, collect
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.labels import Label, Labels

MAX_UNLABELLED = 4096


def read_names(
    encoder: Encoder, words: list[tuple[Label, str]], labels: Labels, run: Pass
) -> ClassNames:
    """Runs the backbone on each label's words."""
    latent, scale = encoder.read_names([text for _, text in words], run)
    if not (latent.norm(dim=1) < limits.MAX_FEATURE).all():
        raise ValueError("The names' features are NaN or infinite. Run the backbone in float32.")
    return ClassNames(
        latent=latent,
        targets=labels.encode([label for label, _ in words]),
        scales=None if scale is None else latent.new_full((len(latent),), scale),
    )


def without_rows(names: ClassNames, classes: int) -> Sample:
    """A sample that has only names."""
    table = Table.empty(names.latent.shape[1])
    return Sample(table, classes, table.keys, names=names)


def with_names(sample: Sample, names: ClassNames) -> Sample:
    """The sample with these names, in place of any that their classes had."""
    limits.check_same_width(names.latent.shape[1], sample.table.latent.shape[1])
    if (old := sample.names) is not None:
        names = ClassNames.join([old.take(~torch.isin(old.targets, names.targets)), names])
    return replace(sample, names=names)


def with_unlabelled(sample: Sample, job: Job, batches: Iterable[Batch]) -> Sample:
    """The sample with these inputs among its unlabelled ones, of which it keeps a random share."""
    read = collect(job, batches, guess=lambda items: torch.zeros(len(items)))
    table = read.table
    limits.check_same_width(table.latent.shape[1], sample.table.latent.shape[1])
    rows = Unlabelled(
        latent=table.latent, keys=table.keys, groups=table.groups, ids=table.row_ids()
    )
    if sample.unlabelled is not None:
        is_repeated = torch.isin(sample.unlabelled.keys, rows.keys)
        rows = Unlabelled.join([sample.unlabelled.take(~is_repeated), rows])
    return replace(
        sample,
        unlabelled=rows.take(at_most(len(rows), MAX_UNLABELLED)),
        seen=torch.cat([sample.seen, read.seen]).unique(),
        next_id=max(sample.next_id, read.next_id),
    )
