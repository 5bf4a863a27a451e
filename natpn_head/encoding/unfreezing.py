"""Which of the backbone's weights train, and in which mode its modules run."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

from torch import nn

from natpn_head.adapter import Adapter
from natpn_head.encoding.fingerprint import all_modules


@contextmanager
def in_eval_mode(backbone: nn.Module) -> Iterator[None]:
    training = [module for module in all_modules(backbone) if module.training]
    if training:
        backbone.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


class Thaw:
    """Sets `requires_grad` flags, and remembers the user's own."""

    def __init__(self, adapter: Adapter, outer: "Thaw | None" = None) -> None:
        """Within an `outer` one, the present flags are not the user's."""
        self._adapter = adapter
        self._before = [parameter.requires_grad for parameter in adapter.backbone.parameters()]
        self._own: list[bool] = self._before if outer is None else outer._own

    def open(self, blocks: int | None) -> list[nn.Parameter]:
        """Where the user has frozen only some weights, as LoRA does, those stay frozen."""
        parameters = list(self._adapter.backbone.parameters())
        first = 0
        if blocks is not None:
            found = self._adapter.blocks()
            if not isinstance(blocks, Integral) or not 1 <= blocks <= len(found):
                raise ValueError(
                    f"Cannot train the last {blocks!r} blocks: this backbone has {len(found)}. "
                    f"Give a number from 1 to {len(found)}, or train all of it."
                )
            chosen = {
                id(parameter) for block in found[-blocks:] for parameter in block.parameters()
            }
            first = min(i for i, parameter in enumerate(parameters) if id(parameter) in chosen)
        allowed = self._own if any(self._own[first:]) else [True] * len(parameters)
        for index, parameter in enumerate(parameters):
            parameter.requires_grad_(
                index >= first and allowed[index] and parameter.is_floating_point()
            )
        return [parameter for parameter in parameters if parameter.requires_grad]

    def start_training(self) -> None:
        """Train mode, except where all weights are frozen: there BatchNorm must not move."""
        self._adapter.backbone.train()
        for module in self._adapter.backbone.modules():
            flags = [parameter.requires_grad for parameter in module.parameters()]
            if flags and not any(flags):
                module.eval()

    def close(self) -> None:
        for parameter, flag in zip(self._adapter.backbone.parameters(), self._before, strict=True):
            parameter.requires_grad_(flag)
