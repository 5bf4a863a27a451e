"""The strongest peers of the detection benchmark, on the same readings. Higher is more familiar."""

from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from natpn_head.data.rows import Reading, at_most
from natpn_head.density.latent_map import column_scales, directions, principal_axes
from natpn_head.density.moments import Moments
from natpn_head.families.categorical import CategoricalFamily
from natpn_head.fitting.estimating.decoder import Design, fit_decoders
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.splitting.folds import make_folds
from natpn_head.review.space import nearest

MAX_ROWS, GUIDES = 20_000, 10

Scored = Iterator[tuple[str, Tensor]]


def baseline_scores(sample: Sample, queries: Reading, random: Generator) -> dict[str, Tensor]:
    """Each baseline's scores of the queries, by its name."""
    queries = queries.map(lambda values: values.float().nan_to_num(0, 0, 0))
    by_logits = _by_logits(sample, queries, random) if sample.classes else ()
    return dict([*by_logits, *_by_distance(sample, queries)])


def _by_distance(sample: Sample, queries: Reading) -> Scored:
    """Yields the baselines that measure distance, between directions or standardised columns."""

    def prepared(rows: Tensor, asked: Tensor) -> tuple[Tensor, Tensor]:
        if sample.is_embedding():
            return directions(rows), directions(asked)
        centre, scales = rows.mean(0), column_scales(rows)
        return (rows - centre) / scales, (asked - centre) / scales

    def mahalanobis(rows: Tensor, asked: Tensor, groups: Tensor, is_shrunk: bool = True) -> Tensor:
        moments = Moments.of(rows, groups, int(groups.max()) + 1)
        variances, axes = principal_axes(moments.scatter / len(rows))
        ridge = min(rows.shape[1] / (10 * len(rows)), 1) if is_shrunk else 1e-4
        whitening = axes / (variances + ridge * variances.mean() + 1e-12).sqrt()
        means = moments.means[moments.counts > 0] @ whitening
        return nearest(asked @ whitening, means, 1)[0][:, 0].square()

    table, strata = sample.table, sample.strata
    last = prepared(table.latent, queries.latent)
    yield "Mahalanobis++", -mahalanobis(*last, strata, is_shrunk=False)
    yield "kNN", -nearest(last[1], last[0], 1)[0][:, 0]
    to_classes = mahalanobis(*last, strata)
    if sample.classes:
        yield "relative Mahalanobis", mahalanobis(*last, 0 * strata) - to_classes
    if table.layers is not None and queries.layers is not None:
        layers = zip(table.layers.float().unbind(1), queries.layers.unbind(1), strict=True)
        yield (
            "multi Mahalanobis",
            -to_classes - sum(mahalanobis(*prepared(*x), strata) for x in layers),
        )


def _by_logits(sample: Sample, queries: Reading, random: Generator) -> Scored:
    """Yields the baselines that read logits: a kept classifier's, or else those of a tuned linear probe."""
    rows, weight = sample.table.take(at_most(len(sample.table), MAX_ROWS)), None
    own, logits = rows.logits, queries.logits
    if own is None or logits is None:
        family, folds = CategoricalFamily(classes=sample.classes), make_folds(sample, random)
        with torch.enable_grad():
            probe = fit_decoders(family, Design(sample), sample, folds, random).final
        assert probe is not None
        own, logits, weight = probe(rows.latent), probe(queries.latent), probe.weight / probe.scale
    # The top class's log odds rank like its probability, and do not round to ties.
    rising = logits.sort(-1).values
    yield "max softmax", rising[:, -1] - rising[:, :-1].logsumexp(-1)
    energy = logits.logsumexp(-1)
    yield "energy", energy
    guides = directions(rows.latent) * own.logsumexp(-1, keepdim=True)
    k = min(GUIDES, len(guides))
    parts = [(x @ guides.T).topk(k).values for x in directions(queries.latent).split(512)]
    yield "NNGuide", energy * torch.cat(parts).mean(1)
    centre = rows.latent.mean(0)
    centred, asked = rows.latent - centre, queries.latent - centre
    minor = principal_axes(centred.T @ centred)[1][:, : centred.shape[1] - min(centred.shape) // 2]
    scale = own.amax(1).mean() / (centred @ minor).norm(dim=1).mean().clamp(min=1e-12)
    yield "ViM", energy - scale * (asked @ minor).norm(dim=1)
    if weight is not None:
        top, which = logits.max(1, keepdim=True)
        gaps = (top - logits) / torch.cdist(weight, weight)[which[:, 0]].clamp(min=1e-12)
        yield "fDBD", gaps.sum(1) / asked.norm(dim=1).clamp(min=1e-12)
