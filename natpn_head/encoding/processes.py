"""The processes that `accelerate launch` or `torchrun` started, which all make the same call."""

import os
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from natpn_head.basics.notices import require

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    def gather(self, own: T) -> list[T]:
        if self.size == 1:
            return [own]
        everyone: list[Any] = [None] * self.size
        distributed.all_gather_object(everyone, own)
        return everyone

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replaces each tensor by its sum over the processes."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, total in zip(
                tensors, flat.split([t.numel() for t in tensors]), strict=True
            ):
                tensor.copy_(total.view_as(tensor))

    def require_agreement(self, summary: Any) -> None:
        if any(other != summary for other in self.gather(summary)):
            raise ValueError(
                "The processes were given different data. Pass all rows, in the same order, in "
                "every process; fit shares them out itself."
            )


ALONE = Team()


def current_team(device: torch.device) -> Team:
    if not distributed.is_available():
        return ALONE
    if not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        threads = torch.get_num_threads()
        require("accelerate", "train").PartialState(cpu=device.type == "cpu")
        torch.set_num_threads(threads)
    if not distributed.is_initialized():
        return ALONE
    return Team(distributed.get_rank(), distributed.get_world_size())
