"""A backbone with a head."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from natpn_head.adapter import Adapter
from natpn_head.calibration import DEFAULT_FALSE_ALARM, rows_needed
from natpn_head.config import HeadConfig
from natpn_head.fingerprint import Fingerprint, Watch
from natpn_head.fitted import FittedHead
from natpn_head.inputs.batches import Batch, Pass
from natpn_head.inputs.reading import check_inputs, precision, read_batches
from natpn_head.inputs.source import Source
from natpn_head.labels import Labels
from natpn_head.learner import Learner
from natpn_head.loss import Output, run_head
from natpn_head.notices import warn
from natpn_head.processes import current_team
from natpn_head.rows import join_padded
from natpn_head.saving.backbone import describe_backbone
from natpn_head.saving.folder import Writer
from natpn_head.training.collect import Job
from natpn_head.training.joint import train_jointly
from natpn_head.training.sample import Sample
from natpn_head.training.unfreezing import Thaw


class NatPNModel(Learner):
    """What `attach` and `load` return. It has the verbs of `NatPNHead`, on raw inputs."""

    def __init__(self, adapter: Adapter, task: str, config: HeadConfig | None) -> None:
        super().__init__(task, config)
        self._adapter = adapter
        self._thaw: Thaw | None = None
        self._backbone_watch = Watch(Fingerprint.of({}))
        self._is_tuned = self._is_detached = False
        nn.Module.register_state_dict_post_hook(self, _make_savable)
        self.eval()

    @property
    def backbone(self) -> nn.Module:
        return self._adapter.backbone

    def forward(
        self,
        *positional: Any,
        # Trainer drops every column that is not named here.
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        bbox: Tensor | None = None,
        pixel_values: Tensor | None = None,
        input_values: Tensor | None = None,
        input_features: Tensor | None = None,
        x: Tensor | None = None,
        labels: Tensor | None = None,
        **others: Any,
    ) -> Output:
        """The backbone's own arguments to `logits` and `log_evidence`; with `labels`, the `loss`.

        `labels` are indices into `classes`, or targets. Those that are −100 are ignored.
        """
        head, adapter = self._fitted(), self._attached()
        named = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "token_type_ids": token_type_ids,
            "position_ids": position_ids,
            "inputs_embeds": inputs_embeds,
            "bbox": bbox,
            "pixel_values": pixel_values,
            "input_values": input_values,
            "input_features": input_features,
            "x": x,
        }
        batch = {name: value for name, value in (named | others).items() if value is not None}
        if len(positional) == 1 and isinstance(positional[0], Mapping):
            batch |= positional[0]
            labels = batch.pop("labels", labels)
        elif positional:
            batch = adapter.name_arguments(positional) | batch
        trains = self._thaw is not None
        if not trains and adapter.backbone.training:
            adapter.backbone.eval()
        with (
            torch.set_grad_enabled(trains and torch.is_grad_enabled()),
            precision(adapter, self.head_config),
        ):
            reading = adapter.read(batch, head.labels.per_position, statistics=False)
        if labels is not None and not torch.compiler.is_compiling():
            self._head_watch.forget()
            self._backbone_watch.forget()
        moving = trains and self.head_config.recipe == "default"
        return run_head(head, reading, labels, self.head_config.entropy_weight, moving)

    def embed(self, inputs: Any, *, batch_size: int = 32, progress: bool = True) -> Tensor:
        """The (rows, width) latents, on the CPU, for use with `NatPNHead`."""
        per_position = (
            self._head.labels.per_position if self._head else self._adapter.pooling == "none"
        )
        parts, order = [], []
        for batch in self._batches(self._source(inputs), Pass(batch_size, progress, per_position)):
            latent, mask = batch.reading.latent, batch.reading.mask
            parts.append((latent if mask is None else latent * mask[..., None]).cpu())
            order += batch.indices
        if not parts:
            return torch.zeros(0, self._head.network.width if self._head else 0)
        return join_padded(parts)[torch.tensor(order).argsort()]

    def unfreeze(self, blocks: int | None = None) -> Self:
        """Lets `forward` train the backbone: all of it, or its last `blocks`. Then call `refresh`."""
        thaw = self._thaw or Thaw(self._attached())
        thaw.open(blocks)
        self._thaw = thaw
        return self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        if mode and self._thaw is not None:
            self._thaw.start_training()
        return self

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        """What Trainer calls to trade time for memory; it is passed on to the backbone."""
        self._adapter.enable_checkpointing(*args, **kwargs)

    gradient_checkpointing_enable = activation_checkpointing_enable

    def export_onnx(self, path: str | os.PathLike[str], example: Any = None) -> None:
        """Backbone, head and thresholds as one graph, checked against PyTorch before it is written.

        `example` is one or more inputs; it is needed only where the adapter cannot make one up.
        """
        from natpn_head.onnx_export import export_model

        self._check_ready("export_onnx")
        items = None if example is None else [item for item, _ in self._source(example)]
        export_model(self._attached(), self._fitted(), Path(path), items)

    def detach(self) -> nn.Module:
        """Removes our hooks and returns the backbone. This model cannot be used afterwards."""
        if self._thaw is not None:
            self._thaw.close()
        self._adapter.release()
        self._is_detached = True
        return self.backbone

    def _attached(self) -> Adapter:
        if self._is_detached:
            raise RuntimeError(
                "This model was detached from its backbone. Attach or load it again."
            )
        return self._adapter

    @property
    def _keeps_classifier(self) -> bool:
        return self._adapter.keep_classifier

    def _source(self, inputs: Any) -> Source:
        return Source(inputs, self._attached().is_one_input)

    def _display(self, source: Source, indices: list[int]) -> list[Any]:
        rows: Any = source
        if source.rows is None:
            rows = {index: pair for index, pair in enumerate(source) if index in indices}
        return [self._adapter.display(rows[index][0]) for index in indices]

    def _batches(self, source: Source, run: Pass) -> Iterator[Batch]:
        return run.watched(read_batches(self._attached(), source, run, self.head_config), source)

    def _placement(self) -> tuple[torch.device, torch.dtype]:
        device, dtype = self._adapter.placement()
        return device, torch.promote_types(dtype, torch.float32)

    def _new_labels(self, source: Source, rows: list[Any] | None) -> Labels:
        adapter, labels = self._adapter, self._label_kind()
        per_position = adapter.pooling == "none"
        if adapter.pooling is None:
            by_classifier = adapter.keep_classifier and adapter.predicts_per_position()
            per_position = by_classifier or labels.looks_per_position(rows or [])
        labels = replace(labels, per_position=per_position)
        if not adapter.keep_classifier:
            return labels
        names = adapter.output_names()
        if not names:
            one = self._source([next(iter(source))[0]])
            (batch,) = self._batches(one, Pass(1, False, per_position))
            assert batch.reading.logits is not None
            names = list(range(batch.reading.logits.shape[-1]))
        return labels.adopt(names, rows)

    def _fitting_pass(self, run: Pass, source: Source, labels: Labels) -> Pass:
        check_inputs(self._adapter, source, labels.per_position)
        team = current_team(self._placement()[0])
        if team.size > 1:
            team.require_agreement((source.count(), labels, repr(source.labels)))
            if source.shuffled:
                raise ValueError(
                    "Processes cannot share a shuffling DataLoader; pass its data set."
                )
        return replace(super()._fitting_pass(run, source, labels), team=team)

    def _train_jointly(self, job: Job, train_backbone: bool | int) -> None:
        blocks = None if train_backbone is True else train_backbone
        with train_jointly(self._adapter, job, self.head_config, blocks) as (head, sample):
            self._commit(head, sample)
        self._is_tuned = True

    def _install(self, head: FittedHead) -> None:
        watch = Watch(Fingerprint.of(self._adapter.weights()))
        is_tuned = self._is_tuned or (
            self._thaw is not None and self._head is not None and self._backbone_changed()
        )
        super()._install(head)
        self._backbone_watch, self._is_tuned = watch, is_tuned

    def _backbone_changed(self) -> bool:
        return self._backbone_watch.has_changed(self.backbone, self._adapter.weights)

    def _is_stale(self) -> bool:
        return super()._is_stale() or self._backbone_changed()

    def _check_ready(self, verb: str) -> None:
        self._attached()
        self._fitted()
        if verb != "refresh" and self._thaw is None and self._backbone_changed():
            raise RuntimeError(
                "The backbone has other weights than the head was fitted on. Restore them, or "
                "fit again; to train the backbone in your own loop, call unfreeze first."
            )
        super()._check_ready(verb)

    def _without_seen_rows(self, sample: Sample) -> Sample:
        if not self._is_tuned and not self._backbone_changed():
            return sample
        seen = torch.isin(sample.table.keys, self._memory.seen())
        if (~seen).sum() >= rows_needed(DEFAULT_FALSE_ALARM):
            return replace(sample, table=replace(sample.table, pinned=seen))
        if seen.any():
            warn(
                "These rows were in fit. If the backbone was trained on them too, new inputs will "
                "look unfamiliar too often: add rows that it never saw, or calibrate on such rows."
            )
        return sample

    def _describe(self, writer: Writer) -> dict[str, Any]:
        is_tuned = self._is_tuned or self._backbone_changed()
        backbone = describe_backbone(self._adapter, writer, is_tuned)
        return {**super()._describe(writer), "kind": "model", "backbone": backbone}


def _make_savable(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Trainer writes the state dict with safetensors, which refuses tied and strided tensors."""
    seen = set()
    for name, tensor in state.items():
        if (
            name.startswith(prefix)
            and isinstance(tensor, Tensor)
            and not isinstance(tensor, nn.Parameter)
        ):
            storage = tensor.untyped_storage()
            is_whole = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes
            if storage.data_ptr() in seen or not is_whole:
                state[name] = tensor.clone(memory_format=torch.contiguous_format)
            seen.add(storage.data_ptr())
