"""Kernel densities on the training rows, or on k-means centres of them."""

import math
from typing import Self

import torch
from torch import Tensor

from natpn_head.density import Density
from natpn_head.density.clusters import clusters
from natpn_head.density.latent_map import directions
from natpn_head.density.mixture import Mixture
from natpn_head.density.moments import group_means
from natpn_head.evidence.term import DensityTerm, Training, Views

# They set the size and the latency.
MAX_NUMBERS, MAX_NUMBERS_WITHOUT_CLASSES = 2**18, 2**22
USEFUL_KERNELS, MAX_KERNELS = 1024, 8192
ROWS_PER_KERNEL = 10
# 2σ² of a kernel, as a share of the typical squared gap to a neighbour, and its floor as a share
# of the whole spread. The floor keeps a dense low-dimensional cloud smooth.
KERNEL_WIDTH, MIN_KERNEL_WIDTH = 0.1, 0.01


class Neighbours(DensityTerm):
    name = "neighbours"

    def forward(self, views: Views) -> Tensor:
        return self.density.forward(views.plain)

    @classmethod
    def fit(cls, training: Training) -> Self:
        return cls(_kernels(training.views.plain, training))


class Directions(DensityTerm):
    """On the direction of a whitened embedding, where there are no classes to contrast."""

    name = "direction"

    def forward(self, views: Views) -> Tensor:
        return self.density.forward(directions(views.whitened))

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        if not training.latent_map.unit or training.classes is not None:
            return None
        return cls(_kernels(directions(training.views.whitened), training))


def _kernel_count(training: Training) -> int:
    width = training.views.whitened.shape[1]
    if training.classes is None:
        return min(MAX_NUMBERS_WITHOUT_CLASSES // width, MAX_KERNELS)
    # With hundreds of classes the mixture is already as fine as these kernels could be.
    least = USEFUL_KERNELS if 4 * len(training.moments.counts) <= USEFUL_KERNELS else 1
    return min(max(MAX_NUMBERS // width, least), MAX_KERNELS)


def _kernels(points: Tensor, training: Training) -> Density:
    most, random = _kernel_count(training), training.random
    centres = points[torch.randperm(len(points), generator=random)[: ROWS_PER_KERNEL * most]]
    if len(centres) > most:
        nearby = clusters(centres, random, most, rounds=2)
        centres = group_means(centres, nearby, int(nearby.max()) + 1)
    whole = float(points.var(0, correction=0).sum()) or 1.0
    gaps = torch.cdist(centres[:512], centres).square()
    nearest = gaps.masked_fill(gaps < 1e-4 * whole, math.inf).amin(1).median().nan_to_num(posinf=0)
    width = max(KERNEL_WIDTH * float(nearest), MIN_KERNEL_WIDTH * whole)
    return Density(Mixture.round(centres, width / 2))
