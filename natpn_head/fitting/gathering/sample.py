"""A bounded sample of the training rows, with running moments of those that it leaves out."""

from dataclasses import dataclass, fields, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.basics.precision import CPU
from natpn_head.data.ids import among, packed, unpacked
from natpn_head.data.rows import (
    ClassNames,
    Parts,
    Patches,
    Reading,
    StrayNames,
    Strays,
    Table,
    Unlabelled,
)
from natpn_head.density.latent_map import directions, is_embedding
from natpn_head.density.moments import Moments

Pieces = TypeVar("Pieces", Patches, Parts)
# (most rows, most bytes of latents) to fit on, and to keep for `update` and `evaluate`.
FIT_CAPACITY = (100_000, 400 * 2**20)
MEMORY_CAPACITY = (50_000, 96 * 2**20)
# Whatever the width: fewer rows could not place a class.
MIN_ROWS_PER_CLASS = 10
# A class with fewer rows is better known by its name.
ENOUGH_OF_A_CLASS = 4


@dataclass(frozen=True)
class Sample:
    """The training rows that a fit uses one by one.

    `spill` holds the running moments of the rows that did not fit: of their directions if `unit`,
    else of the latents themselves.
    """

    table: Table
    classes: int  # 0 where rows do not belong to one class each
    seen: Tensor  # the keys of all inputs, sampled or not
    spill: Moments | None = None
    unit: bool | None = None
    strays: Strays | None = None
    next_id: int = 0  # for a row that is given none; a number is never used twice
    patches: Patches | None = None  # of these pictures; a fit drops those of any that are gone
    stray_names: StrayNames | None = None
    parts: Parts | None = None  # of these rows' answers; dropped as patches are
    names: ClassNames | None = None
    unlabelled: Unlabelled | None = None  # only beside names

    @property
    def strata(self) -> Tensor:
        """Each row's class, or 0 for all where rows do not have one class each."""
        return self.table.targets if self.classes else torch.zeros_like(self.table.owners)

    def totals(self) -> Tensor:
        """How many rows each class has, counting those that were left out of the sample."""
        counts = self.strata.bincount(minlength=max(self.classes, 1))
        return counts if self.spill is None else counts + self.spill.grown(len(counts)).counts

    @property
    def rests_on_names(self) -> bool:
        """Whether the classes have names, and too few rows for the usual head."""
        if self.names is None:
            return False
        totals = self.totals()
        return bool((totals > 0).sum() < 2 or totals[self.strata].median() < ENOUGH_OF_A_CLASS)

    def keys(self) -> Tensor:
        """The hashes of the inputs whose latents it holds."""
        held = [x.keys for x in (self.table, self.unlabelled) if x is not None]
        return torch.as_tensor(torch.cat(held).unique())

    def is_named(self) -> Tensor:
        """A mask of the classes that have a name."""
        named = self.strata[:0] if self.names is None else self.names.targets
        return named.bincount(minlength=max(self.classes, 1)) > 0

    def row_weights(self) -> Tensor:
        """How many rows each sampled row stands for; 1 on average."""
        weights = self.totals()[self.strata] / self.strata.bincount()[self.strata]
        return weights / weights.mean()

    def is_embedding(self) -> bool:
        """Whether the latents are an embedding, where only direction counts, and not a table's columns."""
        if self.names is not None:
            return True
        return is_embedding(self.table.latent) if self.unit is None else self.unit

    def on(self, device: torch.device) -> "Sample":
        """A copy with the rows' readings on the device. Targets, hashes and masks stay on the CPU."""
        own = self.table.tensors()
        read = {f.name: own[f.name].to(device) for f in fields(Reading) if f.name in own}
        strays = self.strays and self.strays.map(lambda tensor: tensor.to(device))
        return replace(self, table=replace(self.table, **read), strays=strays)

    def thinned(
        self, most_rows_and_bytes: tuple[int, int], priorities: Tensor, device: torch.device = CPU
    ) -> tuple["Sample", Tensor]:
        """Cuts the sample to a capacity, evenly among classes. Also gives a mask of the rows kept.

        Rows of low priority stay. The others go into `spill`.
        """
        most, strata = capacity(most_rows_and_bytes, self.table, self.classes), self.strata
        if len(strata) <= most:
            return self, torch.ones_like(strata, dtype=torch.bool)
        ranks = ranks_within(strata, priorities)
        kept = ranks < (ranks.bincount().cumsum(0) <= most).sum()
        unit, leaving = self.is_embedding(), self.table.latent[~kept].to(device)
        points = directions(leaving) if unit else leaving
        spill = Moments.of(points, strata[~kept], max(self.classes, 1)).merge(self.spill).to(CPU)
        return replace(self, table=self.table.take(kept), spill=spill, unit=unit), kept

    def for_memory(self, device: torch.device = CPU) -> "Sample":
        """The sample, thinned to what a head remembers after its fit."""
        return self.thinned(MEMORY_CAPACITY, priorities_of(self.table), device)[0]

    def with_more_classes(self, added: int) -> "Sample":
        """Makes room for `added` new classes, which no row has yet."""
        if self.classes or not added:
            return replace(self, classes=self.classes + added)
        targets = functional.pad(self.table.targets, (0, added))
        return replace(self, table=replace(self.table, targets=targets))

    def followed_by(self, later: "Sample") -> "Sample":
        """Both samples' rows. A later row replaces the earlier row, or stray, that has its id.

        A row that comes again without a label keeps the one it has. A stray whose input is given a
        label stops being a stray.
        """
        ours, theirs = (replace(x.table, ids=x.table.row_ids()) for x in (self, later))
        theirs = replace(theirs, owners=theirs.owners + ours.next_owner())
        known = set(_identities(ours))
        is_new = torch.tensor([row not in known for row in _identities(theirs)])
        theirs = theirs.take(theirs.labelled | is_new)
        ids = unpacked(theirs.row_ids())
        ours = ours.take(~among(ours.row_ids(), ids))
        later = replace(later, table=theirs)
        both = merged([replace(self, table=ours), later]) if len(self.table) else later
        carried = ("strays", "stray_names", "names", "unlabelled")
        both = replace(both, **{name: getattr(self, name) for name in carried})
        if not len(self.table):
            both = replace(both, seen=torch.cat([self.seen, later.seen]).unique())
        if self.strays is not None:
            both = both.with_only_strays(
                ~torch.isin(self.strays.keys, theirs.keys[theirs.labelled])
            )
        if (names := both.stray_names) is not None:
            both = both.without_stray_names(among(names.ids, ids))
        return replace(both, next_id=max(self.next_id, later.next_id))

    def with_only_strays(self, chosen: Tensor) -> "Sample":
        """Keeps the strays at this mask or these indices, and only their names."""
        assert self.strays is not None
        strays, names = self.strays.take(chosen), self.stray_names
        if names is not None:
            names = names.take(torch.isin(names.keys, strays.keys))
            # Packed anew, as the padding would tell the length of an id that is gone.
            names = replace(names, ids=packed(unpacked(names.ids))) if names else None
        return replace(self, strays=strays or None, stray_names=names)

    def without_stray_names(self, is_gone: Tensor) -> "Sample":
        """Drops the names that this mask marks, and each stray that loses its last name."""
        assert self.strays is not None
        assert self.stray_names is not None
        names, keys = self.stray_names.take(~is_gone), self.strays.keys
        stays = torch.isin(keys, names.keys) | ~torch.isin(keys, self.stray_names.keys)
        return replace(self, stray_names=names).with_only_strays(stays)

    def keeping(self, classes: Tensor) -> "Sample":
        """The sample with only these classes, numbered from 0 in the order given."""
        table = self.table
        if not self.classes:
            return replace(self, table=replace(table, targets=table.targets[:, classes]))
        numbers = torch.full((self.classes,), -1).index_put_((classes,), torch.arange(len(classes)))
        table = replace(table, targets=numbers[table.targets])
        if table.logits is not None:
            table = replace(table, logits=table.logits[:, classes])
        spill = self.spill and self.spill.grown(self.classes).only(classes)
        strays = self.strays
        if strays is not None and strays.logits is not None:
            strays = replace(strays, logits=strays.logits[:, classes])
        table = table.take(table.targets >= 0)
        kept = replace(self, table=table, classes=len(classes), spill=spill, strays=strays)
        return kept.with_names_renumbered(numbers)

    def with_names_renumbered(self, numbers: Tensor) -> "Sample":
        """Gives the names of class c to class `numbers[c]`, and drops them where that is −1."""
        if self.names is None:
            return self
        names = replace(self.names, targets=numbers[self.names.targets])
        if names := names.take(names.targets >= 0):
            return replace(self, names=names)
        return replace(self, names=None, unlabelled=None)


