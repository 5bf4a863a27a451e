"""Candidates for new classes: clusters of the inputs that are probably new."""

import numpy as np
import torch
from torch import Tensor

from natpn_head.basics.precision import float32_by_default, full_products
from natpn_head.data.rows import at_most
from natpn_head.density.latent_map import directions
from natpn_head.density.moments import group_means
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.review.junk import far_and_lone, is_like_a_stray, kinds_of
from natpn_head.review.novelty import novelty_of
from natpn_head.review.space import Space, nearest
from natpn_head.review.traffic import Traffic

MIN_GROUP, MAX_GROUPS, MAX_SEEDS = 5, 200, 3000
# An input starts a group if it is this likely to be new, and may join one if it is that likely.
SEED_CHANCE, JOIN_CHANCE = 0.5, 0.03
# A member lies as near to its centre as this share of the known rows do to theirs, with some
# slack. The slack is a factor on the cosine for embeddings, and on the distance for tables.
MEMBER_QUANTILE, COSINE_SLACK, DISTANCE_SLACK = 0.95, 0.8, 1.75
# Two clusters are one class if their centres' cosine is higher; or for tables, if they are fewer
# deviations apart. The halves of one Gaussian are 2.7 apart.
SAME_COSINE, SAME_DEVIATIONS = 0.6, 4.0
ROUNDS = 3


@float32_by_default()
@full_products()
def new_groups(traffic: Traffic, sample: Sample) -> tuple[Tensor, Tensor]:
    """Clusters the items that are probably new.

    Gives each item's group, numbered from the largest, or −1; and its distance from that group's
    centre.
    """
    first, places = traffic.distinct()
    traffic, space = traffic.take(first), Space.of(sample)
    chances, points = novelty_of(traffic, sample).chances, space.points(traffic.latent)
    is_junk = far_and_lone(sample, traffic.latent)[1] | is_like_a_stray(sample, traffic.latent)
    chances[is_junk | ~traffic.readable] = 0
    unit, kinds = space.latent_map.unit, kinds_of(sample).unique(return_inverse=True)[1]
    known = _gaps(space.known, space.known, kinds, unit, leave_out=True)
    reach = _reach(known.gather(1, kinds[:, None])[:, 0], unit)
    to_known = _gaps(points, space.known, kinds, unit).amin(1)
    groups = _seeded(points, chances, reach, unit)
    gaps = torch.zeros(len(points))
    for _ in range(ROUNDS):
        if not (groups >= 0).any():
            break
        gaps, closest = _gaps(points, points, groups, unit, leave_out=True).min(1)
        joins = (chances > JOIN_CHANCE) & (gaps < reach) & (gaps < to_known)
        groups = _tidied(closest.masked_fill(~joins, -1), chances)
    groups = groups[places]
    sizes = groups[groups >= 0].bincount()
    ranks = torch.cat([sizes.argsort(descending=True, stable=True).argsort(), torch.tensor([-1])])
    return ranks[groups], gaps[places]


def _gaps(
    queries: Tensor, points: Tensor, groups: Tensor, unit: bool, leave_out: bool = False
) -> Tensor:
    """(Q, groups) distances to the centres. With `leave_out`, no point counts towards its own."""
    inside = groups >= 0
    means = group_means(points[inside], groups[inside], int(groups.max()) + 1)
    gaps = torch.cdist(queries, directions(means) if unit else means)
    if leave_out:
        own, rows = groups[inside], inside.nonzero()[:, 0]
        sizes = own.bincount()[own, None]
        rest = (sizes * means[own] - points[rows]) / (sizes - 1)
        gaps[rows, own] = (points[rows] - (directions(rest) if unit else rest)).norm(dim=1)
    return gaps.nan_to_num(torch.inf, torch.inf)


def _reach(gaps: Tensor, unit: bool) -> float:
    """How far from its centre a member may lie, from the known rows' distances to their own centres."""
    if not gaps.isfinite().any():
        return 1.0
    usual = float(gaps[gaps.isfinite()].quantile(MEMBER_QUANTILE))
    if not unit:
        return DISTANCE_SLACK * usual
    # Unrelated directions have a cosine near 0, which must never be enough.
    return float((2 - 2 * max(COSINE_SLACK * (1 - usual**2 / 2), 0.15)) ** 0.5)


