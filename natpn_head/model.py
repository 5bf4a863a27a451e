"""A backbone with a head."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from natpn_head.adapter import Adapter
from natpn_head.backends import CANNOT_TRAIN, OnnxBackbone, Runtime
from natpn_head.basics.notices import warn
from natpn_head.config import HeadConfig
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Backbone
from natpn_head.encoding.packing import forget_packed
from natpn_head.encoding.reading import precision
from natpn_head.encoding.unfreezing import Unfreezer
from natpn_head.families import families_for
from natpn_head.fitting.recipes import RECIPES
from natpn_head.head import NatPNHead
from natpn_head.layouts import GRID, WHOLE
from natpn_head.learner import Learner
from natpn_head.state import FitState
from natpn_head.verbs.forward import Output, run_head
from natpn_head.verbs.head_alone import head_alone
from natpn_head.verbs.predict import embed


class NatPNModel(Learner):
    """What `attach` and `load` return: a backbone with a head, whose verbs take raw inputs.

    >>> model = natpn.attach(backbone).fit(features, labels)
    >>> model.predict([3, 3, 3, 3]).value
    ['high']
    """

    def __init__(
        self, adapter: Adapter, task: str, config: HeadConfig | None, backend: str = "torch"
    ) -> None:
        super().__init__(task, config)
        self._runtime = None if backend == "torch" else Runtime(backend)
        if self._runtime is not None:
            self._require_own_head(f"{backend=}")
            self._runtime.check(adapter)
        self._adapter = adapter
        self._unfreezer: Unfreezer | None = None
        self._is_detached = False
        # A state and what `head` made of it, since that may take a fit.
        self._alone: tuple[FitState | None, FitState | None] = (None, None)
        nn.Module.register_state_dict_post_hook(self, _make_savable)
        self.eval()

    @property
    def backend(self) -> str:
        """What runs the backbone in every verb: "torch", "onnx" or "onnx-int8".

        >>> model.backend
        'torch'
        """
        return "torch" if self._runtime is None else self._runtime.name

    @property
    def backbone(self) -> nn.Module:
        """The module that the head is attached to.

        >>> model.backbone is backbone
        True
        """
        return self._adapter.backbone

    @property
    def exits(self) -> dict[int, float]:
        """With `early_exit`, the share of held-out rows that left after each block, counted from 1.

        >>> model.exits
        {}
        """
        cascade = self._state().cascade
        return {} if cascade is None else {own.block: own.share for own in cascade.exits}

    @property
    def head(self) -> NatPNHead:
        """The present head alone, for the latents that `embed` gives.

        It does without the earlier layers and the shift signal, so its answers differ a little.
        Its verbs leave the model as it is.

        >>> model.head.predict(model.embed(features[:2])).value
        ['low', 'high']
        """
        self._require_own_head("a head without its backbone")
        scorer, encoder = self._scorer(), self._encoder()
        head = NatPNHead(self.task, self.head_config).to(encoder.device, encoder.dtype)
        if self._alone[0] is not scorer.state or scorer.is_stale():
            self._alone = (scorer.state, head_alone(scorer, head._encoder()))
        head._order, head._head = self._order, self._alone[1]
        return head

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
        """Gives `logits` and `log_evidence`, with gradients, for a training loop of your own.

        Args:
            positional, others: The backbone's own arguments, or one dict of them. So are the rest.
            labels: Indices into `classes`, or targets; −100 is ignored. They add the `loss`.

        >>> list(model(features, labels=torch.tensor([1, 0] * 50)))
        ['loss', 'logits', 'log_evidence']
        """
        self._require_own_head("forward")
        state, adapter, config = self._state(), self._attached(), self.head_config
        named = {"input_ids": input_ids, "attention_mask": attention_mask}
        named |= {"token_type_ids": token_type_ids, "position_ids": position_ids}
        named |= {"inputs_embeds": inputs_embeds, "bbox": bbox, "pixel_values": pixel_values}
        named |= {"input_values": input_values, "input_features": input_features, "x": x}
        batch = {name: value for name, value in (named | others).items() if value is not None}
        if len(positional) == 1 and isinstance(positional[0], Mapping):
            batch |= positional[0]
            labels = batch.pop("labels", labels)
        elif positional:
            batch = adapter.name_arguments(positional) | batch
        trains = self._unfreezer is not None
        if not trains and adapter.backbone.training:
            adapter.backbone.eval()
        with (
            torch.set_grad_enabled(trains and torch.is_grad_enabled()),
            precision(adapter, config.autocast),
        ):
            reading = state.layout.read_padded(adapter, batch, False)
        if labels is not None and not torch.compiler.is_compiling():
            for watch in state.watches:
                watch.forget()
        moving = trains and not RECIPES[config.recipe].trains_density
        return run_head(state, reading, labels, config.entropy_weight, moving)

    def embed(self, inputs: Any, *, batch_size: int = 32, progress: bool = True) -> Tensor:
        """Gives the (rows, width) latents, on the CPU, for use with `NatPNHead`.

        Args:
            inputs, batch_size, progress: As in `predict`.

        >>> model.embed(features).shape
        torch.Size([100, 16])
        """
        run = Pass(batch_size, progress, GRID if self._adapter.pooling == "none" else WHOLE)
        if self._runtime is not None:
            self._runtime.follow(self._attached(), thorough=False)
        return embed(self._encoder(), self._head, inputs, run)

    def unfreeze(self, blocks: int | None = None) -> Self:
        """Lets `forward` train the backbone. Call `refresh` when the training is done.

        Args:
            blocks: How many of its last blocks to train; None for all of it.

        >>> [weight.requires_grad for weight in model.unfreeze(1).backbone.parameters()]
        [False, False, True, True]
        """
        self._require_own_head("unfreeze")
        if self._runtime is not None:
            raise ValueError(CANNOT_TRAIN)
        unfreezer = self._unfreezer or Unfreezer(self._attached())
        unfreezer.unfreeze(blocks)
        self._unfreezer = unfreezer
        return self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        if mode and self._unfreezer is not None:
            self._unfreezer.start_training()
        return self

    def activation_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        """What `transformers.Trainer` calls to trade time for memory.

        Args:
            args, kwargs: They are passed on to the backbone, which must support it.

        >>> text_model.activation_checkpointing_enable()
        >>> text_model.backbone.is_gradient_checkpointing
        True
        """
        self._adapter.enable_checkpointing(*args, **kwargs)

    gradient_checkpointing_enable = activation_checkpointing_enable

    def export_onnx(self, path: str | os.PathLike[str], example: Any = None) -> None:
        """Writes backbone, head and thresholds as one graph.

        Args:
            path: The file, which is written only if the graph agrees with PyTorch.
            example: One or more inputs; needed only where the adapter cannot make one up.

        >>> model.export_onnx("model.onnx", example=features[:2])
        """
        from natpn_head.export.onnx import export_model

        self._require_own_head("export_onnx")
        (scorer := self._scorer()).check_weights()
        if scorer.calibration.precision not in (None, "float32"):
            warn(
                "The graph runs in float32, but the thresholds were set in "
                f"{scorer.calibration.precision}. For guarantees, calibrate in float32 first."
            )
        items = None if example is None else [item for item, _ in scorer.source(example)]
        export_model(self._adapter, scorer.state, Path(path), items)

    def detach(self) -> nn.Module:
        """Removes our hooks and returns the backbone. This model cannot be used afterwards.

        >>> model.detach() is backbone
        True
        """
        if self._unfreezer is not None:
            self._unfreezer.restore()
        self._adapter.release()
        forget_packed(self._adapter.backbone)
        self._is_detached = True
        return self.backbone

    def _require_own_head(self, wanted: str) -> None:
        families_for(self.task)[0].require_own_head(wanted)

    def _attached(self) -> Adapter:
        if self._is_detached:
            raise RuntimeError(
                "This model was detached from its backbone. Attach or load it again."
            )
        return self._adapter

    def _encoder(self) -> Backbone:
        if self._runtime is not None:
            return OnnxBackbone.of(self._attached(), autocast=False, runtime=self._runtime)
        return Backbone.of(self._attached(), self.head_config.autocast, self._unfreezer)


def _make_savable(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Copies tied and strided tensors in a state dict, since Trainer's safetensors refuses them."""
    seen = set()
    for name, tensor in state.items():
        is_plain = isinstance(tensor, Tensor) and not isinstance(tensor, nn.Parameter)
        if name.startswith(prefix) and is_plain:
            storage = tensor.untyped_storage()
            is_whole = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes
            if storage.data_ptr() in seen or not is_whole:
                state[name] = tensor.clone(memory_format=torch.contiguous_format)
            seen.add(storage.data_ptr())