class Sampler:
    """Takes rows as they stream in, and never holds much more than `FIT_CAPACITY`."""

    def __init__(self, classes: int, unit: bool | None = None) -> None:
        self._classes, self._unit = classes, unit
        self._spill: Moments | None = None
        self._waiting: list[Table] = []
        self._priorities: list[Tensor] = []
        self._seen: list[Tensor] = []
        self._rows = 0
        # Where the covariance of the rows that leave is taken.
        self.device = CPU

    def add(self, table: Table, keys: Tensor) -> None:
        """Takes some rows, and the hashes of all the inputs that they came from."""
        self._waiting.append(table)
        self._priorities.append(priorities_of(table))
        self._seen.append(keys)
        self._rows += len(table)
        if self._rows > 1.75 * capacity(FIT_CAPACITY, table, self._classes):
            self._thin()

    def absorb(self, sample: Sample) -> None:
        if sample.spill is not None:
            self._spill, self._unit = sample.spill.merge(self._spill), sample.unit
        self.add(sample.table, sample.seen)

    def finish(self) -> Sample | None:
        """The sample, with its rows in input order; None if nothing was added."""
        if not self._waiting:
            return None
        sample = self._thin()
        table = sample.table.take(sample.table.owners.argsort(stable=True))
        return replace(sample, table=table, seen=sample.seen.unique())

    def _thin(self) -> Sample:
        table, priorities = Table.join(self._waiting), torch.cat(self._priorities)
        self._waiting.clear()
        whole = Sample(table, self._classes, torch.cat(self._seen), self._spill, self._unit)
        sample, kept = whole.thinned(FIT_CAPACITY, priorities, self.device)
        self._waiting, self._priorities = [sample.table], [priorities[kept]]
        self._spill, self._unit, self._rows = sample.spill, sample.unit, len(sample.table)
        return sample


