"""Encodes inputs in the background, and batches those of similar length together."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from natpn_head.adapter import Adapter, Encoded
from natpn_head.data.rows import Batch, Inputs, Reading, Scored
from natpn_head.data.source import Source
from natpn_head.encoding.processes import ALONE, Team
from natpn_head.layouts import WHOLE, Layout

T = TypeVar("T")
Counted = TypeVar("Counted", Batch, Scored)
MOST_THREADS = 8
# With fewer tokens in a batch, a CPU spends much of its time on the steps that every pass repeats.
FULL_TOKENS = 2048


@dataclass(frozen=True)
class Pass:
    """The settings of one pass over some inputs.

    `keyed` asks for a hash of each input, and `statistics` for those of the shift signal. `team` is
    the processes that share the inputs. With `fills`, a batch of short texts on a CPU may outgrow
    `batch_size`, up to `FULL_TOKENS`.
    """

    batch_size: int
    progress: bool
    layout: Layout = WHOLE
    keyed: bool = False
    statistics: bool = False
    cache_dir: Path | None = None
    team: Team = ALONE
    fills: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.batch_size, Integral) or self.batch_size < 1:
            raise ValueError(f"batch_size={self.batch_size!r} is not valid; use 1 or more.")

    def watched(self, batches: Iterator[Counted], source: Source) -> Iterator[Counted]:
        """Shows a progress bar on standard error while the batches go by, unless there is just one."""
        is_trivial = not self.keyed and source.size is not None and source.size <= self.batch_size
        if not self.progress or self.team.rank or is_trivial:
            yield from batches
            return
        total = source.size and -(-source.size // self.team.size)
        with tqdm(total=total, desc="Reading", unit=" inputs", delay=0 if self.keyed else 1) as bar:
            for batch in batches:
                bar.update(len(batch.inputs))
                yield batch


class Pending(NamedTuple):
    """A batch that is ready for the backbone."""

    indices: list[int]
    labels: list[Any]
    rows: list[Encoded]
    keys: Tensor | None = None

    def take(self, places: list[int]) -> "Pending":
        """The inputs at these places in the batch."""
        columns: list[list[Any]] = [self.indices, self.labels, self.rows]
        indices, labels, rows = ([x[i] for i in places] for x in columns)
        return Pending(indices, labels, rows, None if self.keys is None else self.keys[places])

    def inputs(self) -> Inputs:
        truncated = torch.tensor([row.truncated for row in self.rows])
        return Inputs(indices=torch.tensor(self.indices), keys=self.keys, truncated=truncated)

    def with_reading(self, reading: Reading, layout: Layout) -> Batch:
        """The batch's items, once the backbone has read it."""
        return layout.split(reading, self.rows, self.inputs())._replace(labels=self.labels)


def digest(*chunks: Any) -> int:
    """A signed 64-bit hash of buffers."""
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return int.from_bytes(hasher.digest()[:8], "little", signed=True)


def raw_bytes(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def key_of(tensors: Mapping[str, Tensor]) -> int:
    """The hash by which a preprocessed input is recognised again."""
    described = repr([(name, tuple(x.shape), x.dtype) for name, x in tensors.items()])
    return digest(described.encode(), *map(raw_bytes, tensors.values()))


def encoded_batches(adapter: Adapter, source: Source, run: Pass) -> Iterator[Pending]:
    """Preprocesses this process's share of the inputs, and yields them in batches of like size."""
    length = max(run.batch_size, adapter.lookahead)

    def windows() -> Iterator[Pending]:
        numbered = source.numbered(run.team.rank, run.team.size)
        while window := list(itertools.islice(numbered, length)):
            indices = [index for index, _ in window]
            items = [item for _, (item, _) in window]
            rows = _encode_on_threads(adapter, items, indices, run.layout)
            keys = torch.tensor([key_of(row.tensors) for row in rows]) if run.keyed else None
            yield Pending(indices, [label for _, (_, label) in window], rows, keys)

    is_short = source.size is not None and source.size <= length
    for window in windows() if is_short else _ahead(windows()):
        run.layout.prepare(adapter, max(window.rows[:8], key=lambda row: row.size))
        is_on_cpu = len(window.rows) > 1 and adapter.placement()[0].type == "cpu"
        padding = adapter._cpu_padding if is_on_cpu else math.inf
        room = FULL_TOKENS if run.fills and padding < math.inf else 0
        batches = similar_rows(adapter, window.rows, run.batch_size, padding, room)
        yield from map(window.take, batches)


def encode_rows(
    adapter: Adapter, items: Sequence[Any], indices: Sequence[int], layout: Layout
) -> list[Encoded]:
    """Preprocesses inputs. An error names the row, by its entry in `indices`."""
    try:
        return layout.encode(adapter, items)
    except ValueError:
        for index, item in zip(indices, items, strict=True):
            try:
                layout.encode(adapter, [item])
            except ValueError as error:
                raise ValueError(f"Row {index}: {error}") from error
        raise


def _encode_on_threads(
    adapter: Adapter, items: Sequence[Any], indices: Sequence[int], layout: Layout
) -> list[Encoded]:
    """`encode_rows`, on several threads if the inputs are pictures.

    Pillow decodes and resizes without Python's lock, so pictures are shared among threads.
    """
    threads = min(len(items), torch.get_num_threads(), MOST_THREADS)
    if threads < 2 or not (adapter.plan and adapter.takes_images()) or torch.is_tensor(items[0]):
        return encode_rows(adapter, items, indices, layout)

    def encode(item: Any, index: int) -> Encoded:
        return encode_rows(adapter, [item], [index], layout)[0]

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(encode, items, indices))


def similar_rows(
    adapter: Adapter,
    rows: Sequence[Encoded],
    most: int,
    most_padding: float = math.inf,
    room: int = 0,
) -> list[list[int]]:
    """Sorts rows into batches that need little padding, and gives their indices.

    A batch has more than `most` rows only while it has `room` for their tokens.
    """
    lengths = [row.size / len(row.tensors) for row in rows]
    kinds: dict[str, list[int]] = {}
    for index in sorted(range(len(rows)), key=lengths.__getitem__):
        kinds.setdefault(repr(adapter.batch_key(rows[index])), []).append(index)
    batches: list[list[int]] = []
    for kind in kinds.values():
        count, real = 0, 0.0
        for index in kind:
            is_full = count >= most and (count + 1) * max(lengths[index], 1) > room
            if not count or is_full or count * lengths[index] - real > most_padding:
                batches.append([])
                count, real = 0, 0.0
            batches[-1].append(index)
            count, real = count + 1, real + lengths[index]
    return batches


def _ahead(items: Iterator[T]) -> Iterator[T]:
    """Makes the next item in a thread while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(lambda: next(items, None))
        while (item := coming.result()) is not None:
            coming = pool.submit(lambda: next(items, None))
            yield item
