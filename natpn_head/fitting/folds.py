"""Splits rows so that nothing is scored by a fit that saw it, or saw a copy of it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Generator, Tensor

from natpn_head.fitting.copies import copy_links
from natpn_head.fitting.sample import Sample

FOLDS = 5
# With so few rows, a fit without a fifth of them is much worse; twice the folds cost little there.
FEW_ROWS = 80
# Enough to place a 5% threshold within a point; further folds would only cost time.
ENOUGH_HELD_OUT = 2000
MAX_FOLD_ROWS = 5000
MIN_BUNDLES_TO_HALVE = 5


@dataclass(frozen=True)
class Folds:
    """`assignment` (N,) is each row's fold, or −1 for a row that is always trained on.

    Only the first `count` folds are used; with none, no row could be spared.
    """

    assignment: Tensor
    count: int
    # (N,) mask of held-out rows in which the classes have their shares among all rows.
    fair: Tensor | None = None
    # (2, N) masks that share out all rows; None where they are too few.
    halves: Tensor | None = None

    @property
    def held(self) -> Tensor:
        return (self.assignment >= 0) & (self.assignment < self.count)

    @property
    def scored(self) -> Tensor:
        """The rows that set scales: the held-out ones, or all where there are none."""
        if not self.count:
            return torch.ones_like(self.held)
        return self.held if self.fair is None else self.held & self.fair

    def or_by_row(self) -> "Folds":
        """Where no row can be spared for thresholds, a scale from rows seen would refuse all others."""
        rows = len(self.assignment)
        if self.count or rows < 2:
            return self
        return Folds(torch.arange(rows) % FOLDS, min(rows, FOLDS))

    def scored_by(self, fold: int) -> Tensor:
        """The indices of those of them that this fold's fit scores."""
        return (self.scored & ((self.assignment == fold) | (not self.count))).nonzero()[:, 0]

    def across_halves(self, per_half: Tensor) -> Tensor:
        """From (2, scored rows, D), each row's entry from the half that it is not in."""
        assert self.halves is not None
        return torch.where(self.halves[0, self.scored, None], per_half[1], per_half[0])

    def beside(self, fold: int) -> Tensor:
        """Another fold's rows, to validate on while `fold` stays unseen."""
        return (self.assignment == (fold - 1 if fold else 1)) & (self.count > 0)

    def training(self) -> Tensor:
        """(folds, N) masks; one fold of all rows where none is held out."""
        if not self.count:
            return torch.ones_like(self.assignment, dtype=torch.bool)[None]
        return self.assignment != torch.arange(self.count)[:, None]

    def pick(self, per_fold: Tensor) -> Tensor:
        """From (folds, N, ...), each row's entry in the fold that holds it out, else the first."""
        folds = torch.where(self.held, self.assignment, 0)
        return per_fold[folds, torch.arange(len(folds))]


def make_folds(sample: Sample, per_position: bool, random: Generator, folds: int = FOLDS) -> Folds:
    table = sample.table
    links = [table.keys, table.groups, *([] if per_position else copy_links(sample, random))]
    bundles = bundles_of(links)
    pinned = torch.isin(bundles, bundles[table.pinned])
    folds *= 2 if folds == FOLDS and len(table) <= FEW_ROWS else 1
    folds = max(folds, math.ceil(int((~pinned).sum()) / MAX_FOLD_ROWS))
    assignment = deal(bundles, None if per_position else sample.strata, folds, random)
    assignment = keep_every_class(assignment.masked_fill(pinned, -1), bundles, sample.strata)
    used, sizes = assignment[assignment >= 0].unique(return_counts=True)
    assignment = torch.where(assignment < 0, -1, torch.searchsorted(used, assignment))
    count = min(len(used), int((sizes.cumsum(0) < ENOUGH_HELD_OUT).sum()) + 1)
    made = Folds(assignment, min(len(used), FOLDS) if per_position else count)
    halves = None
    if made.count and int(bundles.max()) >= MIN_BUNDLES_TO_HALVE:
        halves = deal(bundles, sample.strata, 2, random) == torch.arange(2)[:, None]
    return replace(made, fair=_fair_share(sample, made.held, random), halves=halves)


def bundles_of(links: list[Tensor]) -> Tensor:
    """Numbers the sets of rows that share a value in any of `links`, in order of appearance."""
    rows = np.arange(len(links[0]))
    firsts = []
    for link in links:
        _, first, inverse = np.unique(link.numpy(), return_index=True, return_inverse=True)
        firsts.append(first[inverse])
    edges = (np.tile(rows, len(links)), np.concatenate(firsts))
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(rows),) * 2)
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


def deal(bundles: Tensor, strata: Tensor | None, folds: int, random: Generator) -> Tensor:
    """Deals shuffled bundles out like cards, one stratum after another."""
    count = int(bundles.max()) + 1
    order = torch.randperm(count, generator=random)
    if strata is not None:
        stratum = torch.zeros(count, dtype=torch.long).scatter_reduce(0, bundles, strata, "amax")
        shuffled_strata = torch.randperm(int(strata.max()) + 1, generator=random)
        order = order[shuffled_strata[stratum[order]].argsort(stable=True)]
    return (order.argsort() % folds)[bundles]


def keep_every_class(assignment: Tensor, bundles: Tensor, strata: Tensor) -> Tensor:
    """Never holds out a fold's bundles of a class that has no rows elsewhere."""
    pairs = torch.stack([strata, assignment], 1).unique(dim=0)
    alone = pairs[:, 0].bincount()[strata] == 1
    return assignment.masked_fill(torch.isin(bundles, bundles[alone]), -1)


def _fair_share(sample: Sample, held: Tensor, random: Generator) -> Tensor:
    """Sampling evens the classes out, and pinning favours new ones; this thins that away."""
    strata = sample.strata[held]
    if not len(strata):
        return held
    weights = (sample.totals()[strata] / strata.bincount()[strata]).sort()
    mass = weights.values.cumsum(0)
    typical = weights.values[torch.searchsorted(mass, 0.9 * mass[-1])]
    # The margin spares the unevenness that dealing alone leaves.
    chance = torch.empty_like(mass).scatter_(0, weights.indices, weights.values / typical)
    chance[chance > 0.8] = 1
    return held.masked_scatter(held, torch.rand(len(strata), generator=random) < chance)
