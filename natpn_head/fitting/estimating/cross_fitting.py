"""Fits the evidence's terms on all rows, and scores rows with fits that each left a fold out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from natpn_head.data.rows import Reading
from natpn_head.density.bank import Bank, vote_logits
from natpn_head.evidence import TERMS, Evidence, Term, Training, Views
from natpn_head.evidence.gaps import Gaps, scores_of
from natpn_head.evidence.strays import some_strays
from natpn_head.families import Family
from natpn_head.fitting.context import Context
from natpn_head.fitting.estimating.banks import MOST_CENTRES, fit_banks
from natpn_head.fitting.estimating.flow import fit_flow, log_budget_of
from natpn_head.fitting.estimating.shares import shares_of
from natpn_head.fitting.estimating.weighing import weighed, with_strays_weighed
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.splitting.folds import Folds

# A class's typical vote counts this many rows of the overall mean, and is at least this share of it.
PSEUDO_ROWS, LEAST_VOTE = 10, 0.5


@dataclass(frozen=True)
class CrossFit:
    """The fitted encoder, and out-of-fold results for the rows that `Folds.scored` marks.

    All is on the CPU, though it was computed where the sample's latents are.
    """

    bank: Bank | None
    gaps: Gaps
    # (rows, T): the terms' scores.
    scores: Tensor
    # How many rows it stands for.
    rows: int
    # The bank's votes, as logits.
    votes: Tensor | None
    # The same from the one of `Folds.halves` that did not see the row.
    half_votes: Tensor | None

    def evidence(self, family: Family, context: Context) -> tuple[Evidence, Tensor]:
        """Adds a flow and a budget to the encoder. Also gives the scored rows' log evidence."""
        flow = fit_flow(self.gaps, self.scores, context.settings, context.random)
        z = self.gaps.of_scores(self.scores)
        log_density = flow.forward(z)
        log_budget = log_budget_of(context.settings, z.shape[1], log_density, self.rows, family)
        evidence = Evidence(flow, torch.tensor(log_budget), self.gaps, self.bank)
        return evidence, log_budget + log_density


@dataclass(frozen=True)
class Decoded:
    """A linear decoder's logits: (N, C) for each row from a fit without it, and for other rows."""

    held_out: Tensor
    of_latent: Callable[[Tensor], Tensor]


def cross_fit(
    sample: Sample,
    folds: Folds,
    context: Context,
    decoded: Decoded | None = None,
    shares: Mapping[str, float] | None = None,
    latent_share: float | None = None,
    most_centres: int = MOST_CENTRES,
) -> CrossFit:
    """Fits the encoder. `shares` sets the terms' weights, and `latent_share` the last view's."""
    strata = sample.strata
    # Classes of one or two rows show nothing of the spread within a class.
    by_class = len(strata.unique()) > 1 and (strata.bincount()[strata] >= 3).float().mean() >= 0.5
    classes = strata if by_class and folds.count else None
    decoded = None if classes is None else decoded
    fitter = _CrossFitter(sample, folds.or_by_row(), classes, context, latent_share, most_centres)
    return fitter.result(decoded, shares)


