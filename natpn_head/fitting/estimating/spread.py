"""Fits a family's spread (temperature, noise or dispersion) to held-out rows."""

import math

import torch
from torch import Tensor

from natpn_head.families import Family
from natpn_head.fitting.estimating.decoder import smoothed_mean

COARSE_STEP, MAX_STEPS = 1.0, 24
# The prior blurs a number more than a class, most where the targets are nearly free of noise. So
# their budget rises by this factor, as long as each rise gains so many nats on held-out rows.
RISE, MIN_GAIN, MOST_RISES = 5.0, 0.003, 8


def fit_rise_and_spread(
    family: Family, outputs: Tensor, targets: Tensor, relative_evidence: Tensor
) -> tuple[float, float]:
    """Fits the spread. Gives the log of the factor to raise the budget by, and the log loss."""
    best = (0.0, fit_spread(family, outputs, targets, relative_evidence))
    for _ in range(0 if family.tempered else MOST_RISES):
        before, rise = family.log_spread, best[0] + math.log(RISE)
        loss = fit_spread(family, outputs, targets, relative_evidence + rise)
        if not loss < best[1] - MIN_GAIN:
            family.log_spread = before
            break
        best = (rise, loss)
    return best


def fit_spread(
    family: Family, outputs: Tensor, targets: Tensor, relative_evidence: Tensor
) -> float:
    """Sets `family.log_spread`, and returns the log loss there. The evidence is log(n/n₀)."""
    start = family.log_spread.detach()

    def loss_at(log_spread: Tensor) -> Tensor:
        family.log_spread = log_spread
        estimate, log_evidence = family.link(outputs), relative_evidence + family.log_prior_evidence

        def losses(labels: Tensor) -> Tensor:
            return family.log_loss(estimate, log_evidence, labels)

        loss = smoothed_mean(losses, targets) if family.tempered else losses(targets).mean()
        # Worth a fraction of one row: it only matters where a handful of rows are held out.
        return loss + 0.1 * (log_spread - start).square().sum() / len(targets)

    best, least = start, float(loss_at(start))
    for step in (COARSE_STEP, -COARSE_STEP):
        for _ in range(MAX_STEPS):
            if not (loss := float(loss_at(best + step))) < least:
                break
            best, least = best + step, loss

    free = best.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [free], max_iter=8, tolerance_change=1e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        free.grad = None
        loss = loss_at(free)
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    if (refined := float(loss_at(free.detach()))) < least:
        best, least = free.detach(), refined
    family.log_spread = best
    return least
