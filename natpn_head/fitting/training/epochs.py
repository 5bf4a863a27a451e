"""The loop of joint training. Several processes take the same steps as one would."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import tqdm

from natpn_head.adapter import Adapter, Encoded
from natpn_head.basics.settings import Settings
from natpn_head.data.rows import Batch, Reading
from natpn_head.encoding.batches import (
    Pending,
    digest,
    encode_rows,
    key_of,
    raw_bytes,
    similar_rows,
)
from natpn_head.encoding.cache import identity_of
from natpn_head.encoding.reading import read_pending
from natpn_head.evidence import Evidence
from natpn_head.families import Family
from natpn_head.families.devices import targets_on
from natpn_head.fitting.estimating.decoder import tempered_loss
from natpn_head.fitting.gathering.collect import Job
from natpn_head.fitting.recipes import RECIPES
from natpn_head.fitting.training.optimizer import Optimizer
from natpn_head.network import PosteriorNetwork

# (backbone learning rate, epochs, patience). A large backbone is taken to be pretrained.
LARGE_FROM = 1_000_000
LARGE, SMALL = (5e-5, 4, 2), (1e-3, 100, 20)
# A few weights inside a large backbone, as with LoRA.
FEW_OF_LARGE = (5e-4, 6, 2)
WARM_UP_SHARE = 0.06
BATCHES_SORTED_TOGETHER = 8
MAX_KEPT_NUMBERS = 2**26
SECONDS_BETWEEN_CHECKPOINTS = 300
# The default's evidence is fitted anew so often in a training, each time on so many inputs.
MOST_REFITS, REFIT_INPUTS = 8, 1000
# While the latent is trained, so many times the prior's evidence are added to each row's. The prior
# blurs a number more than it does a class.
ADDED_FOR_CLASSES, ADDED_FOR_NUMBERS = 30.0, 1000.0


def held_up(family: Family, log_evidence: Tensor) -> Tensor:
    """The evidence with a little added, for a density that lags behind the latent.

    Else a row that has moved since the density was fitted would get the prior, and no gradient.
    """
    added = ADDED_FOR_CLASSES if family.tempered else ADDED_FOR_NUMBERS
    floor: Any = family.log_prior_evidence + math.log(added)
    return torch.add(functional.softplus(log_evidence - floor), floor)


class EncodedRows:
    """The inputs, preprocessed once where they are small and on demand otherwise."""

    def __init__(self, adapter: Adapter, job: Job) -> None:
        self._adapter, self._job = adapter, job
        self._kept: dict[int, Encoded] = {}
        keys, sizes, total = [], [], 0
        for chunk in torch.arange(job.source.count()).split(job.run.batch_size):
            pending = self.pending(chunk.tolist())
            keys += [key_of(row.tensors) for row in pending.rows]
            sizes += [row.size for row in pending.rows]
            if (total := total + sum(sizes[-len(chunk) :])) <= MAX_KEPT_NUMBERS:
                self._kept |= dict(zip(pending.indices, pending.rows, strict=True))
        self.keys, self.sizes = torch.tensor(keys), torch.tensor(sizes)

    def pending(self, indices: list[int]) -> Pending:
        """The inputs at these indices, ready for the backbone."""
        source = self._job.source
        new = [index for index in indices if index not in self._kept]
        items = [source[index][0] for index in new]
        encoded = encode_rows(self._adapter, items, new, self._job.run.layout) if new else []
        fresh = dict(zip(new, encoded, strict=True))
        rows = [fresh.get(index) or self._kept[index] for index in indices]
        return Pending(indices, [(source.labels or [])[index] for index in indices], rows)


class Trainer:
    def __init__(
        self,
        adapter: Adapter,
        weights: list[nn.Parameter],
        network: PosteriorNetwork,
        rows: EncodedRows,
        job: Job,
        config: Settings,
        refit: Callable[[Iterator[Batch]], Evidence],
    ) -> None:
        """`refit` gives the evidence for the latents of some batches, where no gradient trains it."""
        self._refit = refit
        self._adapter, self._network, self._rows, self._config = adapter, network, rows, config
        self._run = replace(job.run, statistics=False)
        self._targets = job.run.layout.targets(job.labels, job.source)
        self._trains_density = RECIPES[config.recipe].trains_density
        defaults = SMALL
        if sum(weight.numel() for weight in adapter.backbone.parameters()) >= LARGE_FROM:
            is_many = sum(weight.numel() for weight in weights) >= LARGE_FROM
            defaults = LARGE if is_many else FEW_OF_LARGE
        rate = config.backbone_learning_rate
        rate = defaults[0] if rate is None else rate
        self._epochs, self._patience = config.epochs or defaults[1], config.patience or defaults[2]
        own = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._optimizer = Optimizer([(weights, rate), (own, config.learning_rate)])
        self._checkpoint = None
        if job.run.cache_dir is not None:
            labels = (x.tolist() if hasattr(x, "tolist") else x for x in job.source.labels or [])
            keys = rows.keys if job.groups is None else rows.keys + job.groups
            data = digest(raw_bytes(keys), *(repr(label).encode() for label in labels))
            flags = [weight.requires_grad for weight in adapter.backbone.parameters()]
            identity = identity_of(adapter, (config, job.task, job.run.batch_size, data, flags))
            self._checkpoint = job.run.cache_dir / f"training-{identity[:24]}.safetensors"

    def train(self, training: Tensor, validation: Tensor) -> None:
        """Leaves backbone and head at the epoch with the least validation loss."""
        optimizer, team = self._optimizer, self._run.team
        if self._checkpoint is not None:
            optimizer.resume(self._checkpoint)
        team.require_agreement(optimizer.steps)
        per_epoch = math.ceil(len(training) / self._run.batch_size)
        total, saved_at = per_epoch * self._epochs, time.monotonic()
        period, first = math.ceil(self._epochs / MOST_REFITS), optimizer.steps // per_epoch
        hidden = not self._run.progress or team.rank > 0
        with tqdm(total=total, initial=optimizer.steps, desc="Training", disable=hidden) as bar:
            while optimizer.steps < total and optimizer.stale_epochs < self._patience:
                epoch, done = divmod(optimizer.steps, per_epoch)
                if not self._trains_density and epoch and (epoch % period == 0 or epoch == first):
                    self._follow(training, epoch)
                for batch in self._batches(training, epoch)[done:]:
                    rising = (optimizer.steps + 1) / (WARM_UP_SHARE * total)
                    self._step(batch, min(rising, 1.0) * (1 - optimizer.steps / total))
                    bar.update()
                    ends_epoch = optimizer.steps % per_epoch == 0
                    if ends_epoch:
                        loss = self._validation_loss(validation)
                        optimizer.end_epoch(loss)
                        bar.set_postfix(validation_loss=loss)
                    # Just before a refit, a checkpoint holds all that the next steps depend on.
                    is_due = ends_epoch and (epoch + 1) % period == 0
                    is_due |= time.monotonic() > saved_at + SECONDS_BETWEEN_CHECKPOINTS
                    if is_due and self._checkpoint is not None and team.rank == 0:
                        optimizer.save(self._checkpoint)
                        saved_at = time.monotonic()
        optimizer.restore_best()

    def discard_checkpoint(self) -> None:
        if self._checkpoint is not None:
            self._checkpoint.unlink(missing_ok=True)

    def _follow(self, training: Tensor, epoch: int) -> None:
        """Fits the evidence again, on the present latents of at most half of the training inputs."""
        chosen = torch.cat(self._batches(training, -epoch))
        chosen = chosen[: min(REFIT_INPUTS, math.ceil(len(chosen) / 2))].split(self._run.batch_size)
        like = self._network.evidence.log_budget
        evidence = self._refit(batch for part in chosen for batch in self._read(part, False))
        self._network.evidence = self._run.team.from_first(evidence).to(like)

    def _batches(self, training: Tensor, epoch: int) -> list[Tensor]:
        """One epoch's batches of indices: shuffled, with inputs of similar size together."""
        random = torch.Generator().manual_seed(self._config.seed * 100_003 + epoch)
        shuffled = training[torch.randperm(len(training), generator=random)]
        size = self._run.batch_size
        pools = shuffled.split(size * BATCHES_SORTED_TOGETHER)
        batches = [
            b for p in pools for b in p[self._rows.sizes[p].argsort(stable=True)].split(size)
        ]
        return [batches[index] for index in torch.randperm(len(batches), generator=random)]

    def _read(self, indices: Tensor, with_gradients: bool) -> Iterator[Batch]:
        """Runs the backbone on this process's share of the inputs."""
        team = self._run.team
        own = indices[team.rank :: team.size]
        share = self._rows.pending(own.tolist())._replace(keys=self._rows.keys[own])
        for places in similar_rows(self._adapter, share.rows, self._run.batch_size):
            pending = share.take(places)
            with torch.set_grad_enabled(with_gradients):
                reading = read_pending(self._adapter, pending, self._run, self._config.autocast)
            yield pending.with_reading(reading, self._run.layout)

    def _labelled(self, indices: Tensor) -> Iterator[tuple[Reading, Tensor]]:
        """Yields the labelled items of this process's inputs, and their targets."""
        for batch in self._read(indices, torch.is_grad_enabled()):
            targets, labelled = self._targets(batch)
            targets = targets_on(batch.items.latent.device, targets[labelled], self._network.family)
            yield batch.items.take(labelled), targets

    def _losses(self, reading: Reading, targets: Tensor) -> Tensor:
        """Each item's Bayesian loss."""
        family = self._network.family
        estimate, log_evidence = self._network(reading)
        if not self._trains_density:
            log_evidence = held_up(family, log_evidence)
        posterior = family.posterior(estimate, log_evidence)
        return family.bayesian_loss(posterior, targets, self._config.entropy_weight)

    def _step(self, indices: Tensor, rate_share: float) -> None:
        """One step of the optimizer on a batch, at this share of the full learning rate."""
        count = 0
        for rows in self._labelled(indices):
            self._losses(*rows).sum().backward()
            count += len(rows[0])
        self._optimizer.step(count, rate_share, self._run.team)

    @torch.no_grad()
    def _validation_loss(self, validation: Tensor) -> float:
        """The mean loss on the validation inputs, over all processes."""
        network, team, own = self._network, self._run.team, []
        # Such a head gets a new temperature afterwards, so overconfidence is no reason to stop.
        is_tempered = network.family.tempered and not self._trains_density
        for chunk in validation.split(self._run.batch_size * team.size):
            for rows, targets in self._labelled(chunk):
                if is_tempered:
                    temperature = network.family.log_spread.exp()
                    values = network.decode(rows.latent, rows.logits) / temperature
                else:
                    values = self._losses(rows, targets)
                own.append((values.cpu(), targets.cpu()))
        pairs = [pair for part in team.gather(own) for pair in part]
        values, targets = (torch.cat(column) for column in zip(*pairs, strict=True))
        if is_tempered:
            return tempered_loss(network.family, values, targets)[0]
        return float(values.mean())
