"""The linear decoder by convex solves, with the strength of its L2 penalty chosen on held-out rows."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from natpn_head.data.rows import at_most
from natpn_head.density.affine import Affine
from natpn_head.density.latent_map import column_scales, principal_axes
from natpn_head.families import Family
from natpn_head.families.devices import targets_on
from natpn_head.fitting.estimating.shortlists import MANY_CLASSES, Shortlists
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.fitting.splitting.folds import Folds

PENALTY_STEP = 4.0
MAX_PENALTY_STEPS = 14
SEARCH_ITERATIONS, FINAL_ITERATIONS, HALF_ITERATIONS = 12, 30, 20
# Without held-out rows: this many steps down from a penalty that leaves the outputs near zero.
BLIND_STEPS = 5
# Rows × width × outputs of one solve; past it the decoder takes a random share of the rows.
MAX_WORK = 4e10
CURVATURE_ROWS = 1000
SHARPENINGS = [2 ** (step / 2) for step in range(-2, 11)]


@dataclass(frozen=True)
class Decoders:
    final: Affine | None
    # (N, outputs): for a held-out row, from the fold that did not see it.
    outputs: Tensor
    # (scored rows, outputs): from the one of `Folds.halves` that did not see the row.
    halves: Tensor | None = None


class Design:
    """The features in the eigenbasis of their covariance, where the penalised Hessian is diagonal."""

    def __init__(self, sample: Sample) -> None:
        latent = sample.table.latent
        self.centre = latent.mean(0)
        centred = latent - self.centre
        if sample.is_embedding():
            self.scale = centred.square().mean().sqrt().expand(latent.shape[1])
        else:
            self.scale = column_scales(latent)
        centred /= self.scale
        variances, axes = principal_axes(centred.T @ centred / len(centred))
        useful = variances >= 1e-7 * variances[-1]
        self.variances, self.axes = variances[useful], axes[:, useful]
        self.rotated = centred @ self.axes

    def affine(self, coefficients: Tensor) -> Affine:
        return Affine((self.axes @ coefficients[1:]).T, coefficients[0], self.centre, self.scale)


def fit_decoders(
    family: Family, design: Design, sample: Sample, folds: Folds, random: Generator
) -> Decoders:
    """Fits the linear decoder on all rows, without each fold and on each half. Results are on the CPU."""
    table, stages, device = sample.table, family.stages, design.rotated.device
    family, targets = copy.deepcopy(family).to(device), targets_on(device, table.targets, family)
    outputs = design.rotated.new_zeros(len(table), 0)
    if table.logits is not None:
        outputs, stages = family.adopt(table.logits.to(device)), stages[1:]
    if not stages:
        return Decoders(None, outputs.cpu())
    weights = sample.row_weights() * table.labelled
    blocks, unseen = [], folds.scored
    halves = outputs[unseen].expand(2, -1, -1)
    for width in stages:
        block = _fit_stage(family, design, targets, outputs, weights, folds, width, random)
        outputs = torch.cat([outputs, folds.pick(_predict(design.rotated, block[3:]))], 1)
        halves = torch.cat([halves, _predict(design.rotated[unseen], block[1:3])], -1)
        blocks.append(block[0])
    final, outputs = design.affine(torch.cat(blocks, -1)).cpu(), outputs.cpu()
    if folds.halves is None or table.logits is not None:
        return Decoders(final, outputs)
    return Decoders(final, outputs, folds.across_halves(halves.cpu()))


def tempered_loss(family: Family, logits: Tensor, targets: Tensor) -> tuple[float, float]:
    """The least mean loss over temperatures, and the factor on the logits that gives it."""

    def loss_at(factor: float) -> float:
        def loss(labels: Tensor) -> Tensor:
            return family.stage_loss(factor * logits, labels, logits[:, :0])

        return float(smoothed_mean(loss, targets))

    best = (math.inf, 1.0)
    for factor in SHARPENINGS:
        if (loss := loss_at(factor)) > best[0]:
            break  # it is convex in the factor
        best = (loss, factor)
    return best


def smoothed_mean(loss: Callable[[Tensor], Tensor], targets: Tensor) -> Tensor:
    """The mean loss plus one row's worth of random labels, so that clean data cannot ask for certainty."""
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))
    return loss(targets).mean() + loss(targets[order]).mean() / len(targets)


