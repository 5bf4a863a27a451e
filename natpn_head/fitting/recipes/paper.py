"""The authors' recipe: warm the flow up, train everything by the Bayesian loss, tune the flow."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from natpn_head.basics.notices import warn
from natpn_head.basics.settings import Settings
from natpn_head.density import Density
from natpn_head.density.affine import Affine
from natpn_head.density.descent import descend
from natpn_head.density.latent_map import column_scales
from natpn_head.density.mixture import Mixture
from natpn_head.evidence import BUDGETS, Evidence, WeightedSum
from natpn_head.families import Family
from natpn_head.fitting.estimating.flow import log_budget_of
from natpn_head.fitting.estimating.spread import fit_spread
from natpn_head.fitting.recipes.base import Candidate, Recipe
from natpn_head.fitting.recipes.closed_form import ClosedForm
from natpn_head.fitting.splitting.folds import Folds, make_folds
from natpn_head.network import PosteriorNetwork

PRESET = Settings(
    recipe="paper", latent_dim=16, flow_layers=8, budget="normal", entropy_weight=1e-5
)
WARM_UP_ROUNDS, ROUNDS, PATIENCE = 5, 300, 15
# The flow alone has few parameters, and they must travel far.
FLOW_SPEED_UP = 10.0
# Gradient training is too slow to cross-fit: one part in this many stops it, and one calibrates.
PARTS = 8


class Paper(Recipe):
    trains_density = True

    @classmethod
    def check(cls, settings: Settings, trains_backbone: bool) -> None:
        if not trains_backbone:
            warn(
                "The paper's recipe detects unfamiliar inputs poorly on a frozen backbone, often "
                "no better than chance. Use the default, HeadConfig(), or train the backbone too."
            )

    def folds(self) -> Folds:
        """One held-out fold for the thresholds, and another to stop training on."""
        parts = 2 if self.sample.table.was_trained_on.any() else PARTS
        folds = make_folds(self.sample, self.context.random, parts)
        # With only two folds and no row outside them, validating on one would leave none to train on.
        spare = (folds.assignment > 1).any() or (folds.assignment < 0).any()
        assignment = folds.assignment.masked_fill(folds.beside(0) & ~spare, -1)
        return Folds(assignment, min(folds.count, 1), folds.fair)

    def candidates(self, families: list[Family], folds: Folds) -> list[Candidate]:
        started = [self._start(family, folds) for family in families]
        return [self.finish_joint(self._train(network, folds), folds) for network in started]

    def start_joint(self, parts: Tensor) -> PosteriorNetwork:
        frozen = replace(self, sample=self.trained_on(parts))
        families = frozen.families()
        if len(families) > 1:  # the default recipe chooses among them much faster
            context = replace(self.context, settings=Settings(seed=self.context.settings.seed))
            quick = ClosedForm(frozen.sample, self.labels, context)
            chosen = quick.best(quick.folds()).network.family.name
            families = [family for family in families if family.name == chosen]
        return self._start(families[0], Folds(parts, 1))

    def finish_joint(self, trained: PosteriorNetwork, folds: Folds) -> Candidate:
        return self.around(trained, folds, refits_spread=trained.family.needs_spread)

    def around(
        self, trained: PosteriorNetwork, folds: Folds, refits_spread: bool = False
    ) -> Candidate:
        family, settings = trained.family, self.context.settings
        self._tune_flow(trained, folds, settings.epochs or ROUNDS)
        rows = self.sample.table.take(folds.scored)
        with torch.no_grad():
            outputs, views = trained.outputs(rows)
            log_density = trained.evidence.flow(views.latent)
        count = int(self.sample.totals().sum())
        log_budget = log_budget_of(settings, views.latent.shape[1], log_density, count, family)
        trained.evidence = trained.evidence.replace(log_budget=torch.tensor(log_budget))
        log_evidence = log_budget + log_density
        if refits_spread and rows.labelled.any():
            fit_spread(family, outputs, rows.targets, log_evidence - family.log_prior_evidence)
        log_loss = family.log_loss(family.link(outputs), log_evidence, rows.targets).mean()
        return Candidate(trained, outputs, log_evidence, float(log_loss))

    def _start(self, family: Family, folds: Folds) -> PosteriorNetwork:
        """A new network whose flow is warmed up."""
        table, settings, random = self.sample.table, self.context.settings, self.context.random
        latent, hidden = table.latent, settings.latent_dim or PRESET.latent_dim or 0
        width, zeros, decoder = latent.shape[1], torch.zeros(hidden), None
        mixing = torch.randn(hidden, width, generator=random) / (3 * width) ** 0.5
        bottleneck = Affine(mixing, zeros, latent.mean(0), column_scales(latent))
        if outputs := sum(family.stages[0 if table.logits is None else 1 :]):
            weight = 0.3 / hidden**0.5 * torch.randn(outputs, hidden, generator=random)
            decoder = Affine(weight, torch.zeros(outputs), zeros, zeros + 1)
        layers = PRESET.flow_layers if settings.flow_layers is None else settings.flow_layers
        flow = Density(Mixture.round(zeros[None], 1.0)).with_layers(
            settings.flow, layers or 0, random
        )
        evidence = Evidence(flow, torch.zeros(()))
        network = PosteriorNetwork(width, family, bottleneck, decoder, evidence)
        self._tune_flow(network, folds, WARM_UP_ROUNDS)
        return network

    def _train(self, network: PosteriorNetwork, folds: Folds) -> PosteriorNetwork:
        """Trains the whole network by the Bayesian loss."""
        family, settings, weights = network.family, self.context.settings, self.sample.row_weights()

        def bayesian_losses(indices: Tensor) -> Tensor:
            rows = self.sample.table.take(indices)
            posterior = family.posterior(*network(rows))
            losses = family.bayesian_loss(posterior, rows.targets, settings.entropy_weight)
            return weights[indices] * losses

        self._descend(network, bayesian_losses, folds, settings.epochs or ROUNDS, 1.0)
        return network

    def _tune_flow(self, network: PosteriorNetwork, folds: Folds, rounds: int) -> None:
        """Trains the flow alone by likelihood, on the latents as they now are."""
        z, earlier = network.narrowed(self.sample.table.latent).detach(), network.evidence
        flow = earlier.terms[0].density if isinstance(earlier, WeightedSum) else earlier.flow
        per_dimension = BUDGETS.get(self.context.settings.budget, BUDGETS[PRESET.budget])
        network.evidence = Evidence(flow, torch.tensor(per_dimension * z.shape[1]))
        self._descend(flow, lambda rows: -flow(z[rows]), folds, rounds, FLOW_SPEED_UP)

    def _descend(
        self,
        module: nn.Module,
        losses: Callable[[Tensor], Tensor],
        folds: Folds,
        rounds: int,
        speed_up: float,
    ) -> None:
        """Trains a module's weights with early stopping, at a multiple of the usual learning rate."""
        # Early stopping has its own rows, so that the held-out ones stay unseen.
        validation, settings = folds.beside(0), self.context.settings
        descend(
            [parameter for parameter in module.parameters() if parameter.requires_grad],
            losses,
            (~folds.held & ~validation).nonzero()[:, 0],
            validation.nonzero()[:, 0],
            self.context.random,
            learning_rate=speed_up * settings.learning_rate,
            rounds=rounds,
            patience=settings.patience or PATIENCE,
        )
