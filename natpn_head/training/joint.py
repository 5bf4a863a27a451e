"""Trains backbone and head together, then fits the density with rows that training never saw."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from natpn_head.adapter import Adapter
from natpn_head.config import HeadConfig
from natpn_head.families import families_for
from natpn_head.fitted import FittedHead
from natpn_head.inputs.reading import read_batches
from natpn_head.network import PosteriorNetwork
from natpn_head.training.collect import Job, collect
from natpn_head.training.epochs import EncodedRows, Trainer
from natpn_head.training.folds import Folds, bundles_of, deal, keep_every_class
from natpn_head.training.paper import start_network
from natpn_head.training.recipe import fit_head, new_families, refit_density, repeatable
from natpn_head.training.sample import Sample
from natpn_head.training.unfreezing import Thaw, in_eval_mode

# Each of these two parts takes a tenth of the inputs, and no more than `MAX_PART_ROWS`.
CALIBRATION, VALIDATION = 0, 1
PARTS, MAX_PART_ROWS = 10, 1000
# The starting head is sure of its own rows. At this temperature all of them still give a gradient.
SOFTENING = 4.0


@contextmanager
def train_jointly(
    adapter: Adapter, job: Job, config: HeadConfig, blocks: int | None
) -> Iterator[tuple[FittedHead, Sample]]:
    """If anything fails, inside the block too, the backbone gets its earlier weights back."""
    thaw = Thaw(adapter)
    weights = thaw.open(blocks)
    earlier = [weight.detach().to("cpu", copy=True) for weight in weights]
    try:
        if not weights:
            raise ValueError("This backbone has no weights to train; use train_backbone=False.")
        # No dropout, and BatchNorm's statistics stay: latents are the same as at test time.
        with in_eval_mode(adapter.backbone), repeatable(config.seed):
            result = _train(adapter, weights, job, config)
        yield result
    except BaseException:
        with torch.no_grad():
            for weight, saved in zip(weights, earlier, strict=True):
                weight.copy_(saved)
        raise
    finally:
        thaw.close()
        for weight in weights:
            weight.grad = None


def _train(
    adapter: Adapter, weights: list[nn.Parameter], job: Job, config: HeadConfig
) -> tuple[FittedHead, Sample]:
    job.source.make_indexable()
    if job.source.labels is None:
        job.source.find_labels(None)
    rows = EncodedRows(adapter, job)
    parts = _split(job, rows.keys)
    before = collect(job, read_batches(adapter, job.source, job.run, config))
    network = _starting_network(before, parts[before.table.owners], job, config)
    device, dtype = adapter.placement()
    network.to(device, torch.promote_types(dtype, torch.float32))

    trainer = Trainer(adapter, weights, network, rows, job, config)
    is_trained_on = (parts != CALIBRATION) & (parts != VALIDATION)
    trainer.train(is_trained_on.nonzero()[:, 0], (parts == VALIDATION).nonzero()[:, 0])

    job = replace(job, pinned=parts != CALIBRATION, run=replace(job.run, cache_dir=None))
    after = collect(job, read_batches(adapter, job.source, job.run, config))
    if config.recipe == "paper":
        head = refit_density(network, after, job.labels, config, refit_spread=True)
    else:
        head = fit_head(after, job.labels, job.task, config)
    trainer.discard_checkpoint()
    return head, after


def _split(job: Job, keys: Tensor) -> Tensor:
    bundles = bundles_of([keys] if job.groups is None else [keys, job.groups])
    strata = torch.zeros_like(bundles)
    if job.family().partitions_rows and not job.labels.per_position:
        strata = job.labels.encode(job.source.labels or [])
    parts = keep_every_class(
        deal(bundles, strata, max(PARTS, len(keys) // MAX_PART_ROWS)), bundles, strata
    )
    if not all(part.any() for part in (parts == CALIBRATION, parts == VALIDATION, parts.abs() > 1)):
        raise ValueError(
            "There are too few distinct rows or groups to set some aside for early stopping and "
            "for calibration. Add rows, or use train_backbone=False."
        )
    return parts


def _starting_network(
    sample: Sample, parts: Tensor, job: Job, config: HeadConfig
) -> PosteriorNetwork:
    """A head that already fits the frozen latents, so that early gradients do not wreck them."""
    trained_on = replace(sample, table=sample.table.take((parts < 0) | (parts > VALIDATION)))
    frozen = HeadConfig(seed=config.seed, count_family=config.count_family)
    if config.recipe == "default":
        network = fit_head(trained_on, job.labels, job.task, config).network
        if network.family.tempered and sample.table.logits is None:
            network.family.log_spread += math.log(SOFTENING)
        return network
    if len(families_for(job.task, config.count_family)) > 1:
        chosen = fit_head(trained_on, job.labels, job.task, frozen).network.family.name
        config = replace(config, count_family=chosen)
    (family,) = new_families(job.task, job.labels, trained_on, config)
    return start_network(family, sample, Folds(parts, 1), config)
