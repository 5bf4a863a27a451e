"""The head alone, on feature arrays."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from natpn_head.config import HeadConfig
from natpn_head.data.rows import Reading
from natpn_head.encoding.batches import Pass
from natpn_head.encoding.encoder import Identity
from natpn_head.learner import Learner
from natpn_head.verbs.forward import Output, run_head
from natpn_head.verbs.predict import embed


class NatPNHead(Learner):
    """A head on (rows, width) features, or on (rows, *positions, width) with a label per position.

    Args:
        task: "classification", "multilabel", "ordinal", "regression", "count", "angle",
            "direction", or "anomaly" for good examples without labels.
        config: A `HeadConfig`, if the defaults will not do.
        order: For task="ordinal", the grades from low to high, unless they are numbers.

    >>> head = natpn.NatPNHead().fit(features, labels)
    >>> head.predict([[3, 3, 3, 3], [30, -30, 30, -30]]).decision
    ['accept', 'unfamiliar']
    """

    _anchor: Tensor

    def __init__(
        self, task: str = "classification", config: HeadConfig | None = None, *, order: Any = None
    ) -> None:
        super().__init__(task, config, order)
        # Follows `.to()`, so that a later fit knows where the head belongs.
        self.register_buffer("_anchor", torch.zeros(()), persistent=False)

    def forward(self, features: Tensor, labels: Tensor | None = None) -> Output:
        """Gives `logits` and `log_evidence`, with gradients, for a training loop of your own.

        Args:
            features: A (rows, width) tensor.
            labels: Indices into `classes`, or targets. With them, the Bayesian `loss` is given too.

        >>> list(head(features, torch.tensor([1, 0] * 50)))
        ['loss', 'logits', 'log_evidence']
        """
        state, weight = self._state(), self.head_config.entropy_weight
        state.watches[0].forget()
        return run_head(state, Reading(latent=features), labels, weight, False)

    def export_onnx(self, path: str | os.PathLike[str], example: Any = None) -> None:
        """Writes one graph from `features` to the prediction and the decision.

        Args:
            path: The file, which is written only if the graph agrees with PyTorch.
            example: Features on which to check that as well.

        >>> head.export_onnx("head.onnx", example=features[:2])
        """
        from natpn_head.export.onnx import export_head

        (scorer := self._scorer()).check_weights()
        if example is not None:
            example = embed(scorer.encoder, scorer.state, example, Pass(32, False))
        export_head(scorer.state, Path(path), example)

    def _encoder(self) -> Identity:
        dtype = torch.promote_types(self._anchor.dtype, torch.float32)
        return Identity(self._anchor.device, dtype, nn.Identity())
