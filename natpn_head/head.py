"""The head alone, on feature arrays."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_head.config import HeadConfig
from natpn_head.inputs.batches import Batch, Pass
from natpn_head.inputs.features import feature_batches
from natpn_head.inputs.source import Source
from natpn_head.labels import Labels
from natpn_head.learner import Learner
from natpn_head.loss import Output, run_head
from natpn_head.rows import Reading
from natpn_head.training.collect import Job


class NatPNHead(Learner):
    """Takes (rows, width) features, or (rows, *positions, width) with a label per position.

    >>> features = torch.cat([torch.randn(50, 4) - 3, torch.randn(50, 4) + 3])
    >>> head = NatPNHead().fit(features, ["low"] * 50 + ["high"] * 50, progress=False)
    >>> head.predict(torch.tensor([[3.0, 3, 3, 3], [30, -30, 30, -30]])).decision
    ['accept', 'unfamiliar']
    """

    _anchor: Tensor

    def __init__(self, task: str = "classification", config: HeadConfig | None = None) -> None:
        super().__init__(task, config)
        # Follows `.to()`, so that a later fit knows where the head belongs.
        self.register_buffer("_anchor", torch.zeros(()), persistent=False)

    def forward(self, features: Tensor, labels: Tensor | None = None) -> Output:
        """`logits` and `log_evidence`, and with `labels` the Bayesian `loss`."""
        weight = self.head_config.entropy_weight
        self._head_watch.forget()
        return run_head(self._fitted(), Reading(latent=features), labels, weight, moving=False)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """One graph from `features` to the prediction and the decision, checked against PyTorch."""
        from natpn_head.onnx_export import export_head

        self._check_ready("export_onnx")
        export_head(self._fitted(), Path(path))

    def _source(self, inputs: Any) -> Source:
        return Source(inputs, lambda shape: len(shape) == 1)

    def _batches(self, source: Source, run: Pass) -> Iterator[Batch]:
        return run.watched(feature_batches(source, run, self._anchor.device), source)

    def _placement(self) -> tuple[torch.device, torch.dtype]:
        return self._anchor.device, torch.promote_types(self._anchor.dtype, torch.float32)

    def _new_labels(self, source: Source, rows: list[Any] | None) -> Labels:
        first = next(iter(source))[0]
        rank = first.ndim if isinstance(first, Tensor) else np.ndim(first)
        return self._label_kind(per_position=rank > 1)

    def _train_jointly(self, job: Job, train_backbone: bool | int) -> None:
        raise ValueError("NatPNHead has no backbone to train. Use attach(backbone) for that.")
