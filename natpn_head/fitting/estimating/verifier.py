"""Fits a verifier: the mode of a Gaussian process's posterior, with Nyström's centres."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor
from torch.nn import functional

from natpn_head.data.rows import at_most
from natpn_head.fitting.estimating.banks import EMBEDDING, MOST_CENTRES, whitener_of
from natpn_head.fitting.splitting.folds import Folds
from natpn_head.network.verifier import Verifier, start_of

# Prior variances in log odds: of the intercept, of each score's slope, and of the views' kernel,
# among which held-out rows choose. `benchmarks/answers.py --only choices` varies them.
INTERCEPT, SLOPE, AMPLITUDES = 10.0, 1 / 3, (8.0, 2.0, 32.0)
# How far held-out rows may move the log odds, as prior deviations of a shift and of a factor.
SHIFT, FACTOR = 0.3, 0.3
MOST_ROWS, ROWS_AT_ONCE, ITERATIONS = 8000, 2048, 60


def fit_verifier(
    views_of: Callable[[Tensor], Tensor],
    scores: Tensor,
    right: Tensor,
    labelled: Tensor,
    folds: Folds,
    random: Generator,
) -> tuple[Verifier, Tensor]:
    """Fits on the `labelled` rows. Also gives every row's (N, 2) log odds, from outside its fold.

    `views_of` gives the (V, rows, W) views at some indices. All is on the CPU.
    """
    rows = labelled.nonzero()[:, 0]
    rows = rows[at_most(len(rows), MOST_ROWS)]
    blank = _unfitted(views_of, scores, rows[at_most(len(rows), MOST_CENTRES)], random)
    masks = torch.cat([folds.training(), torch.ones_like(labelled)[None]])[:, rows]
    start, targets, size = start_of(scores[rows]), right[rows].float(), 1 + scores.shape[1]
    own = Folds(folds.assignment[rows], folds.count)
    deviations = torch.tensor([INTERCEPT, *[SLOPE] * (size - 1)]).sqrt().diag()

    def features(verifier: Verifier, chosen: Tensor) -> Tensor:
        parts = chosen.split(ROWS_AT_ONCE)
        return torch.cat([verifier.features(views_of(part), scores[part]) for part in parts])

    # The features are linear in the amplitude, so two passes serve for all.
    low, high = (features(blank.replace(amplitude=x), rows) for x in (0.0, 1.0))
    tried = []
    for amplitude in AMPLITUDES if own.held.any() else AMPLITUDES[:1]:
        x = torch.lerp(low, high, amplitude)
        # The ridge outweighs rounding where centres are copies.
        among = _root_inverse(x[at_most(len(rows), MOST_CENTRES), size:], 2e-3 * amplitude)
        basis = torch.block_diag(deviations, among)
        found = basis @ _logistic(x @ basis, start, targets, masks)
        log_odds = start + own.pick((x @ found).T)
        losses = functional.binary_cross_entropy_with_logits(log_odds, targets, reduction="none")
        tried.append((float(losses[own.held].sum()), amplitude, found, log_odds))
    _, amplitude, found, log_odds = min(tried, key=lambda each: each[0])
    shift, factor = _platt_scaling(log_odds, targets, own.held)
    found, weights = factor * found, torch.tensor([factor, 1.0])
    found[0] += shift
    linear = deviations @ _logistic(low[:, :size] @ deviations, start, targets, masks)
    both = torch.stack([found, functional.pad(linear, (0, 0, 0, len(found) - size))], -1)
    final = both[:, -1].contiguous()
    verifier = blank.replace(amplitude=amplitude, coefficients=final, own_weights=weights)
    each = [
        torch.einsum("nd,dfo->fno", features(verifier, part), both)
        for part in torch.arange(len(scores)).split(ROWS_AT_ONCE)
    ]
    return verifier, start_of(scores)[:, None] * weights + folds.pick(torch.cat(each, 1))


def _platt_scaling(log_odds: Tensor, targets: Tensor, held: Tensor) -> tuple[float, float]:
    """The shift and factor that best calibrate the `held` rows, since a posterior's mode is too sure."""
    x = torch.stack([torch.full_like(log_odds, SHIFT), FACTOR * log_odds], 1)
    shift, factor = _logistic(x, log_odds, targets, held[None])[:, 0].tolist()
    return SHIFT * shift, max(1 + FACTOR * factor, 0.1)


def _unfitted(
    views_of: Callable[[Tensor], Tensor], scores: Tensor, centres: Tensor, random: Generator
) -> Verifier:
    """A verifier with these rows as its centres, and no coefficients yet. It has seen no label."""
    views, own, nothing = views_of(centres), scores[centres], torch.zeros(0)
    whitener = whitener_of(views, 0 * centres, True, *EMBEDDING, random)
    sizes = whitener(views).square().sum(-1, keepdim=True).mean(1, keepdim=True)
    whitener = whitener.replace(factors=sizes.clamp(min=1e-6).rsqrt())
    scale = own.std(0, correction=0).clamp(min=1e-2)
    blank = Verifier(whitener, own.mean(0), scale, nothing, nothing, nothing, nothing, 0.0)
    return blank.replace(known_scores=blank.standardised(own), known_views=blank.joined(views))


def _root_inverse(matrix: Tensor, ridge: float) -> Tensor:
    """The B for which Bᵀ · (matrix + ridge · I) · B is the identity."""
    eye = torch.eye(len(matrix), dtype=torch.float64)
    lower = torch.linalg.cholesky(matrix.double() + ridge * eye)
    inverse: Tensor = torch.linalg.solve_triangular(lower.T, eye, upper=True)
    return inverse.float()


@torch.enable_grad()
def _logistic(x: Tensor, start: Tensor, targets: Tensor, masks: Tensor) -> Tensor:
    """(D, masks) coefficients of logistic regressions under a standard normal prior, one per mask."""
    # In these coordinates the loss is about equally curved in all directions.
    units = _root_inverse(0.1 * x.double().T @ x.double(), 1.0)
    scaled, free = x @ units, x.new_zeros(x.shape[1], len(masks), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [free],
        max_iter=ITERATIONS,
        tolerance_change=1e-3,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        free.grad = None
        signed = (start[:, None] + scaled @ free) * (1 - 2 * targets)[:, None]
        total = (functional.softplus(signed) * masks.T).sum() + 0.5 * (units @ free).square().sum()
        total.backward()
        return total.detach()

    optimizer.step(objective)
    return units @ free.detach()
