"""A few rounds of k-means, to place the components of a density."""

import torch
from torch import Generator, Tensor

from natpn_head.density.moments import group_means

ROWS_PER_CLUSTER, MAX_CLUSTERS = 100, 16


def clusters(points: Tensor, random: Generator, count: int = 0, rounds: int = 5) -> Tensor:
    """Each point's cluster, numbered from 0 without gaps. By default `count` suits the rows."""
    count = count or min(max(len(points) // ROWS_PER_CLUSTER, 1), MAX_CLUSTERS)
    centres = points[torch.randperm(len(points), generator=random)[:count]]
    for _ in range(rounds):
        nearest = torch.cat([torch.cdist(part, centres).argmin(1) for part in points.split(4096)])
        _, assignment = nearest.unique(return_inverse=True)
        centres = group_means(points, assignment, int(assignment.max()) + 1)
    return torch.as_tensor(assignment)
