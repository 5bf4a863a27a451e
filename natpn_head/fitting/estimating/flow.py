"""Fits the default's flow by likelihood on held-out rows, and lets those rows choose the budget."""

import math

import scipy
import torch
from torch import Generator, Tensor

from natpn_head.basics.settings import Settings
from natpn_head.density import FLOWS, Density
from natpn_head.density.descent import descend
from natpn_head.density.falling import FallingRadialLayer
from natpn_head.density.mixture import Mixture
from natpn_head.evidence import BUDGETS
from natpn_head.evidence.gaps import Gaps
from natpn_head.families import Family

LAYERS, ITERATIONS = 2, 20
# In deviations under the typical score. Made-up rows there steady a fit on few real ones, and a
# real one counts as no farther out than the last figure, lest one wild row flatten the density.
MADE_UP, FARTHEST = (-1.0, 0.0, 1.0, 2.0), 8.0
# What a free-form flow pays, in nats, for each nat by which it rises as a gap grows.
RISE_PENALTY = 30.0
# N rows measure a probability to within 0.5/√N. The prior's mean share is half of that.
PRIOR_SHARE = 0.25
# In nats under the median density.
WIDEST_FALL = 15.0


def fit_flow(gaps: Gaps, scores: Tensor, settings: Settings, random: Generator) -> Density:
    """The density of the latents of held-out rows, whose terms have these (N, T) scores."""
    made_up = gaps.centres - torch.tensor(MADE_UP)[:, None] * gaps.units
    z = gaps.of_scores(torch.cat([scores.maximum(gaps.centres - FARTHEST * gaps.units), made_up]))
    base = Mixture.round(0 * z[:1], float(z.square().mean()))
    count = LAYERS if settings.flow_layers is None else settings.flow_layers
    if settings.flow == "radial":
        return _radial(base, z, count)
    layers = [FLOWS[settings.flow](z.shape[1], index, random) for index in range(count)]
    return _free_form(Density(base, layers), z, settings, random).requires_grad_(False)


def log_budget_of(
    settings: Settings, width: int, log_density: Tensor, rows: int, family: Family
) -> float:
    """log N: the paper's for a latent of this width, or the one that held-out rows choose.

    That one leaves the prior a mean share of those rows' posteriors that `rows` could not measure.
    """
    if settings.budget in BUDGETS:
        return BUDGETS[settings.budget] * width
    # Else one wild row among few would raise the budget until nothing fell back to the prior.
    own = log_density.double().clamp(min=float(log_density.median()) - WIDEST_FALL)
    wanted = PRIOR_SHARE / math.sqrt(rows)
    least, most = -float(own.max()) - 20, -float(own.min()) + 20
    found = scipy.optimize.brentq(
        lambda log_ratio: float((-own - log_ratio).sigmoid().mean()) - wanted, least, most
    )
    return float(found) + float(family.log_prior_evidence)


def _radial(base: Mixture, z: Tensor, count: int) -> Density:
    """Radial layers at the origin, fitted by L-BFGS."""
    if not count:
        return Density(base)
    layers = [FallingRadialLayer.new(index) for index in range(count)]
    flow, free = Density(base, layers), [layer.logs.requires_grad_() for layer in layers]
    optimizer = torch.optim.LBFGS(
        free, max_iter=ITERATIONS, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        # A weak prior keeps each layer near the identity where the rows say nothing of it.
        loss = torch.stack(free).square().sum() * 0.02 / len(z) - flow.forward(z).mean()
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    flow = Density(base, map(FallingRadialLayer, free))
    return flow if flow.forward(z).isfinite().all() else Density(base)


def _free_form(flow: Density, z: Tensor, settings: Settings, random: Generator) -> Density:
    """Trains layers of any kind, on latents with random signs so that the origin stays the centre."""
    mirrored = z * (2 * torch.randint(2, z.shape, generator=random) - 1)
    nearer = z * torch.rand(z.shape, generator=random) * 3 * torch.rand(len(z), 1, generator=random)
    farther = nearer + z * (torch.rand(z.shape, generator=random) < 0.3) * 0.3

    def losses(rows: Tensor) -> Tensor:
        own, near, far = flow.forward(torch.stack([mirrored[rows], nearer[rows], farther[rows]]))
        return torch.sub(RISE_PENALTY * (far - near).relu(), own)

    order = torch.randperm(len(z), generator=random)
    descend(
        flow.parameters(),
        losses,
        order[len(z) // 4 :],
        order[: len(z) // 4],
        random,
        learning_rate=settings.learning_rate,
        rounds=settings.epochs or 20,
        patience=settings.patience or 3,
    )
    return flow