class _CrossFitter:
    """Fits the terms once without each fold, and once on all rows. Its lists are in that order."""

    def __init__(
        self,
        sample: Sample,
        folds: Folds,
        classes: Tensor | None,
        context: Context,
        latent_share: float | None,
        most_centres: int,
    ) -> None:
        self.sample, self.folds, self.classes, self.context = sample, folds, classes, context
        self.left_out = [folds.scored_by(fold) for fold in range(max(folds.count, 1))]
        self.is_kept = bool(sample.classes) and sample.table.logits is not None
        masks = [*folds.training()[: folds.count], torch.ones_like(folds.held)]
        masks += [] if classes is None or folds.halves is None else list(folds.halves)
        banks, self.view_shares = fit_banks(
            sample, folds, masks, classes, context.random, latent_share, most_centres
        )
        self.banks, self.halves = banks[: folds.count + 1], banks[folds.count + 1 :]

    def result(self, decoded: Decoded | None, shares: Mapping[str, float] | None) -> CrossFit:
        """The terms on all rows, centred and scaled on the out-of-fold scores."""
        sample, table, (votes, half_votes) = self.sample, self.sample.table, self._votes()
        voting, width = 0 if votes is None else sample.classes, table.latent.shape[1]
        in_use = float((sample.totals() > 0).float().mean()) if self.is_kept else None
        shares = shares or shares_of(voting, sample.is_embedding(), width, in_use)
        kinds = [kind for kind in TERMS if shares.get(kind.name, kind.share)]
        each = self._terms(kinds, votes, decoded is not None)
        if decoded is not None:
            table = replace(table, logits=decoded.held_out.to(table.latent.device))

        def scores_in(fold: int, rows: Reading) -> Tensor:
            views = Views.of(self.banks[fold].bank, rows.latent, rows.logits, rows.layers)
            return scores_of(each[fold], views)

        scores, bank = self._out_of_fold(scores_in, table), self.banks[-1].bank.cpu()
        terms = [term.cpu() for term in each[-1]]
        gaps, scores = weighed(terms, scores, shares, self.context.settings.latent_dim)
        if sample.strays is not None:
            strays = some_strays(sample.strays).map(Tensor.cpu)
            logits = strays.logits if decoded is None else decoded.of_latent(strays.latent).detach()
            views = Views.of(bank, strays.latent, logits, strays.layers)
            gaps = with_strays_weighed(gaps, scores, views)
        votes, half_votes = (None if x is None else vote_logits(x) for x in (votes, half_votes))
        return CrossFit(bank, gaps, scores, int(sample.totals().sum()), votes, half_votes)

    def _out_of_fold(self, score: Callable[[int, Reading], Tensor], table: Reading) -> Tensor:
        """Applies `score` to each fold's held-out rows, and gives the results in the rows' order."""
        parts = [score(i, table.take(rows)) for i, rows in enumerate(self.left_out)]
        return torch.cat(parts).cpu()[torch.cat(self.left_out).argsort()]

    def _votes(self) -> tuple[Tensor | None, Tensor | None]:
        """The class votes for the scored rows, from their fold's bank and from the other half's."""

        def votes_of(bank: Bank, rows: Reading) -> Tensor:
            return torch.as_tensor(bank(rows.latent, rows.layers).votes)

        if self.banks[0].bank.votes is None:
            return None, None
        table = self.sample.table
        votes = self._out_of_fold(lambda fold, rows: votes_of(self.banks[fold].bank, rows), table)
        if not self.halves:
            return votes, None
        scored = table.take(self.folds.scored)
        per_half = torch.stack([votes_of(half.bank, scored) for half in self.halves]).cpu()
        return votes, self.folds.across_halves(per_half)

    def _terms(
        self, kinds: list[type[Term]], votes: Tensor | None, is_decoded: bool
    ) -> list[list[Term]]:
        """Fits every kind of term that applies, without each fold and then on all rows."""
        sample, classes, each = self.sample, self.classes, []
        typical = None if votes is None else _typical(votes, sample.strata[self.folds.scored])
        for fitted in self.banks:
            training = Training(
                rows=sample.table.take(fitted.rows),
                is_embedding=sample.is_embedding(),
                classes=None if classes is None else classes[fitted.rows],
                learns_classes=classes is not None and not self.is_kept,
                has_logits=self.is_kept or is_decoded,
                strays=sample.strays,
                bank=fitted.bank,
                view_shares=self.view_shares,
                typical_votes=typical,
                random=self.context.random,
            )
            terms = (kind.fit(training) for kind in kinds)
            each.append([x.to(sample.table.latent.device) for x in terms if x is not None])
        return each


def _typical(votes: Tensor, classes: Tensor) -> Tensor:
    """Each class's mean vote for its own held-out rows, shrunk towards the overall mean."""
    own, size = votes.gather(1, classes[:, None])[:, 0], votes.shape[1]
    mean = own.mean().clamp(min=1e-3)
    sums, counts = classes.bincount(own, size), classes.bincount(None, size)
    return ((sums + PSEUDO_ROWS * mean) / (counts + PSEUDO_ROWS)).clamp(min=LEAST_VOTE * mean)
