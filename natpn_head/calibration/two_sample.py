"""A two-sample permutation test on mean ranks, for rows that may repeat or come in groups.

Shuffling rows between the samples shows how far their means part by chance if rows are independent.
Copies of an input, and the rows of one group, move together and part them further. So each shuffle
also gets their summed contributions, under random signs: a wild cluster bootstrap.
"""

import math
from dataclasses import dataclass, replace

import scipy
import torch
from torch import Tensor

MIN_PERMUTATIONS, MAX_PERMUTATIONS = 1999, 199_999
# Added to the correlations of ranks, so that no noise direction dominates.
RIDGE = 0.05
# Every batch meets the same reference rows, so their chance error never averages out. Counting its
# variance twice keeps the rate of false alarms for nearly every reference, not only on average.
REFERENCE_MARGIN = 2.0
# An input counts for at most this many rows of the smaller sample, lest a few popular ones hide
# what all the others do.
MAX_COPIES = 5


@dataclass(frozen=True)
class Signals:
    """One sample: named (rows, width) `blocks`, and hashes of each row's input and group.

    `design_effects` stand in for groups that are not at hand. They say, for each block, how many
    times the variance of its mean is that of independent rows.
    """

    blocks: dict[str, Tensor]
    keys: Tensor
    groups: Tensor | None = None
    design_effects: dict[str, float] | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: Tensor) -> "Signals":
        blocks = {name: block[rows] for name, block in self.blocks.items()}
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, blocks=blocks, keys=self.keys[rows], groups=groups)


def p_values(
    reference: Signals, batch: Signals, level: float, only_lower: str | None = None
) -> dict[str, float]:
    """Each block's p-value, Bonferroni-corrected. For `only_lower`, a rise counts for nothing."""
    names = list(reference.blocks)
    permutations = max(MIN_PERMUTATIONS, math.ceil(10 * len(names) / level))
    if permutations > MAX_PERMUTATIONS:
        least = 10 * len(names) / MAX_PERMUTATIONS
        raise ValueError(f"level={level} is finer than the test resolves; use {least:.1g} or more.")
    largest_share = max(
        MAX_COPIES / min(len(batch), len(reference)), 2 / len(reference.keys.unique())
    )
    batch, reference = (_with_fewer_copies(x, largest_share) for x in (batch, reference))
    keys, size = torch.cat([batch.keys, reference.keys]), len(batch)
    # An input has one value, though rounding, or the fit that held it out, gave it another.
    inverse = keys.unique(return_inverse=True)[1]
    last = torch.zeros_like(keys).scatter_reduce(0, inverse, torch.arange(len(keys)), "amax")
    both = (torch.cat([batch.blocks[name], reference.blocks[name]]) for name in names)
    blocks = [_whitened_ranks(block[last[inverse]]) for block in both]
    pooled, widths = torch.cat(blocks, 1), [block.shape[1] for block in blocks]

    own_share = len(reference) / len(keys)  # of the variance, the part that the batch causes
    weights = torch.where(torch.arange(len(keys)) < size, own_share, own_share - 1)
    contributions = pooled * weights[:, None]
    is_mostly_reference = torch.bincount(inverse, weights.double())[inverse] < 0
    margins = torch.where(is_mostly_reference, math.sqrt(REFERENCE_MARGIN), 1.0)
    clusters = [_cluster_sums(contributions * margins[:, None], keys)]
    assumed = reference.design_effects or design_effects(batch) or {}
    effects = torch.tensor([assumed.get(name, 1.0) for name in names], dtype=pooled.dtype)
    own_effects = effects.clamp(max=size)
    if batch.groups is not None:
        clusters.append(_cluster_sums(contributions[:size], batch.groups))
        own_effects = torch.ones_like(effects)
    variances = own_share * own_effects + (1 - own_share) * REFERENCE_MARGIN * effects
    widening = variances.sqrt().repeat_interleave(torch.tensor(widths))
    together = torch.cat(clusters)

    def distances(sums: Tensor) -> Tensor:
        return torch.stack([block.square().sum(-1) for block in sums.split(widths, -1)], -1)

    observed = distances(pooled[:size].sum(0))
    if only_lower in names and blocks[names.index(only_lower)][:size].sum() > 0:
        observed[names.index(only_lower)] = 0
    random = torch.Generator().manual_seed(0)
    reached = torch.ones(len(names), dtype=torch.float64)
    for chunk in torch.arange(permutations).split(1000):
        draws = torch.rand(len(chunk), len(pooled), generator=random, dtype=pooled.dtype)
        chosen = torch.zeros_like(draws).scatter_(1, draws.topk(size, sorted=False).indices, 1.0)
        signs = 2 * torch.randint(2, (len(chunk), len(together)), generator=random) - 1
        by_chance = widening * (chosen @ pooled) + signs.to(together) @ together
        reached += (distances(by_chance) >= observed * (1 - 1e-4)).sum(0)
    corrected = (len(names) * reached / (permutations + 1)).clamp(max=1)
    return dict(zip(names, corrected.tolist(), strict=True))


def design_effects(sample: Signals) -> dict[str, float] | None:
    """For each block, by what factor the groups raise the variance of its mean; None without any."""
    if sample.groups is None:
        return None
    effects = {}
    for name, block in sample.blocks.items():
        ranks = _whitened_ranks(block)
        added = _cluster_sums(ranks, sample.groups).square().sum()
        effects[name] = 1 + float(added / ranks.square().sum().clamp(min=1e-9))
    return effects


def _cluster_sums(values: Tensor, clusters: Tensor) -> Tensor:
    """The sum over each cluster of several rows, shrunk by what independent rows already explain.

    The factor is exact where a cluster's rows are all alike, and too large otherwise.
    """
    _, inverse, counts = clusters.unique(return_inverse=True, return_counts=True)
    sums = values.new_zeros(len(counts), values.shape[1]).index_add(0, inverse, values)
    shrunk: Tensor = sums * (1 - 1 / counts[:, None]).sqrt().to(sums)
    return shrunk[counts > 1]


def _with_fewer_copies(sample: Signals, largest_share: float) -> Signals:
    """Without the copies by which an input exceeds this share of the rows."""
    ordered, order = sample.keys.sort(stable=True)
    earlier_copies = torch.arange(len(order)) - torch.searchsorted(ordered, ordered)
    return sample.take(order[earlier_copies < largest_share * len(sample)].sort().values)


def _whitened_ranks(values: Tensor) -> Tensor:
    """Each column's ranks, centred and decorrelated. A single column keeps its direction."""
    ranks = torch.from_numpy(scipy.stats.rankdata(values.numpy(), axis=0))
    centred = ranks - ranks.mean(0)
    standard = centred / centred.square().mean(0).sqrt().clamp(min=1e-9)
    variances, axes = torch.linalg.eigh(standard.T @ standard / len(standard))
    whitened: Tensor = standard @ (axes / (variances + RIDGE).sqrt()) @ axes.T
    return whitened.float()
