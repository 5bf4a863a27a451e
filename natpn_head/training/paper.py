"""The authors' recipe: warm the flow up, train everything by the Bayesian loss, tune the flow."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from natpn_head.affine import Affine
from natpn_head.config import HeadConfig
from natpn_head.density import BUDGETS, Density
from natpn_head.density.evidence import Evidence
from natpn_head.density.latent_map import column_scales
from natpn_head.density.mixture import Mixture
from natpn_head.families import Family
from natpn_head.network import PosteriorNetwork
from natpn_head.training.budget import weigh_terms
from natpn_head.training.closed_form import Candidate
from natpn_head.training.descent import descend
from natpn_head.training.folds import Folds
from natpn_head.training.sample import Sample
from natpn_head.training.spread import fit_spread

PRESET = HeadConfig.paper()
WARM_UP_ROUNDS, ROUNDS, PATIENCE = 5, 300, 15
# The flow alone has few parameters, and they must travel far.
FLOW_SPEED_UP = 10.0


def fit_paper(family: Family, sample: Sample, folds: Folds, config: HeadConfig) -> Candidate:
    table, weights = sample.table, sample.row_weights()
    network = start_network(family, sample, folds, config)

    def bayesian_losses(rows: Tensor) -> Tensor:
        logits = None if table.logits is None else table.logits[rows]
        posterior = family.posterior(*network(table.latent[rows], logits))
        losses = family.bayesian_loss(posterior, table.targets[rows], config.entropy_weight)
        return weights[rows] * losses

    _descend(network, bayesian_losses, folds, config, config.epochs or ROUNDS, 1.0)
    return finish_network(network, sample, folds, config, may_refit_spread=True)


def start_network(
    family: Family, sample: Sample, folds: Folds, config: HeadConfig
) -> PosteriorNetwork:
    """A new network whose flow is warmed up."""
    latent, logits = sample.table.latent, sample.table.logits
    width, hidden = latent.shape[1], config.latent_dim or PRESET.latent_dim or 0
    mixing = torch.randn(hidden, width) / (3 * width) ** 0.5
    bottleneck = Affine.of(mixing, torch.zeros(hidden), latent.mean(0), column_scales(latent))
    outputs = sum(family.stages[0 if logits is None else 1 :])
    decoder = Affine(hidden, outputs) if outputs else None
    if decoder is not None:
        torch.nn.init.normal_(decoder.weight, std=0.3 / hidden**0.5)
    layers = PRESET.flow_layers if config.flow_layers is None else config.flow_layers
    flow = Density.onto(Mixture.round(torch.zeros(1, hidden), 1.0), config.flow, layers or 0)
    network = PosteriorNetwork(width, family, bottleneck, decoder, Evidence({"latent": flow}))
    _tune_flow(network, sample, folds, config, WARM_UP_ROUNDS)
    return network


def finish_network(
    network: PosteriorNetwork,
    sample: Sample,
    folds: Folds,
    config: HeadConfig,
    may_refit_spread: bool,
) -> Candidate:
    """The last phase, on a copy of the flow and the family."""
    family, evidence = copy.deepcopy(network.family), copy.deepcopy(network.evidence)
    network = PosteriorNetwork(network.width, family, network.bottleneck, network.decoder, evidence)
    _tune_flow(network, sample, folds, config, config.epochs or ROUNDS)
    rows = sample.table.take(folds.scored)
    with torch.no_grad():
        z = network.encode(rows.latent)
        outputs = network.decode(z, rows.logits)
        if config.budget == "calibrated":
            weigh_terms(evidence, evidence.terms(z), {"latent": 1.0})
            evidence.offset = evidence.offset + family.log_prior_evidence
        log_evidence = evidence(z)
    if may_refit_spread and family.needs_spread and rows.labelled.any():
        fit_spread(family, outputs, rows.targets, log_evidence - family.log_prior_evidence)
    log_loss = family.log_loss(family.link(outputs), log_evidence, rows.targets).mean()
    return Candidate(network, outputs, log_evidence, float(log_loss))


def _tune_flow(
    network: PosteriorNetwork, sample: Sample, folds: Folds, config: HeadConfig, rounds: int
) -> None:
    with torch.no_grad():
        z = network.encode(sample.table.latent)
    evidence = network.evidence
    evidence.weights = torch.ones(1)
    evidence.offset = torch.tensor(BUDGETS.get(config.budget, BUDGETS[PRESET.budget]) * z.shape[1])
    _descend(evidence, lambda rows: -evidence(z[rows]), folds, config, rounds, FLOW_SPEED_UP)


def _descend(
    module: torch.nn.Module,
    losses: Callable[[Tensor], Tensor],
    folds: Folds,
    config: HeadConfig,
    rounds: int,
    speed_up: float,
) -> None:
    # Early stopping has its own rows, so that the held-out ones stay unseen.
    validation = folds.beside(0)
    descend(
        [parameter for parameter in module.parameters() if parameter.requires_grad],
        losses,
        (~folds.held & ~validation).nonzero()[:, 0],
        validation.nonzero()[:, 0],
        learning_rate=speed_up * config.learning_rate,
        rounds=rounds,
        patience=config.patience or PATIENCE,
    )
