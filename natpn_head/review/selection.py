"""The inputs most worth labelling: k-means weighted by uncertainty, then one input per cluster."""

import warnings

import numpy as np
import torch
from torch import Tensor

from natpn_head.basics.precision import float32_by_default, full_products
from natpn_head.data.rows import at_most
from natpn_head.density.latent_map import directions
from natpn_head.density.prototypes import seen_from
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.review.grouping import new_groups
from natpn_head.review.junk import STRAY_DEVIATIONS, far_and_lone, is_like_a_stray, isolation
from natpn_head.review.results import Discovery
from natpn_head.review.space import Space
from natpn_head.review.traffic import Traffic

UNCERTAINTY_POWER = 4
# Only the most uncertain inputs are clustered: this many for each pick, and at least that many.
CANDIDATES_PER_PICK, MIN_CANDIDATES = 10, 1000
# A tight group far from the training rows may be a new class or one kind of junk. Labels tell.
FAR_SHARE, PICKS_PER_FAR_GROUP = 0.08, 2
# A person is shown this many examples of each group, and no accepted input of more confidence.
CENTRAL, SURE = 3, 0.9
# Without rows to judge by, this share of the pool with the least evidence is taken for junk.
OFF_TOPIC_SHARE = 0.25


@float32_by_default()
@full_products()
def worth_labelling(traffic: Traffic, sample: Sample, n: int) -> Tensor:
    """The indices of up to `n` items that are uncertain and varied, each of another input.

    If those are too few, junk comes next, then copies, then inputs that the head already has.
    """
    uncertainty = _uncertainty(traffic)
    is_first, is_had = _is_first(traffic), _is_had(traffic, sample)
    is_open = is_first & ~is_had & traffic.readable
    if sample.rests_on_names:
        is_junk, chosen = _first_picks(traffic, is_open, n)
    else:
        is_junk, chosen = _later_picks(traffic, sample, is_open, uncertainty, n)
    tiers = 1 + is_junk + 2 * ~is_first + 4 * is_had + 8 * ~traffic.readable
    order = torch.where(is_junk, traffic.scores.log_evidence, uncertainty).argsort(descending=True)
    rest = order[tiers[order].argsort(stable=True)]
    ranked = torch.cat([chosen, rest])
    firsts = np.unique(traffic.scores.owners[ranked].numpy(), return_index=True)[1]
    return ranked[np.sort(firsts)[:n]]