def _identities(table: Table) -> list[tuple[str, int]]:
    """Each row's id, with the hash of its input."""
    return list(zip(map(str, unpacked(table.row_ids())), table.keys.tolist(), strict=True))


def ranks_within(strata: Tensor, priorities: Tensor) -> Tensor:
    """Each row's place in its stratum, by rising priority, which is between 0 and 1."""
    counts, order = strata.bincount(), (strata + priorities).argsort(stable=True)
    ranks = torch.empty_like(strata)
    ranks[order] = torch.arange(len(order)) - (counts.cumsum(0) - counts)[strata[order]]
    return ranks


def merged(samples: list[Sample]) -> Sample:
    """Joins samples into one within the capacity."""
    together = Sampler(samples[0].classes)
    for sample in samples:
        together.absorb(sample)
    patches, parts = _latest([x.patches for x in samples]), _latest([x.parts for x in samples])
    return replace(together.finish() or samples[0], patches=patches, parts=parts)


def _latest(bundles: list[Pieces | None]) -> Pieces | None:
    """Joins patches or parts. Those of one input come from the last bundle that has it."""
    kept: list[Pieces] = []
    for own in (x for x in reversed(bundles) if x is not None):
        is_new = ~torch.isin(own.keys, torch.cat([own.keys[:0], *(x.keys for x in kept)]))
        kept.insert(0, own.take(is_new))
    return type(kept[0]).join(kept) if kept else None


def capacity(most_rows_and_bytes: tuple[int, int], table: Table, classes: int) -> int:
    """How many rows like the table's fit within a (rows, bytes) limit."""
    rows, size = most_rows_and_bytes
    read = [
        x for x in (table.latent, table.logits, table.layers, table.answer_layers) if x is not None
    ]
    row_bytes = sum(x.shape[1:].numel() * x.element_size() for x in read)
    return max(min(rows, size // row_bytes), MIN_ROWS_PER_CLASS * classes)


def priorities_of(table: Table) -> Tensor:
    """A pseudo-random number from 0 to 1 for each row, which does not depend on how rows were batched."""
    _, counts = table.owners.unique_consecutive(return_counts=True)
    positions = torch.arange(len(table)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    state = (table.owners * 2**24 + positions + 1).numpy().astype(np.uint64)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        state = state * np.uint64(multiplier)
        state ^= state >> np.uint64(31)
    return torch.from_numpy((state >> np.uint64(32)) / 2.0**32)
