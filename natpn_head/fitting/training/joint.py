"""Trains backbone and head together, and spares some rows for the density's calibration."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor

from natpn_head.basics.precision import full_products
from natpn_head.data.rows import Batch
from natpn_head.encoding.encoder import Backbone, Encoder
from natpn_head.encoding.unfreezing import Unfreezer, in_eval_mode
from natpn_head.evidence import Evidence
from natpn_head.families import Family
from natpn_head.fitting.context import Context, training_modes
from natpn_head.fitting.gathering.collect import Job, collect
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.recipes import recipe_for
from natpn_head.fitting.recipes.closed_form import ClosedForm
from natpn_head.fitting.splitting.folds import bundles_of, deal, keep_every_class
from natpn_head.fitting.training.epochs import EncodedRows, Trainer
from natpn_head.network import PosteriorNetwork

# Each of these two parts takes a tenth of the inputs, and no more than `MAX_PART_ROWS`.
CALIBRATION, VALIDATION = 0, 1
PARTS, MAX_PART_ROWS = 10, 1000


@contextmanager
def train_jointly(
    encoder: Encoder, job: Job, context: Context, blocks: int | None
) -> Iterator[tuple[PosteriorNetwork, Sample, Tensor]]:
    """Trains, then gives the head, a sample of the new latents, and the training inputs' hashes.

    If anything fails, inside the block too, the backbone gets its earlier weights back.
    """
    if not isinstance(encoder, Backbone):
        raise ValueError("NatPNHead has no backbone to train. Use attach(backbone) for that.")
    unfreezer = Unfreezer(encoder.adapter, encoder.unfreezer)
    weights = unfreezer.unfreeze(blocks)
    earlier = [weight.detach().to("cpu", copy=True) for weight in weights]
    try:
        if not weights:
            raise ValueError("This backbone has no weights to train; use train_backbone=False.")
        job.source.make_indexable()
        if job.source.labels is None:
            job.source.find_labels(None)
        # No dropout, and BatchNorm's statistics stay: latents are the same as at test time.
        with in_eval_mode(encoder.module), training_modes():
            rows = EncodedRows(encoder.adapter, job)
            parts = _split(job, rows.keys, context.random)
            before = collect(job, encoder.batches(job.source, job.run))
            recipe = recipe_for(context)(before, job.labels, context)
            with full_products(context.device):
                network = recipe.start_joint(parts[before.table.owners])
            del recipe  # and its rows on the device, where training needs the room
            network = job.run.team.from_first(network).to(context.device, context.dtype)
            refit = partial(_evidence_of, job, context, network.family)
            trainer = Trainer(encoder.adapter, weights, network, rows, job, context.settings, refit)
            is_trained_on = (parts != CALIBRATION) & (parts != VALIDATION)
            trainer.train(is_trained_on.nonzero()[:, 0], (parts == VALIDATION).nonzero()[:, 0])
            after = collect(job, encoder.batches(job.source, replace(job.run, cache_dir=None)))
        is_seen = parts != CALIBRATION
        table = replace(after.table, was_trained_on=is_seen[after.table.owners])
        yield network, replace(after, table=table), rows.keys[is_seen]
        trainer.discard_checkpoint()
    except BaseException:
        with torch.no_grad():
            for weight, saved in zip(weights, earlier, strict=True):
                weight.copy_(saved)
        raise
    finally:
        unfreezer.restore()
        for weight in weights:
            weight.grad = None


def _evidence_of(job: Job, context: Context, family: Family, batches: Iterator[Batch]) -> Evidence:
    """The default's evidence for these batches. It leaves the fit's random draws as they are."""
    sample = collect(replace(job, ids=None), batches)
    with full_products(context.device):
        return ClosedForm(sample, job.labels, replace(context)).following(family)


def _split(job: Job, keys: Tensor, random: Generator) -> Tensor:
    """Deals the inputs into parts. Parts 0 and 1 are set aside, for calibration and early stopping."""
    bundles = bundles_of([keys] if job.groups is None else [keys, job.groups])
    strata = job.run.layout.classes_of_inputs(job.labels, job.source.labels or [])
    dealt = deal(bundles, strata, max(PARTS, len(keys) // MAX_PART_ROWS), random)
    parts = keep_every_class(dealt, bundles, strata)
    if not all(part.any() for part in (parts == CALIBRATION, parts == VALIDATION, parts.abs() > 1)):
        raise ValueError(
            "There are too few distinct rows or groups to set some aside for early stopping and "
            "for calibration. Add rows, or use train_backbone=False."
        )
    return parts
