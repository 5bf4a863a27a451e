"""A few rounds of k-means, to stand for many points with few."""

import torch
from torch import Generator, Tensor

from natpn_head.density.moments import group_means


def clusters(points: Tensor, random: Generator, count: int, rounds: int = 5) -> Tensor:
    """Each point's cluster, numbered from 0 without gaps."""
    centres = points[torch.randperm(len(points), generator=random)[:count]]
    for _ in range(rounds):
        nearest = torch.cat([torch.cdist(part, centres).argmin(1) for part in points.split(4096)])
        _, assignment = nearest.unique(return_inverse=True)
        centres = group_means(points, assignment, int(assignment.max()) + 1)
    return torch.as_tensor(assignment)
