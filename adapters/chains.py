"""Takes rows out of a batch between two blocks, inside the backbone's own `forward`.

A block's hook drops rows from its output, and later blocks get their masks cut to match. After the
last block the dropped rows return as zeros, so the code that follows sees the batch that it began with.

A chain is JSON: the names of its `blocks`, and the `shared` arguments, which have no row per input.
"""

import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from natpn_adapters.taps import layer_role, listening
from natpn_adapters.tracing import agree
from natpn_head.data.rows import Reading
from natpn_head.encoding.gates import Gated, Gates

# No size that a model would have of its own, so a tensor this long has a row per input.
PROBED_ROWS = 7
# A GPU rounds this much differently from one size of batch to another.
ROUNDING = 1e-3


class NoRowLeft(BaseException):
    """Ends the backbone's `forward`. It is no `Exception`, which a model might catch."""


@dataclass
class Passage:
    """One batch on its way through a chain. `rows` are the places of those still in it, if not all."""

    owner: str
    size: int
    gates: Gates
    rows: Tensor | None = None
    # What the taps have heard, which outlives a `NoRowLeft`.
    heard: dict[str, Any] = field(default_factory=dict)


class _Running(threading.local):
    passage: Passage | None = None


_running = _Running()


class Chain:
    """Permanent hooks on a backbone's blocks. As taps do, they act only within their owner's call."""

    def __init__(self) -> None:
        self._owner = uuid.uuid4().hex
        self._handles: list[RemovableHandle] = []

    def place(self, root: nn.Module, chain: Mapping[str, Any], layers: Sequence[str]) -> None:
        """Hooks the blocks, after the taps on the `layers` among them."""
        self.remove()
        for name in chain["blocks"][chain["blocks"].index(layers[0]) :]:
            block, layer = root.get_submodule(name), layers.index(name) if name in layers else None
            before = partial(_cut_arguments, self._owner, chain["shared"])
            after = partial(_after_block, self._owner, name, layer, name == chain["blocks"][-1])
            self._handles.append(block.register_forward_pre_hook(before, with_kwargs=True))
            self._handles.append(block.register_forward_hook(after))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    @contextmanager
    def passing(self, size: int, gates: Gates) -> Iterator[Passage]:
        """Puts up the gates for a batch of this size. The body ends early if no row passes them."""
        earlier, _running.passage = _running.passage, Passage(self._owner, size, gates)
        try:
            with suppress(NoRowLeft):
                yield _running.passage
        finally:
            _running.passage = earlier


def _passage_of(owner: str) -> Passage | None:
    passage = _running.passage
    return passage if passage is not None and passage.owner == owner else None


def _cut_arguments(
    owner: str, shared: list[int | str], _: nn.Module, args: Any, kwargs: Any
) -> tuple[Any, Any] | None:
    """Keeps only the remaining rows of a block's masks, and of its other arguments per input."""
    if (passage := _passage_of(owner)) is None or (rows := passage.rows) is None:
        return None

    def cut(key: int | str, value: Any) -> Any:
        if value is None or key in shared:
            return value
        return _each_batch(value, passage.size, lambda x: x.index_select(0, rows.to(x.device)))

    return tuple(map(cut, range(len(args)), args)), {n: cut(n, x) for n, x in kwargs.items()}


def _after_block(
    owner: str, name: str, layer: int | None, is_last: bool, _: nn.Module, args: Any, output: Any
) -> Any:
    """Applies the block's gate, if it has one; and after the last block, restores the batch's size."""
    if (passage := _passage_of(owner)) is None:
        return None
    passage.heard, rows = listening.heard, passage.rows
    if layer is not None:
        pooled = passage.heard[layer_role(name)][1]
        if rows is not None:
            passage.heard[layer_role(name)] = (None, _spread(pooled, rows, passage.size))
        if layer in passage.gates:
            return _through_gate(passage, passage.gates[layer](pooled), output)
    if is_last and rows is not None:
        return _each_batch(output, len(rows), lambda x: _spread(x, rows, passage.size))
    return None


def _through_gate(passage: Passage, goes_on: list[bool], output: Any) -> Any:
    """A block's output for the rows that go on."""
    if all(goes_on):
        return output
    if not any(goes_on):
        raise NoRowLeft
    kept = torch.tensor(goes_on).nonzero()[:, 0]
    passage.rows = kept if passage.rows is None else passage.rows[kept]
    if listening.mask is not None:
        listening.mask = listening.mask[kept.to(listening.mask.device)]
    return _each_batch(output, len(goes_on), lambda x: x.index_select(0, kept.to(x.device)))


def _each_batch(value: Any, size: int, change: Callable[[Tensor], Tensor]) -> Any:
    """Changes the tensors within a value that have `size` rows."""
    return tree_map_only(Tensor, lambda x: change(x) if _has_rows(x, size) else x, value)


def _has_rows(tensor: Tensor, size: int) -> bool:
    return tensor.ndim > 1 and len(tensor) == size


def _spread(values: Tensor, rows: Tensor, size: int) -> Tensor:
    return values.new_zeros(size, *values.shape[1:]).index_put_((rows.to(values.device),), values)


def chain_of(
    root: nn.Module, blocks: Sequence[nn.Module], run: Callable[[], Any]
) -> dict[str, Any]:
    """Describes the blocks in the order in which they run, on a batch of `PROBED_ROWS` rows."""
    names = {module: name for name, module in root.named_modules()}
    fired, shared, thread = [], dict[int | str, None](), threading.get_ident()

    def note(block: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() != thread:
            return
        fired.append(names[block])
        for key, value in (*enumerate(args), *kwargs.items()):
            tensors = [x for x in tree_leaves(value) if isinstance(x, Tensor)]
            if tensors and not any(
                _has_rows(x, PROBED_ROWS) or x.shape[:1] == (1,) for x in tensors
            ):
                shared[key] = None

    handles = [block.register_forward_pre_hook(note, with_kwargs=True) for block in blocks]
    try:
        run()
    finally:
        for handle in handles:
            handle.remove()
    return {"blocks": fired, "shared": list(shared)}


def lets_rows_leave(
    whole: Reading, read: Callable[[Gates], Gated], layers: int, eps: float
) -> bool:
    """Whether the rows that go on keep the `whole` batch's reading, when one leaves at each layer.

    `eps` is that of the backbone's dtype.
    """

    def all_but_one(pooled: Tensor) -> list[bool]:
        return [row != 1 for row in range(len(pooled))]

    try:
        statistics, rest = read(dict.fromkeys(range(layers), all_but_one))
        at_once = read({0: lambda pooled: [False] * len(pooled)}).statistics
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        return False
    assert rest is not None
    stayed = whole.take([0, *range(layers + 1, len(whole))]).tensors()
    pairs = [(x, stayed[name]) for name, x in rest.tensors().items()]
    pairs += [(x, getattr(whole, name)) for own in (statistics, at_once) for name, x in own.items()]
    return all(agree(*pair, max(eps, ROUNDING)) for pair in pairs)
