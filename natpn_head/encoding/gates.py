"""Gates between a backbone's blocks, at which some rows of a batch stop and the others go on."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from natpn_head.data.rows import Reading

# The entry of an adapter's plan that asks for early exits.
EARLY_EXIT = "early_exit"

# By a layer's index in `Reading.layers`. From that pooled layer of the rows that are still in the
# batch, a gate says of each whether it goes on.
Gates = Mapping[int, Callable[[Tensor], list[bool]]]


class Depth(NamedTuple):
    """One of `Reading.layers`: the output of block number `block` of `blocks`, counted from 1."""

    block: int
    blocks: int
    width: int


class Gated(NamedTuple):
    """The shift statistics of all rows, and the reading of those that passed every gate, if any did."""

    statistics: dict[str, Tensor]
    rest: Reading | None


@runtime_checkable
class StopsEarly(Protocol):
    """An adapter that can run some rows through only the first blocks of its backbone."""

    def depths(self) -> list[Depth]:
        """Where each of its earlier layers lies."""

    def read_gated(self, batch: Mapping[str, Any], statistics: bool, gates: Gates) -> Gated:
        """`read` of a pooled latent, in which no block runs for a row that a gate has stopped."""


def cannot_exit(cause: str) -> ValueError:
    return ValueError(f"early_exit=True {cause}. Attach without it.")
