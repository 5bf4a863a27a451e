"""Fits the evidence on all rows, and takes its scale from fits that each left a fold out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from natpn_head.basics.settings import Settings
from natpn_head.data.rows import Reading, at_most
from natpn_head.density.bank import vote_logits
from natpn_head.density.latent_map import LatentMap, column_scales, directions, usual_shrinkage
from natpn_head.density.moments import Moments, tame_deviation
from natpn_head.evidence import BUDGETS, TERMS, Evidence, Training
from natpn_head.evidence.latent import LatentDensity
from natpn_head.evidence.scale import weighed
from natpn_head.evidence.strays import MAX_KERNELS, KnownStrays
from natpn_head.fitting.context import Context
from natpn_head.fitting.estimating.banks import Fitted, fit_banks
from natpn_head.fitting.estimating.shares import shares_of
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.splitting.folds import Folds

# A class's typical vote counts this many rows of the overall mean, and is at least this share of it.
PSEUDO_ROWS, LEAST_VOTE = 10, 0.5
# In deviations of the evidence; left-out strays choose among them.
STRAY_WEIGHTS = (0.125, 0.25, 0.5, 1.0)


@dataclass(frozen=True)
class CrossFit:
    """The fitted evidence, and out-of-fold results for the rows that `Folds.scored` marks.

    All is on the CPU, though it was computed where the sample's latents are.
    """

    evidence: Evidence
    log_evidence: Tensor
    # The bank's votes, as logits.
    votes: Tensor | None
    # The same from the one of `Folds.halves` that did not see the row.
    half_votes: Tensor | None


def cross_fit(
    sample: Sample,
    folds: Folds,
    context: Context,
    fixed: Mapping[str, float] | None = None,
    latent_share: float | None = None,
) -> CrossFit:
    """Fits the evidence. `fixed` sets some terms' shares, and `latent_share` the latent's among the views."""
    strata = sample.strata
    # Classes of one or two rows show nothing of the spread within a class.
    by_class = len(strata.unique()) > 1 and (strata.bincount()[strata] >= 3).float().mean() >= 0.5
    classes = strata if by_class and folds.count else None
    fitter = _CrossFitter(sample, folds.or_by_row(), classes, context, latent_share)
    return fitter.result(fixed or {})


class _CrossFitter:
    """Fits the evidence once without each fold, and once on all rows. Its lists are in that order."""

    def __init__(
        self,
        sample: Sample,
        folds: Folds,
        classes: Tensor | None,
        context: Context,
        latent_share: float | None,
    ) -> None:
        self.sample, self.folds, self.classes, self.context = sample, folds, classes, context
        self.masks = [*folds.training()[: folds.count], torch.ones_like(folds.held)]
        self.left_out = [folds.scored_by(fold) for fold in range(max(folds.count, 1))]
        self.is_calibrated = context.settings.budget == "calibrated"
        self.banks: list[Fitted] = []
        self.view_shares = torch.ones(1)
        if self.is_calibrated:  # the halves' banks come last
            halves = [] if classes is None or folds.halves is None else list(folds.halves)
            masks = self.masks + halves
            self.banks, self.view_shares = fit_banks(
                sample, folds, masks, classes, context.random, latent_share
            )

    def result(self, fixed: Mapping[str, float]) -> CrossFit:
        """The evidence on all rows, with its terms weighed on the out-of-fold scores."""
        sample, (votes, half_votes) = self.sample, self._votes()
        each = self._evidences(votes)
        evidence = each[-1].requires_grad_(False)
        scores = self._out_of_fold(lambda fold, rows: _scores(each[fold], evidence, rows))
        evidence.cpu()
        if self.is_calibrated:
            voting, width = 0 if votes is None else sample.classes, sample.table.latent.shape[1]
            shares = shares_of(voting, sample.is_embedding(), width) | dict(fixed)
            evidence, scores = weighed(evidence, scores, shares, int(sample.totals().sum()))
            if sample.strays is not None:
                _weigh_strays(evidence, scores, sample.strays.map(Tensor.cpu))
        else:
            width = evidence.terms[0].density.base.weight.shape[1]
            evidence.offset += BUDGETS[self.context.settings.budget] * width
        logits = [None if x is None else vote_logits(x) for x in (votes, half_votes)]
        return CrossFit(evidence, scores @ evidence.weights + evidence.offset, *logits)

    def _out_of_fold(self, score: Callable[[int, Reading], Tensor]) -> Tensor:
        """Applies `score` to each fold's held-out rows, and gives the results in the rows' order."""
        parts = [score(i, self.sample.table.take(rows)) for i, rows in enumerate(self.left_out)]
        return torch.cat(parts).cpu()[torch.cat(self.left_out).argsort()]

    def _votes(self) -> tuple[Tensor | None, Tensor | None]:
        """The class votes for the scored rows, from their fold's bank and from the other half's."""

        def votes_of(place: int, rows: Reading) -> Tensor:
            return torch.as_tensor(self.banks[place].bank(rows.latent, rows.layers).votes)

        if not self.banks or self.banks[0].bank.votes is None:
            return None, None
        if self.folds.halves is None:
            return self._out_of_fold(votes_of), None
        scored = self.sample.table.take(self.folds.scored)
        per_half = torch.stack([votes_of(-2, scored), votes_of(-1, scored)]).cpu()
        return self._out_of_fold(votes_of), self.folds.across_halves(per_half)

    def _evidences(self, votes: Tensor | None) -> list[Evidence]:
        """Fits every term that applies, without each fold and then on all rows."""
        sample, settings, classes = self.sample, self.context.settings, self.classes
        kinds = [kind for kind in TERMS if self.is_calibrated or kind.is_in_density]
        typical = None if votes is None else _typical(votes, sample.strata[self.folds.scored])
        each: list[Evidence] = []
        for fold, mask in enumerate(self.masks):
            bank = self.banks[fold].bank if self.banks else None
            rows = self.banks[fold].rows if self.banks else mask.nonzero()[:, 0]
            # The first fold's density is shipped: one on all rows would have another scale.
            borrows = fold == self.folds.count > 0 and each[0].latent_map is not None
            own_map = None if borrows else _latent_map(sample, mask, classes is not None, settings)
            training = Training(
                rows=sample.table.take(rows),
                is_embedding=sample.is_embedding(),
                classes=None if classes is None else classes[rows],
                has_class_logits=bool(sample.classes) and sample.table.logits is not None,
                strays=sample.strays,
                bank=bank,
                view_shares=self.view_shares,
                typical_votes=typical,
                latent_map=own_map,
                validation=self.folds.beside(fold)[rows],
                settings=settings,
                random=self.context.random,
            )
            terms = [each[0].terms[0]] if borrows else []
            terms += [term for kind in kinds if (term := kind.fit(training)) is not None]
            latent_map = each[0].latent_map if borrows else own_map
            each.append(Evidence(terms, latent_map, torch.ones(len(terms)), torch.zeros(()), bank))
            each[-1].to(sample.table.latent.device)
            if isinstance(terms[0], LatentDensity):  # the first fold decides if learned layers help
                settings = replace(settings, flow_layers=len(terms[0].density.layers))
        return each


@torch.no_grad()
def _scores(own: Evidence, shipped: Evidence, rows: Reading) -> Tensor:
    """The terms' scores of rows under `own`, shifted to the level of the `shipped` evidence."""
    pairs = zip(shipped.terms, own.terms, strict=True)
    is_wide = own.latent_map is not None and own.latent_map.unit
    gaps = torch.tensor([float(a.level() - b.level()) for a, b in pairs]) * is_wide
    return own.scores(own.views(rows.latent, rows.logits, rows.layers)).cpu() + gaps