def _seeded(points: Tensor, chances: Tensor, reach: float, unit: bool) -> Tensor:
    """The first groups: clusters of the items that are likely new and not alone. Others get −1."""
    groups, seeds = torch.full((len(points),), -1), (chances > SEED_CHANCE).nonzero()[:, 0]
    seeds = seeds[at_most(len(seeds), MAX_SEEDS)]
    if len(seeds) >= MIN_GROUP:  # lone inputs would each take a cluster
        around = points[seeds][nearest(points[seeds], points[seeds], MIN_GROUP)[1][:, 1:]].mean(1)
        gaps = (points[seeds] - (directions(around) if unit else around)).norm(dim=1)
        seeds = seeds[gaps < reach]
    if len(seeds) >= MIN_GROUP:
        groups[seeds] = _merged(points[seeds], _clustered(points[seeds]), unit)
    return groups


def _clustered(points: Tensor) -> Tensor:
    """Each point's cluster, by k-means from a cut of Ward's tree. The silhouette chooses the cut."""
    from scipy.cluster.hierarchy import fcluster, ward
    from scipy.spatial.distance import squareform
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    distances = torch.cdist(points, points).fill_diagonal_(0).numpy()
    tree = ward(squareform(distances, checks=False))
    most = min(len(points) // MIN_GROUP, MAX_GROUPS)
    best = (-np.inf, torch.zeros(len(points), dtype=torch.long))
    for count in np.unique(np.geomspace(2, max(most, 2), 24).round()):
        cut = torch.from_numpy(fcluster(tree, count, "maxclust")).long() - 1
        if cut.any():
            start = group_means(points, cut, int(cut.max()) + 1).numpy()
            found = KMeans(len(start), init=start, max_iter=10, random_state=0).fit_predict(points)
            quality = silhouette_score(distances, found, metric="precomputed")
            best = max(best, (quality, torch.from_numpy(found).long()), key=lambda pair: pair[0])
    return best[1]


def _merged(points: Tensor, groups: Tensor, unit: bool) -> Tensor:
    """Joins clusters that are parts of one class, since the silhouette never chooses a single cluster."""
    while True:
        numbers, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
        means = group_means(points, groups, len(numbers))
        if unit:
            excess = directions(means) @ directions(means).T - SAME_COSINE
        else:
            excess = SAME_DEVIATIONS - _separations(points - means[groups], groups, means, sizes)
        first, second = divmod(int(excess.fill_diagonal_(-1).argmax()), len(numbers))
        if excess[first, second] <= 0:
            return torch.as_tensor(groups)
        groups = groups.masked_fill(groups == second, first)


def _separations(residuals: Tensor, groups: Tensor, means: Tensor, sizes: Tensor) -> Tensor:
    """(G, G) distances between centres, in deviations along the line between them."""
    lines = means[:, None] - means
    gaps = (residuals[groups == g] @ directions(own).T for g, own in enumerate(lines))
    along = torch.stack([own.square().sum(0) for own in gaps])
    variances = (along + along.T) / (sizes[:, None] + sizes - 2).clamp(min=1)
    # Two means of the same cloud differ by this much.
    noise = residuals.square().sum(1).mean() * (1 / sizes[:, None] + 1 / sizes)
    return ((lines.square().sum(-1) - noise).clamp(min=0) / variances.clamp(min=1e-12)).sqrt()


def _tidied(groups: Tensor, chances: Tensor) -> Tensor:
    """Drops the groups that are small or mostly familiar, and numbers the others from 0."""
    sizes = (groups + 1).bincount()
    keeps = (sizes >= MIN_GROUP) & ((groups + 1).bincount(chances) > SEED_CHANCE * sizes)
    keeps[0] = False
    return torch.where(keeps, keeps.cumsum(0) - 1, -1)[groups + 1]
