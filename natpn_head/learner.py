"""The verbs that fit a head, shared by `NatPNHead` and `NatPNModel`."""

import os
import sys
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from natpn_head import limits
from natpn_head.calibration import Calibration
from natpn_head.config import HeadConfig
from natpn_head.evaluation.comparison import Comparison, compare
from natpn_head.families import Family, families_for
from natpn_head.fingerprint import Fingerprint, Watch
from natpn_head.fitted import FittedHead
from natpn_head.inputs.batches import Batch, Pass
from natpn_head.inputs.source import Source
from natpn_head.inputs.targets import Targets
from natpn_head.labels import ClassLabels, Labels, as_rows
from natpn_head.notices import warn
from natpn_head.predictor import Predictor
from natpn_head.rows import Reading, Scores
from natpn_head.saving.folder import Reader, Writer
from natpn_head.saving.memory import Memory
from natpn_head.training.collect import Job, collect, group_keys
from natpn_head.training.recipe import fit_head, refit_density
from natpn_head.training.sample import Sample
from natpn_head.training.weaknesses import warn_of_weaknesses

STALE = (
    "The weights were trained since the density was fitted, so it is stale. Call refresh(inputs)."
)


class Learner(Predictor):
    # Trainer would otherwise skip its division by the number of accumulation steps.
    accepts_loss_kwargs = False

    def __init__(self, task: str, config: HeadConfig | None) -> None:
        super().__init__()
        if config is not None and not isinstance(config, HeadConfig):
            raise ValueError(f"config is a {type(config).__name__}; pass a HeadConfig.")
        self.task, self.head_config = task, config or HeadConfig()
        self._label_kind = families_for(task)[0].labels
        self._head: FittedHead | None = None
        self._memory = Memory()
        self._head_watch = Watch(Fingerprint.of({}))
        self._was_saved_stale = False

    @abstractmethod
    def _batches(self, source: Source, run: Pass) -> Iterator[Batch]: ...

    @abstractmethod
    def _placement(self) -> tuple[torch.device, torch.dtype]: ...

    @abstractmethod
    def _new_labels(self, source: Source, rows: list[Any] | None) -> Labels:
        """The labels that a fit from scratch starts from."""

    @abstractmethod
    def _train_jointly(self, job: Job, train_backbone: bool | int) -> None: ...

    @property
    def _keeps_classifier(self) -> bool:
        return False

    def fit(
        self,
        inputs: Any,
        labels: Any = None,
        *,
        groups: Any = None,
        train_backbone: bool | int = False,
        batch_size: int = 32,
        cache_dir: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> Self:
        """Fits from scratch; with a frozen backbone, in one pass over the inputs.

        Rows that share a value of `groups` are held out together. `train_backbone` is True, or a
        number of last blocks. With `cache_dir`, a killed fit resumes where it stopped.
        """
        folder = None if cache_dir is None else Path(cache_dir)
        run = Pass(batch_size, progress, keyed=True, cache_dir=folder)
        job = self._job(inputs, labels, groups, run, known=None, needs_labels=bool(train_backbone))
        if train_backbone:
            self._train_jointly(job, train_backbone)
        else:
            self._fit_on(collect(job, self._batches(job.source, job.run)), job.labels, progress)
        return self

    def update(
        self,
        inputs: Any,
        labels: Any = None,
        *,
        groups: Any = None,
        batch_size: int = 32,
        progress: bool = True,
    ) -> Self:
        """Adds rows, and any new classes, without the old inputs. It voids the guarantees."""
        self._check_ready("update")
        head, earlier = self._fitted(), self._memory.sample("update")
        job = self._job(inputs, labels, groups, Pass(batch_size, progress, keyed=True), head.labels)
        if not earlier.classes and (added := len(job.labels.classes) - len(head.labels.classes)):
            targets = torch.nn.functional.pad(earlier.table.targets, (0, added))
            earlier = replace(earlier, table=replace(earlier.table, targets=targets))
        self._revise(
            collect(job, self._batches(job.source, job.run), earlier), job.labels, progress
        )
        return self

    def remove_labels(self, labels: Any) -> Self:
        """Forgets these classes, so that their inputs are unfamiliar again."""
        self._check_ready("remove_labels")
        known = self._fitted().labels
        if not isinstance(known, ClassLabels) or self._keeps_classifier:
            raise ValueError(
                "Only classes that the head learnt can be removed, not real targets or those of "
                "a kept classifier. Attach without keep_classifier, and fit the classes you want."
            )
        removed = {
            known.index_of(x) for x in as_rows(list(labels) if isinstance(labels, set) else labels)
        }
        kept = [index for index in range(len(known.classes)) if index not in removed]
        remaining = replace(known, classes=[known.classes[index] for index in kept])
        remaining.check_fittable()
        sample = self._memory.sample("remove_labels").keeping(torch.tensor(kept))
        self._revise(
            replace(sample, seen=sample.seen if sample.spill else sample.table.keys.unique()),
            remaining,
            False,
        )
        return self

    def refresh(
        self,
        inputs: Any,
        labels: Any = None,
        *,
        groups: Any = None,
        batch_size: int = 32,
        progress: bool = True,
    ) -> Self:
        """Refits the density and the calibration after your own training; the decoder stays."""
        self._check_ready("refresh")
        head, source = self._fitted(), self._source(inputs)
        if not source.count():
            raise ValueError("refresh needs inputs, and there are none.")
        run = self._fitting_pass(Pass(batch_size, progress, keyed=True), source, head.labels)
        grouped = group_keys(source, groups)
        job = Job(self.task, source, head.labels, self._check_labels(source, labels), run, grouped)
        sample = self._without_seen_rows(
            collect(job, self._batches(source, run), guess=self._guess)
        )
        fresh = refit_density(head.network, sample, head.labels, self.head_config)
        # The same parameter objects, so that the user's optimizer goes on working.
        fresh.network.bottleneck, fresh.network.decoder = (
            head.network.bottleneck,
            head.network.decoder,
        )
        self._commit(fresh, sample)
        return self

    @torch.no_grad()
    def _guess(self, reading: Reading) -> Tensor:
        return self._fitted().score(reading).value

    def _without_seen_rows(self, sample: Sample) -> Sample:
        """Pins the rows that the backbone was trained on."""
        return sample

    def _job(
        self,
        inputs: Any,
        labels: Any,
        groups: Any,
        run: Pass,
        known: Labels | None,
        needs_labels: bool = False,
    ) -> Job:
        source = self._source(inputs)
        rows = source.find_labels(labels)
        if not source.count():
            raise ValueError("There are no inputs to fit on.")
        limits.check_rows(source.count())
        if rows is None and (needs_labels or not self._keeps_classifier):
            raise ValueError(
                "The labels are missing. Pass one for each input; only a frozen model attached "
                "with keep_classifier=True can do without."
            )
        grouped = group_keys(source, groups)
        learned = known or self._new_labels(source, rows)
        learned = learned if rows is None else learned.learn(rows)
        learned.check_fittable()
        limits.check_classes(len(learned.classes))
        run = self._fitting_pass(run, source, learned)
        return Job(self.task, source, learned, rows is not None, run, grouped)

    def _fitting_pass(self, run: Pass, source: Source, labels: Labels) -> Pass:
        statistics = self.head_config.shift_signal and not labels.per_position
        return replace(run, per_position=labels.per_position, statistics=statistics)

    def _fit_on(self, sample: Sample, labels: Labels, progress: bool) -> None:
        self._commit(fit_head(sample, labels, self.task, self.head_config), sample)
        if progress and len(families_for(self.task, self.head_config.count_family)) > 1:
            print(f"Chose the {self.family} family by held-out likelihood.", file=sys.stderr)

    def _revise(self, sample: Sample, labels: Labels, progress: bool) -> None:
        if self.guarantees is not None:
            warn("This voids the thresholds and guarantees of calibrate. Calibrate again.")
        self._fit_on(sample, labels, progress)

    def _commit(self, head: FittedHead, sample: Sample) -> None:
        # All that can fail comes first, so that a failure leaves the earlier head whole.
        warn_of_weaknesses(head, sample)
        memory = Memory(sample.for_memory())
        self._install(head)
        self._memory = memory

    def _install(self, head: FittedHead) -> None:
        with torch.inference_mode(False):
            head.to(*self._placement())
        watch = Watch(Fingerprint.of(dict(head.named_parameters())))
        self._head, self._head_watch, self._was_saved_stale = head, watch, False

    def _fitted(self) -> FittedHead:
        if self._head is None:
            raise RuntimeError("This head is not fitted yet. Call fit first, or load a saved one.")
        return self._head

    def _fitted_parts(self) -> tuple[Labels, Family, Calibration]:
        head = self._fitted()
        return head.labels, head.network.family, head.calibration

    def _set_calibration(self, calibration: Calibration) -> None:
        self._fitted().calibration = calibration

    def _is_stale(self) -> bool:
        head = self._fitted()
        changed = self._head_watch.has_changed(head.network, lambda: dict(head.named_parameters()))
        return changed or self._was_saved_stale

    @property
    def guarantees(self) -> dict[str, float | None] | None:
        return None if self._is_stale() else super().guarantees

    def _check_ready(self, verb: str) -> None:
        self._fitted()
        if verb == "evaluate":
            self._memory.sample(verb)
        if verb != "refresh" and self._is_stale():
            if verb in ("predict", "evaluate", "drift", "save_pretrained"):
                warn(STALE)
            else:
                raise RuntimeError(f"{STALE} Then {verb} will work.")

    @torch.no_grad()
    def _score(
        self, source: Source, run: Pass, labelled: bool = False, latents: bool = False
    ) -> Scores:
        head = self._fitted()
        run = replace(run, per_position=head.labels.per_position, statistics=head.shift is not None)
        targets = Targets(head.labels, source) if labelled else None
        parts, order = [], []
        for batch in self._batches(source, run):
            scores = head.score(batch.reading)
            if run.keyed:
                scores = replace(head.with_signals(scores, batch.reading), keys=batch.keys)
            if targets is not None:
                values, present = targets.of(batch)
                scores = replace(scores, targets=values, labelled=present)
            if latents:
                scores = replace(scores, latent=batch.reading.latent, logits=batch.reading.logits)
            parts.append(scores.map(Tensor.cpu))
            order += batch.indices
        if not parts:
            return head.score_nothing(self._keeps_classifier)
        joined = Scores.join(parts)
        return joined if order == sorted(order) else joined.take(torch.tensor(order).argsort())

    def _overlap(self, scores: Scores) -> int:
        assert scores.keys is not None
        return int(torch.isin(scores.keys, self._memory.seen()).sum())

    def _compare(self, familiar: Scores, unfamiliar: Scores | None) -> Comparison | None:
        sample = self._memory.sample("evaluate")
        return compare(self._fitted(), sample, self.task, self.head_config, familiar, unfamiliar)

    def _describe(self, writer: Writer) -> dict[str, Any]:
        head = self._fitted()
        return {
            "kind": "head",
            "task": self.task,
            "config": asdict(self.head_config),
            "stale": self._is_stale(),
            "head": head.settings(),
            "weights": writer.add_tensors("head", head.state_dict()),
            "memory": self._memory.describe(writer),
        }

    def _restore(self, description: dict[str, Any], reader: Reader) -> None:
        with torch.random.fork_rng(devices=[]):
            head = FittedHead.build(description["head"])
        head.restore(reader.tensors(description["weights"]))
        head.network.evidence.requires_grad_(self.head_config.recipe == "paper")
        self._install(head)
        self._memory = Memory.open(description["memory"], reader)
        self._was_saved_stale = description["stale"]