def _typical(votes: Tensor, classes: Tensor) -> Tensor:
    """Each class's mean vote for its own held-out rows, shrunk towards the overall mean."""
    own, size = votes.gather(1, classes[:, None])[:, 0], votes.shape[1]
    mean = own.mean().clamp(min=1e-3)
    sums, counts = classes.bincount(own, size), classes.bincount(None, size)
    return ((sums + PSEUDO_ROWS * mean) / (counts + PSEUDO_ROWS)).clamp(min=LEAST_VOTE * mean)


def _latent_map(
    sample: Sample, rows: Tensor, by_class: bool, settings: Settings
) -> LatentMap | None:
    """The whitening under the latent's own density; None unless the settings ask for that density."""
    unit = sample.is_embedding()
    if settings.budget == "calibrated" and not (settings.flow_layers or settings.latent_dim):
        return None
    latent = sample.table.latent[rows]
    points = directions(latent) if unit else latent
    moments = Moments.of(points, sample.strata[rows], max(sample.classes, 1)).merge(sample.spill)
    moments = moments if by_class else moments.pooled()
    scales = None if unit else column_scales(latent)
    return LatentMap.fit(moments, scales, usual_shrinkage(unit), settings.latent_dim)


def _weigh_strays(evidence: Evidence, held_out: Tensor, strays: Reading) -> None:
    """Sets the weight of the strays' term: the least that parts them well from the held-out rows."""
    (place,) = (i for i, term in enumerate(evidence.terms) if isinstance(term, KnownStrays))
    theirs = _scores(evidence, evidence, strays.take(at_most(len(strays), MAX_KERNELS)))
    theirs[:, place] = evidence.terms[place].penalty(evidence.terms[place].left_out)
    evidence.weights[place] = 0
    unit = tame_deviation(held_out @ evidence.weights).clamp(min=0.1)

    def merit(weight: float) -> float:
        high, low = (x @ evidence.weights / unit + weight * x[:, place] for x in (held_out, theirs))
        return float((3 * (high[:, None] - low) / high.std()).sigmoid().mean()) - 0.002 * weight

    evidence.weights[place] = unit * max(STRAY_WEIGHTS, key=merit)
