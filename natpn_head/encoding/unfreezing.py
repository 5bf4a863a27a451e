"""Which of the backbone's weights train, and in which mode its modules run."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral

from torch import nn

from natpn_head.adapter import Adapter
from natpn_head.encoding.fingerprint import all_modules


@contextmanager
def in_eval_mode(backbone: nn.Module) -> Iterator[None]:
    """Puts the backbone in eval mode for a while, and then each module back in its own mode."""
    training = [module for module in all_modules(backbone) if module.training]
    if training:
        backbone.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


class Unfreezer:
    """Lets some of a backbone's weights train, and can restore the user's `requires_grad` flags."""

    def __init__(self, adapter: Adapter, outer: "Unfreezer | None" = None) -> None:
        """If an `outer` one has already changed the flags, the user's own are taken from it."""
        self._adapter = adapter
        self._before = [parameter.requires_grad for parameter in adapter.backbone.parameters()]
        self._own: list[bool] = self._before if outer is None else outer._own

    def unfreeze(self, blocks: int | None) -> list[nn.Parameter]:
        """Lets the last `blocks` blocks train, or all with None, and gives the weights that now do.

        If the user has frozen only some weights, as LoRA does, those stay frozen.
        """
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
        """Switches to train mode, except in frozen modules, whose BatchNorm statistics must not move."""
        self._adapter.backbone.train()
        for module in self._adapter.backbone.modules():
            flags = [parameter.requires_grad for parameter in module.parameters()]
            if flags and not any(flags):
                module.eval()

    def restore(self) -> None:
        for parameter, flag in zip(self._adapter.backbone.parameters(), self._before, strict=True):
            parameter.requires_grad_(flag)
