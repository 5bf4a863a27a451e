"""Fits the evidence on each fold's rows, and scores the rows that the fold left out."""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from natpn_head.basics.settings import Settings
from natpn_head.density.affine import Affine
from natpn_head.density.latent_map import LatentMap, column_scales, directions
from natpn_head.density.moments import Moments
from natpn_head.evidence import BUDGETS, TERMS, Evidence, Training, Views
from natpn_head.evidence.scale import weighed
from natpn_head.fitting.context import Context
from natpn_head.fitting.decoder import Decoders
from natpn_head.fitting.folds import Folds
from natpn_head.fitting.sample import Sample
from natpn_head.fitting.shares import shares_of

# How far eigenvalues move towards their mean. Columns of a table need little.
EMBEDDING_SHRINKAGE, TABLE_SHRINKAGE = 0.5, 0.05


def cross_fit_evidence(
    sample: Sample, folds: Folds, decoders: Decoders, context: Context
) -> tuple[Evidence, Tensor]:
    """The first fold's evidence, and every scored row's log evidence from its own fold.

    One refitted on all rows would be on another scale than the scores that calibrate it.
    """
    table, settings, first, scores = sample.table, context.settings, None, torch.zeros(0)
    for fold, rows in enumerate(folds.training()):
        probe = decoders.per_fold[fold] if sample.classes and table.logits is None else None
        evidence = _fit(sample, rows, folds.beside(fold), probe, settings, context.random)
        if first is None:
            first, scores = evidence, torch.zeros(len(table), len(evidence.terms))
            # The first fold decides for all whether learned layers help.
            settings = replace(settings, flow_layers=len(first.terms[0].density.layers))
        pairs = zip(first.terms, evidence.terms, strict=True)
        gaps = (
            torch.tensor([float(a.level() - b.level()) for a, b in pairs]) * sample.is_embedding()
        )
        for part in (~rows if folds.count else rows).nonzero()[:, 0].split(2048):
            left_out = table.take(part)
            scores[part] = evidence.scores(left_out.latent, left_out.logits) + gaps
    assert first is not None
    scores = scores[folds.scored]
    if settings.budget == "calibrated":
        first = weighed(first, scores, shares_of(first, sample, folds, decoders.outputs))
    else:
        first.offset += BUDGETS[settings.budget] * first.terms[0].density.base.weight.shape[1]
    return first, scores @ first.weights + first.offset


def _fit(
    sample: Sample,
    rows: Tensor,
    validation: Tensor,
    probe: Affine | None,
    settings: Settings,
    random: Generator,
) -> Evidence:
    """`rows` masks the rows to fit on; `validation` masks those of them that stop learned layers."""
    table, unit, strata = sample.table.take(rows), sample.is_embedding(), sample.strata
    # Classes of one or two rows show nothing of the spread within a class.
    by_class = sample.classes and (strata.bincount()[strata] >= 3).float().mean() >= 0.5
    points = directions(table.latent) if unit else table.latent
    moments = Moments.of(points, strata[rows], max(sample.classes, 1)).merge(sample.spill)
    latent_map = LatentMap.fit(
        moments if by_class else moments.pooled(),
        None if unit else column_scales(table.latent),
        EMBEDDING_SHRINKAGE if unit else TABLE_SHRINKAGE,
        settings.latent_dim,
    )
    training = Training(
        views=Views.of(latent_map, table.latent, table.logits),
        latent_map=latent_map,
        moments=moments,
        classes=strata[rows] if by_class else None,
        probe=probe,
        has_class_logits=bool(sample.classes),
        validation=validation[rows],
        settings=settings,
        random=random,
    )
    kinds = [kind for kind in TERMS if kind.is_in_density or settings.budget == "calibrated"]
    terms = [term for kind in kinds if (term := kind.fit(training)) is not None]
    return Evidence(terms, latent_map, torch.ones(len(terms)), torch.zeros(())).requires_grad_(
        False
    )
