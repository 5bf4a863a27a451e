"""Fits a family's spread (temperature, noise or dispersion) to held-out rows."""

import math

import torch
from torch import Tensor

from natpn_head.families import Family
from natpn_head.fitting.estimating.decoder import smoothed_mean

COARSE_STEP, MAX_STEPS = 1.0, 24
# Where targets are nearly free of noise, even a 0.1% share of the prior spoils predictions.
# Evidence is then raised by a factor, if that gains this many nats on held-out rows.
LEVELS, MIN_LEVEL_GAIN = (200.0, 6000.0, 200_000.0), 0.05
# The prior blurs a number more than it does a class, so numbers always get this much.
LEAST_LEVEL = 5.0


def fit_level_and_spread(
    family: Family, outputs: Tensor, targets: Tensor, relative_evidence: Tensor
) -> tuple[float, float]:
    """Fits the spread. Gives the log of the factor to raise all evidence by, and the log loss."""
    least = 0.0 if family.tempered else math.log(LEAST_LEVEL)
    if not len(targets):
        return least, 0.0
    best = (least, fit_spread(family, outputs, targets, relative_evidence + least))
    for level in () if family.tempered else map(math.log, LEVELS):
        before = family.log_spread
        loss = fit_spread(family, outputs, targets, relative_evidence + level)
        if loss > best[1] - MIN_LEVEL_GAIN:
            family.log_spread = before
            break
        best = (level, loss)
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
