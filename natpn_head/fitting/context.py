"""What a fit needs beside its rows. Nothing in it is global, so fits can run side by side."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from natpn_head.basics.precision import float32_by_default
from natpn_head.basics.settings import Settings


@dataclass(frozen=True)
class Context:
    """The task, settings and device of one fit. `random` gives every draw, so a seed repeats the fit."""

    task: str
    settings: Settings
    device: torch.device
    dtype: torch.dtype
    progress: bool = False
    random: torch.Generator = field(init=False, default_factory=torch.Generator)

    def __post_init__(self) -> None:
        self.random.manual_seed(self.settings.seed)


@contextmanager
def training_modes() -> Iterator[None]:
    """Switches gradients on, autocast off and the default dtype to float32, for a while."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        float32_by_default(),
    ):
        yield