def _first_picks(traffic: Traffic, is_open: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """For a head that has little but names: a mask of junk, and typical items of the others.

    A first row should show what its class is usually like, and a doubtful one does not.
    """
    evidence, rows = traffic.scores.log_evidence, is_open.nonzero()[:, 0]
    rows = rows[evidence[rows].argsort(descending=True, stable=True)]
    rows = rows[: max(n, round((1 - OFF_TOPIC_SHARE) * len(rows)))]
    is_junk = torch.ones_like(is_open).index_fill(0, rows, False)
    rows = rows[at_most(len(rows), max(CANDIDATES_PER_PICK * n, MIN_CANDIDATES))]
    if len(rows) > n:
        points = directions(traffic.latent[rows].float())
        rows = rows[_varied(seen_from(points.mean(0), points), torch.ones(len(rows)), n)]
    return is_junk, rows


def _later_picks(
    traffic: Traffic, sample: Sample, is_open: Tensor, uncertainty: Tensor, n: int
) -> tuple[Tensor, Tensor]:
    """A mask of junk; and uncertain items of the others, with a few from far groups."""
    latent = traffic.latent
    far = far_and_lone(sample, latent)[0]
    is_junk = far | is_like_a_stray(sample, latent)
    is_junk |= isolation(sample, latent, traffic.keys) > STRAY_DEVIATIONS
    probes = _probes(traffic, sample, far & is_open, round(FAR_SHARE * n + 0.2))
    rows = (is_open & ~is_junk).nonzero()[:, 0]
    rows = rows[uncertainty[rows].argsort(descending=True, stable=True)]
    rows, wanted = rows[: max(CANDIDATES_PER_PICK * n, MIN_CANDIDATES)], n - len(probes)
    if len(rows) > wanted:
        rows = rows[_varied(Space.of(sample).points(latent[rows]), uncertainty[rows], wanted)]
    return is_junk, torch.cat([rows, probes])


def worth_a_look(traffic: Traffic, sample: Sample, found: Discovery, most: int) -> Tensor:
    """The indices of items for a person to read, by group: central examples, picks, and some junk."""
    p, groups = traffic.prediction, torch.tensor(found.groups)
    is_open = ~_is_had(traffic, sample) & _is_first(traffic) & traffic.readable
    is_sure = traffic.has_decision("accept") & (groups < 0)
    if p.confidence is not None:
        is_sure &= p.confidence > SURE
    central = [row for rank in range(CENTRAL) for x in found for row in x.examples[rank : rank + 1]]
    is_odd = traffic.has_decision("unfamiliar") & (groups < 0) & is_open
    odd = (is_odd & ~is_like_a_stray(sample, traffic.latent)).nonzero()[:, 0]
    odd = odd[p.log_evidence[odd].argsort()][: most // 10]
    picks = worth_labelling(traffic, sample, most)
    wanted = dict.fromkeys([*central[: most // 2], *odd.tolist(), *picks.tolist()])
    rows = torch.tensor([row for row in wanted if is_open[row] and not is_sure[row]][:most]).long()
    return rows[(groups[rows] % (len(found) + 1)).argsort(stable=True)]


def _is_first(traffic: Traffic) -> Tensor:
    """A mask of the items that are not copies of earlier ones."""
    return torch.zeros(len(traffic), dtype=torch.bool).index_fill(0, traffic.distinct()[0], True)


def _is_had(traffic: Traffic, sample: Sample) -> Tensor:
    """A mask of the items whose inputs are labelled training rows or known strays."""
    had = sample.table.keys[sample.table.labelled]
    return torch.isin(traffic.keys, torch.cat([had, sample.strays.keys]) if sample.strays else had)


def _uncertainty(traffic: Traffic) -> Tensor:
    """From 0 to 1 per item: one minus the margin between labels, or for numbers, minus the familiarity."""
    p = traffic.prediction
    if p.confidence is None:
        return (1 - p.familiarity).float()
    if p.probs is None:
        return (1 - (2 * p.confidence - 1).abs()).float()
    if not traffic.family.strata:
        return (1 - (2 * p.probs - 1).abs().amin(1)).float()
    best, second = p.probs.topk(2).values.float().unbind(1)
    return 1 - (best - second)


def _varied(points: Tensor, uncertainty: Tensor, count: int) -> Tensor:
    """The centres of up to `count` clusters, weighted by uncertainty, as indices, the heaviest first."""
    from sklearn.cluster import KMeans

    relative = uncertainty.double() / uncertainty.max().clamp(min=1e-30)
    weights = relative**UNCERTAINTY_POWER + 1e-12
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of near copies, which leave fewer clusters
        means = KMeans(count, max_iter=20, random_state=0).fit(points, sample_weight=weights)
    own = torch.from_numpy(means.labels_).long()
    gaps = (points - torch.from_numpy(means.cluster_centers_)[own]).norm(dim=1)
    order = gaps.argsort(stable=True)
    masses = own.bincount(weights)
    ranked = masses.argsort(descending=True, stable=True)[: int((masses > 0).sum())]
    return torch.stack([order[own[order] == cluster][0] for cluster in ranked])


def _probes(traffic: Traffic, sample: Sample, is_far: Tensor, most: int) -> Tensor:
    """The indices of a few central items in the largest groups that lie far from the training rows."""
    if not most or not is_far.any():
        return torch.zeros(0, dtype=torch.long)
    groups, gaps = new_groups(traffic, sample)
    order, picks = gaps.argsort(stable=True), []
    for group in range(int(groups.max()) + 1):
        members = order[groups[order] == group]
        if is_far[members].float().mean() > 0.5:
            picks += list(enumerate(members[is_far[members]][:PICKS_PER_FAR_GROUP].tolist()))
    picks.sort(key=lambda pick: pick[0])
    return torch.tensor([position for _, position in picks[:most]], dtype=torch.long)
