"""Fits the evidence on all rows, and takes its scale from fits that each left a fold out."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from natpn_head.data.rows import Reading, at_most
from natpn_head.density.bank import vote_logits
from natpn_head.density.latent_map import LatentMap, column_scales, directions
from natpn_head.density.moments import Moments, tame_deviation
from natpn_head.evidence import BUDGETS, TERMS, Evidence, Training
from natpn_head.evidence.latent import LatentDensity
from natpn_head.evidence.scale import weighed
from natpn_head.evidence.strays import MAX_KERNELS, KnownStrays
from natpn_head.fitting.banks import Fitted, fit_banks
from natpn_head.fitting.context import Context
from natpn_head.fitting.folds import FOLDS, Folds
from natpn_head.fitting.sample import Sample
from natpn_head.fitting.shares import shares_of

# How far the latent map's eigenvalues move towards their mean. Columns of a table need little.
EMBEDDING_SHRINKAGE, TABLE_SHRINKAGE = 0.5, 0.05
# A class's typical vote counts this many rows of the overall mean, and is at least this share of it.
PSEUDO_ROWS, LEAST_VOTE = 10, 0.5
# In deviations of the evidence; left-out strays choose among them.
STRAY_WEIGHTS = (0.125, 0.25, 0.5, 1.0)


@dataclass(frozen=True)
class CrossFit:
    """The evidence, and what a fit that did not see them says of the rows that `Folds.scored` marks."""

    evidence: Evidence
    log_evidence: Tensor
    # The bank's votes, as logits.
    votes: Tensor | None
    # The same from the one of `Folds.halves` that did not see the row.
    half_votes: Tensor | None


def cross_fit(sample: Sample, folds: Folds, context: Context) -> CrossFit:
    table, settings, strata = sample.table, context.settings, sample.strata
    # Classes of one or two rows show nothing of the spread within a class.
    is_crowded = bool((strata.bincount()[strata] >= 3).float().mean() >= 0.5)
    by_class = is_crowded and len(strata.unique()) > 1
    if not folds.count and len(table) > 1:
        # No row can be spared for thresholds, but a scale from rows seen would refuse all others.
        count, by_class = min(len(table), FOLDS), False
        folds = Folds(torch.arange(len(table)) % count, count)
    classes, is_calibrated = strata if by_class else None, settings.budget == "calibrated"
    masks = [*folds.training()[: folds.count], torch.ones(len(table), dtype=torch.bool)]
    banks: list[Fitted | None] = [None] * len(masks)
    view_shares, votes, half_votes = torch.ones(1), None, None
    halves = list(folds.halves) if by_class and folds.halves is not None else []
    if is_calibrated:
        found, view_shares = fit_banks(sample, folds, masks + halves, classes, context.random)
        banks = list(found[: len(masks)])
    left_out = [folds.scored_by(fold) for fold in range(max(folds.count, 1))]
    order = torch.cat(left_out).argsort()
    if banks[0] is not None and banks[0].bank.votes is not None:
        pairs = [(fit.bank, table.take(rows)) for fit, rows in zip(found, left_out, strict=False)]
        votes = torch.cat([bank(rows.latent, rows.layers).votes for bank, rows in pairs])[order]
        if halves:
            scored = table.take(folds.scored)
            both = [fit.bank(scored.latent, scored.layers).votes for fit in found[-2:]]
            half_votes = folds.across_halves(torch.stack(both))
    typical_votes = None if votes is None else _typical(votes, strata[folds.scored])

    each: list[Evidence] = []
    for fold, (mask, fitted) in enumerate(zip(masks, banks, strict=True)):
        rows = mask.nonzero()[:, 0] if fitted is None else fitted.rows
        # A density is shipped as the first fold fitted it: on all rows it would have another scale.
        is_shipped = bool(each) and fold == folds.count
        latent_map = (
            each[0].latent_map if is_shipped else _latent_map(sample, mask, by_class, context)
        )
        training = Training(
            rows=table.take(rows),
            is_embedding=sample.is_embedding(),
            classes=None if classes is None else classes[rows],
            has_class_logits=bool(sample.classes) and table.logits is not None,
            strays=sample.strays,
            bank=None if fitted is None else fitted.bank,
            view_shares=view_shares,
            typical_votes=typical_votes,
            latent_map=None if is_shipped else latent_map,
            validation=folds.beside(fold)[rows],
            settings=settings,
            random=context.random,
        )
        kinds = [kind for kind in TERMS if is_calibrated or kind.is_in_density]
        terms = [term for kind in kinds if (term := kind.fit(training)) is not None]
        terms = [each[0].terms[0], *terms] if is_shipped and latent_map else terms
        weights = torch.ones(len(terms))
        each.append(Evidence(terms, latent_map, weights, torch.zeros(()), training.bank))
        if isinstance(terms[0], LatentDensity):  # the first fold decides if learned layers help
            settings = replace(settings, flow_layers=len(terms[0].density.layers))

    evidence = each[-1].requires_grad_(False)
    parts = [
        _scores(own, evidence, table.take(rows)) for own, rows in zip(each, left_out, strict=False)
    ]
    scores = torch.cat(parts)[order]
    if is_calibrated:
        shares = shares_of(
            0 if votes is None else sample.classes, sample.is_embedding(), table.latent.shape[1]
        )
        evidence, scores = weighed(evidence, scores, shares, int(sample.totals().sum()))
        if sample.strays is not None:
            _weigh_strays(evidence, scores, sample.strays)
    else:
        evidence.offset += BUDGETS[settings.budget] * evidence.terms[0].density.base.weight.shape[1]
    logits = [None if x is None else vote_logits(x) for x in (votes, half_votes)]
    return CrossFit(evidence, scores @ evidence.weights + evidence.offset, *logits)


@torch.no_grad()
def _scores(own: Evidence, shipped: Evidence, rows: Reading) -> Tensor:
    pairs = zip(shipped.terms, own.terms, strict=True)
    is_wide = own.latent_map is not None and own.latent_map.unit
    gaps = torch.tensor([float(a.level() - b.level()) for a, b in pairs]) * is_wide
    return own.scores(own.views(rows.latent, rows.logits, rows.layers)) + gaps


def _typical(votes: Tensor, classes: Tensor) -> Tensor:
    own, size = votes.gather(1, classes[:, None])[:, 0], votes.shape[1]
    mean = own.mean().clamp(min=1e-3)
    sums, counts = classes.bincount(own, size), classes.bincount(None, size)
    return ((sums + PSEUDO_ROWS * mean) / (counts + PSEUDO_ROWS)).clamp(min=LEAST_VOTE * mean)


def _latent_map(sample: Sample, rows: Tensor, by_class: bool, context: Context) -> LatentMap | None:
    """A density over the latent adds nothing to the bank, so it is fitted only on request."""
    settings, unit = context.settings, sample.is_embedding()
    if settings.budget == "calibrated" and not (settings.flow_layers or settings.latent_dim):
        return None
    latent = sample.table.latent[rows]
    points = directions(latent) if unit else latent
    moments = Moments.of(points, sample.strata[rows], max(sample.classes, 1)).merge(sample.spill)
    return LatentMap.fit(
        moments if by_class else moments.pooled(),
        None if unit else column_scales(latent),
        EMBEDDING_SHRINKAGE if unit else TABLE_SHRINKAGE,
        settings.latent_dim,
    )


def _weigh_strays(evidence: Evidence, held_out: Tensor, strays: Reading) -> None:
    """Gives their term the least weight that parts them from held-out rows as well as any."""
    (place,) = (i for i, term in enumerate(evidence.terms) if isinstance(term, KnownStrays))
    theirs = _scores(evidence, evidence, strays.take(at_most(len(strays), MAX_KERNELS)))
    theirs[:, place] = evidence.terms[place].penalty(evidence.terms[place].left_out)
    evidence.weights[place] = 0
    unit = tame_deviation(held_out @ evidence.weights).clamp(min=0.1)

    def merit(weight: float) -> float:
        high, low = (x @ evidence.weights / unit + weight * x[:, place] for x in (held_out, theirs))
        return float((3 * (high[:, None] - low) / high.std()).sigmoid().mean()) - 0.002 * weight

    evidence.weights[place] = unit * max(STRAY_WEIGHTS, key=merit)
