"""Splits rows so that nothing is scored by a fit that saw it, or saw a copy of it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy
import torch
from torch import Generator, Tensor

from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.splitting.copies import copy_links

FOLDS = 5
# With so few rows, a fit without a fifth of them is much worse; twice the folds cost little there.
FEW_ROWS = 80
# Enough to place a 5% threshold within a point; further folds would only cost time.
ENOUGH_HELD_OUT = 2000
MAX_FOLD_ROWS = 5000
MIN_BUNDLES_TO_HALVE = 5


@dataclass(frozen=True)
class Folds:
    """A split of rows for cross-validation.

    `assignment` (N,) is each row's fold, or −1 for a row that is always trained on.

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
        """A mask of the rows whose scores set scales and thresholds: held-out ones, or all if none is."""
        if not self.count:
            return torch.ones_like(self.held)
        return self.held if self.fair is None else self.held & self.fair

    def or_by_row(self) -> "Folds":
        """These folds; or if no row could be held out, folds that ignore groups and copies.

        A scale that came from rows which the fit had seen would refuse all other inputs.
        """
        rows = len(self.assignment)
        if self.count or rows < 2:
            return self
        return Folds(torch.arange(rows) % FOLDS, min(rows, FOLDS))

    def scored_by(self, fold: int) -> Tensor:
        """The indices of the `scored` rows that this fold holds out."""
        return (self.scored & ((self.assignment == fold) | (not self.count))).nonzero()[:, 0]

    def across_halves(self, per_half: Tensor) -> Tensor:
        """From (2, scored rows, D), each row's entry from the half that it is not in."""
        assert self.halves is not None
        return torch.where(self.halves[0, self.scored, None], per_half[1], per_half[0])

    def beside(self, fold: int) -> Tensor:
        """A mask of another fold's rows, to validate on while `fold` stays unseen."""
        return (self.assignment == (fold - 1 if fold else 1)) & (self.count > 0)

    def training(self) -> Tensor:
        """(folds, N) masks of the rows that each fold's fit sees; one of all rows if none is held out."""
        if not self.count:
            return torch.ones_like(self.assignment, dtype=torch.bool)[None]
        return self.assignment != torch.arange(self.count)[:, None]

    def pick(self, per_fold: Tensor) -> Tensor:
        """From (folds, N, ...), each row's entry in the fold that holds it out, else the first."""
        folds = torch.where(self.held, self.assignment, 0)
        return per_fold[folds, torch.arange(len(folds))]


def make_folds(sample: Sample, random: Generator, folds: int = FOLDS) -> Folds:
    """Deals the rows into folds by class. An input's items, copies and group stay together."""
    table = sample.table
    # Near copies among the many items of inputs would tie all the inputs together. And such an
    # input has no one class to be dealt by.
    has_several = len(table.owners.unique()) < len(table)
    links = [table.keys, table.groups, *([] if has_several else copy_links(sample, random))]
    bundles = bundles_of(links)
    is_tied = torch.isin(bundles, bundles[table.was_trained_on])
    folds *= 2 if folds == FOLDS and len(table) <= FEW_ROWS else 1
    folds = max(folds, math.ceil(int((~is_tied).sum()) / MAX_FOLD_ROWS))
    assignment = deal(bundles, None if has_several else sample.strata, folds, random)
    assignment = keep_every_class(assignment.masked_fill(is_tied, -1), bundles, sample.strata)
    used, sizes = assignment[assignment >= 0].unique(return_counts=True)
    assignment = torch.where(assignment < 0, -1, torch.searchsorted(used, assignment))
    count = min(len(used), int((sizes.cumsum(0) < ENOUGH_HELD_OUT).sum()) + 1)
    made = Folds(assignment, min(len(used), FOLDS) if has_several else count)
    halves = None
    if made.count and int(bundles.max()) >= MIN_BUNDLES_TO_HALVE:
        halves = deal(bundles, sample.strata, 2, random) == torch.arange(2)[:, None]
    return replace(made, fair=_fair_share(sample, made.held, random), halves=halves)


def folds_of_all_rows(sample: Sample, random: Generator) -> Folds:
    """At most `FOLDS` folds, which between them hold out every row that can be spared."""
    dealt, table = make_folds(sample, random).assignment, sample.table
    dealt = torch.where(dealt < 0, -1, dealt % FOLDS)
    dealt = keep_every_class(dealt, bundles_of([table.keys, table.groups]), sample.strata)
    return Folds(dealt, int(dealt.max()) + 1)


def bundles_of(links: list[Tensor]) -> Tensor:
    """Numbers the sets of rows that share a value in any of `links`, in order of appearance."""
    rows = np.arange(len(links[0]))
    firsts = []
    for link in links:
        _, first, inverse = np.unique(link.numpy(), return_index=True, return_inverse=True)
        firsts.append(first[inverse])
    edges = (np.tile(rows, len(links)), np.concatenate(firsts))
    graph = scipy.sparse.coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(rows),) * 2)
    return torch.from_numpy(
        scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    ).long()


def deal(bundles: Tensor, strata: Tensor | None, folds: int, random: Generator) -> Tensor:
    """Each row's fold, after dealing shuffled bundles of rows out like cards, one class after another."""
    count = int(bundles.max()) + 1
    order = torch.randperm(count, generator=random)
    if strata is not None:
        stratum = torch.zeros(count, dtype=torch.long).scatter_reduce(0, bundles, strata, "amax")
        shuffled_strata = torch.randperm(int(strata.max()) + 1, generator=random)
        order = order[shuffled_strata[stratum[order]].argsort(stable=True)]
    return (order.argsort() % folds)[bundles]


def keep_every_class(assignment: Tensor, bundles: Tensor, strata: Tensor) -> Tensor:
    """Takes out of its fold any bundle with a class that no other fold has, so that every fit sees it."""
    pairs = torch.stack([strata, assignment], 1).unique(dim=0)
    alone = pairs[:, 0].bincount()[strata] == 1
    return assignment.masked_fill(torch.isin(bundles, bundles[alone]), -1)


def _fair_share(sample: Sample, held: Tensor, random: Generator) -> Tensor:
    """Thins the `held` rows until the classes have the shares that they have among all rows.

    They differ because sampling evens the classes out, and because rows that the backbone was
    trained on cannot be held out.
    """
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
