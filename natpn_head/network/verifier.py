"""Whether a model's answer is right: a logistic regression on its own scores, and on its layers."""

import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.basics.part import Part
from natpn_head.data.answers import OWN_LOG_ODDS
from natpn_head.density.bank import Whitener, side_by_side
from natpn_head.density.latent_map import directions
from natpn_head.density.reductions import log_sum_exp

# The first views are of the answer itself, and any later ones of what surrounds it.
ANSWER_VIEWS = 4
# A kernel between views is exp(SHARPNESS · (cosine − 1)).
SHARPNESS = 1.5
# Beside the answer's kernel: the surroundings', and its product with the scores'.
SURROUNDINGS, INTERACTION = 1 / 6, 0.5
# Scores are clipped at this many deviations, so that a wild one cannot decide alone.
CLIP = 4.0
# With more classes, the layers must tell which one was predicted.
MOST_NAMED_CLASSES = 20


class Verifier(Part):
    """Gives two log odds: of a kernel regression, and of a linear one on the scores alone.

    Both add to the model's own log odds, times `own_weights`. `amplitude` weighs the views' kernels
    against the scores'.
    """

    name = "verifier"
    centre: Tensor  # (S,): the scores' means and deviations
    scale: Tensor
    known_scores: Tensor  # (M, S): the centres' standardised scores, and their whitened views
    known_views: Tensor  # (M, V · W)
    coefficients: Tensor  # (1 + S + M, 2)
    own_weights: Tensor  # (2,)

    def __init__(
        self,
        whitener: Whitener,
        centre: Tensor,
        scale: Tensor,
        known_scores: Tensor,
        known_views: Tensor,
        coefficients: Tensor,
        own_weights: Tensor,
        amplitude: float,
    ) -> None:
        super().__init__()
        self.whitener, self.amplitude = whitener, amplitude
        self.keep(centre=centre, scale=scale, coefficients=coefficients, own_weights=own_weights)
        self.keep(known_scores=known_scores, known_views=known_views)

    def forward(self, views: Tensor, scores: Tensor) -> Tensor:
        """(V, N, W) views and (N, S) scores to (N, 2) log odds."""
        start = start_of(scores)[:, None] * self.own_weights
        return start + self.features(views, scores) @ self.coefficients

    def features(self, views: Tensor, scores: Tensor) -> Tensor:
        """(N, 1 + S + M): a constant, the standardised scores, and the kernel to each centre."""
        z, joined = self.standardised(scores), self.joined(views)
        theirs = self.known_scores
        gaps = (z * z).sum(1, keepdim=True) + (theirs * theirs).sum(1) - 2 * z @ theirs.T
        of_scores, edge = (-0.5 * gaps / z.shape[1]).exp(), ANSWER_VIEWS * views.shape[2]

        def kernel(columns: slice) -> Tensor:
            return (SHARPNESS * (joined[:, columns] @ self.known_views[:, columns].T - 1)).exp()

        of_views = kernel(slice(edge)) * (1 + INTERACTION * of_scores)
        if len(views) > ANSWER_VIEWS:
            of_views = of_views + SURROUNDINGS * kernel(slice(edge, None))
        return torch.cat([torch.ones_like(z[:, :1]), z, of_scores + self.amplitude * of_views], 1)

    def standardised(self, scores: Tensor) -> Tensor:
        return ((scores - self.centre) / self.scale).clamp(-CLIP, CLIP)

    def joined(self, views: Tensor) -> Tensor:
        """The whitened views side by side. The answer's have unit length together, as have the rest."""
        whitened = self.whitener.forward(views)
        groups = [whitened[:ANSWER_VIEWS], whitened[ANSWER_VIEWS:]][
            : 1 + (len(views) > ANSWER_VIEWS)
        ]
        return torch.cat([directions(side_by_side(group)) for group in groups], 1)


def start_of(scores: Tensor) -> Tensor:
    """The model's own log odds, with their far ends drawn in, since those mislead most."""
    return scores[:, OWN_LOG_ODDS].asinh()


def scores_of_logits(logits: Tensor) -> Tensor:
    """A classifier's (N, S) own scores of the labels that it predicts."""
    is_chosen = _is_chosen(logits)
    most, others = logits.amax(1), logits.masked_fill(is_chosen, -1e30)
    log_odds = most - log_sum_exp(others)
    scores = torch.stack([log_odds, log_odds.asinh(), (most - others.amax(1)).log1p(), most], 1)
    is_few = logits.shape[1] <= MOST_NAMED_CLASSES
    return torch.cat([scores, is_chosen.to(scores.dtype)], 1) if is_few else scores


def with_chance_of_right(logits: Tensor, log_odds: Tensor) -> Tensor:
    """Log probabilities in which the predicted label has these log odds, and the rest their ratios."""
    is_chosen, log_odds = _is_chosen(logits), log_odds[:, None]
    others = logits.masked_fill(is_chosen, -1e30).log_softmax(1) - functional.softplus(log_odds)
    return torch.where(is_chosen, -functional.softplus(-log_odds), others)


def _is_chosen(logits: Tensor) -> Tensor:
    return logits.argmax(1, keepdim=True) == torch.arange(logits.shape[1], device=logits.device)