def _fit_stage(
    family: Family,
    design: Design,
    targets: Tensor,
    earlier: Tensor,
    weights: Tensor,
    folds: Folds,
    width: int,
    random: Generator,
) -> Tensor:
    """Fits one block of the decoder's outputs, with the L2 penalty that held-out rows like best.

    Gives (3 + folds, 1 + rank, width) coefficients: of all rows, of each half, then of each fold.
    """
    training = folds.training()
    coefficients = design.rotated.new_zeros(len(training), 1 + len(design.variances), width)
    if not weights.any():
        return coefficients[:1].expand(3 + len(training), -1, -1)
    rows = weights.nonzero()[:, 0]
    affordable = max(int(MAX_WORK / coefficients[0].numel()), 20 * width)
    if len(rows) > affordable:
        rows = rows[torch.randperm(len(rows), generator=random)[:affordable]]
    problem = _Problem(
        family, design.variances, design.rotated[rows], targets[rows], earlier[rows], random
    )
    if family.strata >= MANY_CLASSES:
        problem = problem.shortlisted(width)
    held = folds.held & folds.scored & (weights > 0)
    held_rows, held_folds = design.rotated[held], Folds(folds.assignment[held], folds.count)

    def held_out_loss(candidate: Tensor) -> tuple[float, float]:
        outputs = held_folds.pick(_predict(held_rows, candidate))
        if family.tempered:
            return tempered_loss(family, outputs, targets[held])
        losses = family.stage_loss(outputs, targets[held], earlier[held])
        return float(losses.mean()), 1.0

    # Logits can be sharpened afterwards, so they need no search among vanishing solutions.
    top = float(design.variances[-1].clamp(min=1))
    penalty = top * (0.25 * problem.curvature(coefficients) if family.tempered else 64.0)
    best, losses = (math.inf, 1.0, penalty, coefficients), []
    for step in range(MAX_PENALTY_STEPS + (0 if family.tempered else 2)):
        coefficients = problem.solve(coefficients, (training * weights)[:, rows], penalty)
        loss, factor = held_out_loss(coefficients) if held.any() else (-min(step, BLIND_STEPS), 1.0)
        losses.append(loss)
        worse_by = loss - best[0]
        if worse_by < 0:
            best = (loss, factor, penalty, coefficients)
        elif worse_by > 0.01 * abs(best[0]) or best[2] > 2 * PENALTY_STEP * penalty:
            break
        penalty /= PENALTY_STEP
    _, factor, penalty, coefficients = best
    if not family.tempered:  # the factor belongs to the penalty that it was found at
        penalty /= PENALTY_STEP ** _vertex_offset(losses)
    start = coefficients.mean(0, keepdim=True)
    final = problem.solve(start, weights[None, rows], penalty, FINAL_ITERATIONS)
    halves = coefficients[:1].expand(2, -1, -1)
    if folds.halves is not None:
        halves = problem.solve(halves, (folds.halves * weights)[:, rows], penalty, HALF_ITERATIONS)
    return factor * torch.cat([final, halves, coefficients])


def _vertex_offset(losses: list[float]) -> float:
    """How many steps past the least loss a parabola through it and its neighbours is lowest."""
    least = losses.index(min(losses))
    if not 0 < least < len(losses) - 1:
        return 0.0
    before, after = losses[least - 1] - losses[least], losses[least + 1] - losses[least]
    return 0.5 * (before - after) / (before + after) if math.isfinite(after) else 0.0


def _predict(rotated: Tensor, coefficients: Tensor) -> Tensor:
    """The (folds, N, width) outputs for (N, rank) rows and (folds, 1 + rank, width) coefficients."""
    return torch.baddbmm(
        coefficients[:, :1], rotated.expand(len(coefficients), -1, -1), coefficients[:, 1:]
    )


@dataclass(frozen=True)
class _Problem:
    """One stage's loss on the rows that it is fitted to. All folds are solved together."""

    family: Family
    variances: Tensor
    rotated: Tensor
    targets: Tensor
    earlier: Tensor
    random: Generator
    shortlists: Shortlists | None = None

    def shortlisted(self, classes: int) -> "_Problem":
        """The problem with shortlists for its loss. A few rows stay whole, to measure the curvature."""
        shortlists = Shortlists.of(self.rotated, self.variances, self.targets, classes)
        some = at_most(len(self.rotated), CURVATURE_ROWS)
        rows = {name: getattr(self, name)[some] for name in ("rotated", "targets", "earlier")}
        return replace(self, shortlists=shortlists, **rows)

    def losses(self, outputs: Tensor) -> Tensor:
        return self.family.stage_loss(outputs, self.targets, self.earlier)

    def curvature(self, coefficients: Tensor) -> float:
        """The mean second derivative of the loss in one output, along a random direction."""
        outputs = _predict(self.rotated, coefficients[:1])[0]
        step = 0.05 * torch.randn(outputs.shape, generator=self.random).to(outputs)
        ends = [(outputs + sign * step).requires_grad_() for sign in (1, -1)]
        high, low = torch.autograd.grad(
            self.losses(ends[0]).sum() + self.losses(ends[1]).sum(), ends
        )
        return max(float(((high - low) * step).sum() / (2 * step.square().sum())), 1e-6)

    def solve(
        self, start: Tensor, weights: Tensor, penalty: float, iterations: int = SEARCH_ITERATIONS
    ) -> Tensor:
        """Minimises the penalised loss by preconditioned L-BFGS, once for each row of `weights`."""
        curvature = self.curvature(start)
        diagonal = torch.cat([start.new_tensor([curvature]), curvature * self.variances + penalty])
        units = diagonal.rsqrt()[:, None]
        shares = (weights / weights.sum(1, keepdim=True).clamp(min=1e-9)).to(start.device)
        # One call of the loss for all folds, since on few rows the calls take most of the time.
        targets, earlier = (torch.cat([x] * len(start)) for x in (self.targets, self.earlier))
        free = (start / units).requires_grad_()
        optimizer = torch.optim.LBFGS(
            [free], max_iter=iterations, history_size=8, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            free.grad = None
            coefficients = free * units
            if self.shortlists is None:
                outputs = _predict(self.rotated, coefficients).flatten(0, 1)
                losses = self.family.stage_loss(outputs, targets, earlier).view_as(shares)
            else:
                losses = self.shortlists.losses(coefficients)
            total = (losses * shares).sum() + 0.5 * penalty * coefficients[:, 1:].square().sum()
            total.backward()
            return total.detach()

        optimizer.step(objective)
        solved = free.detach() * units
        return solved if solved.isfinite().all() else start
