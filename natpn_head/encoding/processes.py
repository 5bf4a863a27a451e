"""The processes that `accelerate launch` or `torchrun` started, which all make the same call."""

import itertools
import os
import time
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed

from natpn_head.basics.notices import require, warn

T = TypeVar("T")
# How long a process waits for the others to make the same call. Well within a barrier's patience.
WAIT_SECONDS = 60.0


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

    def from_first(self, own: T) -> T:
        """What rank 0 passed. Its tensors should be on the CPU."""
        if self.size == 1:
            return own
        sent = [None if self.rank else own]
        distributed.broadcast_object_list(sent)
        return cast(T, sent[0])

    def agrees_on(self, summary: Any) -> bool:
        return all(other == summary for other in self.gather(summary))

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
        if not self.agrees_on(summary):
            raise ValueError(
                "The processes were given different data. Pass all rows, in the same order, in "
                "every process; fit shares them out itself."
            )


ALONE = Team()


def assemble(verb: str, device: torch.device) -> Team:
    """All processes if they all make this call in time; else this one alone, with a warning."""
    if not distributed.is_available():
        return ALONE
    size = int(os.environ.get("WORLD_SIZE", "1"))
    size = distributed.get_world_size() if distributed.is_initialized() else size
    if size == 1:
        return ALONE
    if not _all_come(_store(device), size):
        warn(
            f"Not all {size} processes called {verb} within {WAIT_SECONDS:g} s, so this one goes on "
            f"alone, and the others will not have its head. For one head in all, call {verb} in "
            "each, after a barrier if some are slow."
        )
        return ALONE
    _connect(device)
    return Team(distributed.get_rank(), size)


def _connect(device: torch.device) -> None:
    if not distributed.is_initialized():
        threads = torch.get_num_threads()
        require("accelerate", "train").PartialState(cpu=device.type == "cpu")
        torch.set_num_threads(threads)


def _store(device: torch.device) -> Any:
    """The group's keys and values. Until there is a group, torchrun's: making one waits for all."""
    if (
        not distributed.is_initialized()
        and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    ):
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return distributed.TCPStore(*address)  # type: ignore[attr-defined]
    _connect(device)
    return distributed.distributed_c10d._get_default_store()


def _all_come(store: Any, size: int) -> bool:
    """A roll call, which unlike a collective can be given up. Its first verdict binds everyone."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    calls = (f"natpn/{attempt}/{number}" for number in itertools.count())
    verdict = next(call for call in calls if not store.check([call]))
    deadline = time.monotonic() + WAIT_SECONDS
    is_last = store.add(f"{verdict}/present", 1) == size
    while not (is_last or store.check([verdict]) or time.monotonic() > deadline):
        time.sleep(0.01)
    return bool(store.compare_set(verdict, "", "all" if is_last else "some") == b"all")
