"""Makes the gaps: centres and scales each term on held-out rows, and gives it its weight."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from natpn_head.density.moments import tame_deviation
from natpn_head.density.reductions import length
from natpn_head.evidence import Term, Views
from natpn_head.evidence.gaps import Gaps, scores_of
from natpn_head.evidence.strays import KnownStrays

# Beside the other terms' weights, which add up to 1. Left-out strays choose among them.
STRAY_WEIGHTS = (0.0625, 0.125, 0.25, 0.5, 1.0)


def weighed(
    terms: Sequence[Term], held_out: Tensor, shares: Mapping[str, float], width: int | None
) -> tuple[Gaps, Tensor]:
    """The gaps of these terms, and their (N, T) held-out scores once each term has seen its own."""
    columns = [term.settle(x) for term, x in zip(terms, held_out.T, strict=True)]
    units = torch.stack([term.unit(x) for term, x in zip(terms, columns, strict=True)])
    weights = torch.tensor([shares.get(term.name, term.share) for term in terms])
    is_penalty = torch.tensor([term.is_penalty for term in terms])
    weights = torch.where(is_penalty, weights, weights / weights[~is_penalty].sum())
    scores = torch.stack(columns, 1)
    return Gaps(terms, scores.median(0).values, units, weights, width), scores


def with_strays_weighed(gaps: Gaps, held_out: Tensor, strays: Views) -> Gaps:
    """Gives the strays' term the least weight that parts its strays well from held-out rows."""
    (place,) = (i for i, term in enumerate(gaps.terms) if isinstance(term, KnownStrays))
    theirs = scores_of(gaps.terms, strays)
    theirs[:, place] = gaps.terms[place].penalty(gaps.terms[place].left_out)

    def at(weight: float) -> Gaps:
        return gaps.replace(weights=gaps.weights.index_fill(0, torch.tensor(place), weight))

    def merit(weight: float) -> float:
        near, far = (length(at(weight).of_scores(x)) for x in (held_out, theirs))
        unit = tame_deviation(near) + 1e-3
        return float((3 * (far - near[:, None]) / unit).sigmoid().mean()) - 0.002 * weight

    return at(max(STRAY_WEIGHTS, key=merit))
