"""Serves cached readings to a model, which then does all that it would behind the real backbone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import natpn_head as natpn
from natpn_head.adapter import Encoded
from natpn_head.data.rows import Reading


class Replay(natpn.Adapter):
    """Its inputs are readings, each flattened into one row by `flat`, or the keys of `names`."""

    def __init__(self, like: Reading, task: str) -> None:
        super().__init__(nn.Identity(), task=task, keep_classifier=like.logits is not None)
        self.names: dict[str, Tensor] = {}
        self.shapes = {name: x.shape[1:] for name, x in sorted(like.tensors().items())}

    @classmethod
    def accepts(cls, backbone: nn.Module) -> bool:
        return False

    def encode(self, items: Sequence[Any], per_position: bool) -> list[Encoded]:
        rows = (self.names[item] if isinstance(item, str) else item for item in items)
        return [Encoded({"input": torch.as_tensor(row)}) for row in rows]

    def read(self, batch: Mapping[str, Any], per_position: bool, statistics: bool) -> Reading:
        parts = batch["input"].split([shape.numel() for shape in self.shapes.values()], 1)
        pairs = zip(self.shapes.items(), parts, strict=True)
        return Reading.of({name: part.unflatten(1, shape) for (name, shape), part in pairs})


def flat(reading: Reading) -> Tensor:
    return torch.cat([x.flatten(1) for _, x in sorted(reading.tensors().items())], 1)


def fitted(
    train: Reading,
    labels: Tensor | None,
    config: natpn.HeadConfig | None = None,
    task: str = "classification",
) -> natpn.NatPNModel:
    """A reading with logits is a kept classifier's."""
    model = natpn.NatPNModel(Replay(train, task), task, config)
    return model.fit(flat(train), labels, batch_size=512, progress=False)


def predicted(model: natpn.NatPNModel, queries: Reading) -> natpn.Prediction:
    return model.predict(flat(queries), batch_size=512, progress=False)
