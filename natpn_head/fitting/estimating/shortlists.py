"""The softmax loss over very many classes, at a cost that does not grow with their number.

Rows are taken in blocks, and each block meets only a shortlist: its own classes, and those that its
rows are most like. The other classes' mean stands for all of them.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.density.latent_map import directions
from natpn_head.density.moments import group_means

BLOCK_ROWS, LISTED, BLOCKS_AT_ONCE = 64, 128, 16
# With fewer classes, a shortlist would save little.
MANY_CLASSES = 256
# On the cosines to the classes' means, from which the likely ones are chosen.
SHARPNESS = 10.0


@dataclass(frozen=True)
class Shortlists:
    """Rows in G blocks of R, each with K classes. The last block is filled up with repeats."""

    points: Tensor  # (G, R, 1 + rank), with a one for the bias
    columns: Tensor  # (G, K)
    targets: Tensor  # (G · R,), as places in `columns`
    # (N,): where each row lies among the blocks.
    places: Tensor

    @classmethod
    def of(cls, points: Tensor, variances: Tensor, classes: Tensor, count: int) -> Self:
        """The shortlists for centred points, whose columns have these variances."""
        # Lest a few wide columns decide which classes are alike.
        tamed = points * (variances + variances.mean()).rsqrt()
        order = classes.argsort(stable=True)
        blocks = torch.cat([order, order[-1:].expand(-len(order) % BLOCK_ROWS)]).view(
            -1, BLOCK_ROWS
        )
        means, lists = directions(group_means(tamed, classes, count)), []
        for rows in blocks:
            likeness = (SHARPNESS * directions(tamed[rows]) @ means.T).softmax(1).sum(0)
            lists.append(likeness.index_fill(0, classes[rows], math.inf).topk(LISTED).indices)
        columns = torch.stack(lists)
        targets = (classes[blocks][..., None] == columns[:, None]).byte().argmax(-1).flatten()
        padded = functional.pad(points[blocks], (1, 0), value=1.0)
        return cls(padded, columns, targets, order.argsort())

    def losses(self, coefficients: Tensor) -> Tensor:
        """The (fits, N) losses under (fits, 1 + rank, classes) coefficients."""
        each = []
        for own in coefficients:
            others = own.shape[1] - LISTED
            logits = _ListedLogits.apply(own.T.contiguous(), self)
            rest = ((self.points @ own.sum(1)) - logits.sum(-1)) / others + math.log(others)
            logits = torch.cat([logits, rest[..., None]], -1).flatten(0, 1)
            each.append(functional.cross_entropy(logits, self.targets, reduction="none"))
        return torch.stack(each)[:, self.places]


class _ListedLogits(torch.autograd.Function):
    """From (classes, 1 + rank) weights to the (G, R, K) logits of each block's own shortlist.

    It takes a few blocks at a time, since all blocks' weights at once take longer to allocate than to
    use. Gradients are added block by block, or a GPU would sum them in no fixed order.
    """

    @staticmethod
    def forward(ctx: Any, weights: Tensor, lists: Shortlists) -> Tensor:
        ctx.groups = lists.points.split(BLOCKS_AT_ONCE), lists.columns.split(BLOCKS_AT_ONCE)
        ctx.shape, groups = weights.shape, zip(*ctx.groups, strict=True)
        return torch.cat([points @ functional.embedding(own, weights).mT for points, own in groups])

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None]:
        total = slopes.new_zeros(ctx.shape)
        for slope, points, columns in zip(slopes.split(BLOCKS_AT_ONCE), *ctx.groups, strict=True):
            for own, gradient in zip(columns, slope.mT @ points, strict=True):
                total.index_add_(0, own, gradient)
        return total, None
