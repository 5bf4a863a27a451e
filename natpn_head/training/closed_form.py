"""The default recipe: convex decoders and closed-form densities, cross-fitted."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from natpn_head.config import HeadConfig
from natpn_head.density import BUDGETS
from natpn_head.density.evidence import Evidence
from natpn_head.families import Family
from natpn_head.network import PosteriorNetwork
from natpn_head.training.budget import fit_lift_and_spread, weigh_terms
from natpn_head.training.decoder import Decoders, Design, fit_decoders
from natpn_head.training.densities import fit_densities
from natpn_head.training.folds import Folds
from natpn_head.training.sample import Sample
from natpn_head.training.spread import fit_spread
from natpn_head.training.term_weights import term_weights


@dataclass(frozen=True)
class Candidate:
    """A network, with what it says of the rows that `Folds.scored` marks."""

    network: PosteriorNetwork
    outputs: Tensor
    log_evidence: Tensor
    log_loss: float


def fit_closed_form(
    families: list[Family], sample: Sample, folds: Folds, config: HeadConfig
) -> Iterator[Candidate]:
    table, scored = sample.table, folds.scored
    design = Design(sample)
    all_decoders = [fit_decoders(family, design, sample, folds) for family in families]
    del design
    evidence, log_evidence = _cross_fit_evidence(sample, folds, config, all_decoders[0])
    offset, labelled = evidence.offset, (table.labelled & folds.held)[scored]
    for family, decoders in zip(families, all_decoders, strict=True):
        outputs, log_loss, level = decoders.outputs[scored], 0.0, 0.0
        rows = (outputs[labelled], table.targets[scored][labelled])
        if config.budget == "calibrated":
            if labelled.any():
                level, log_loss = fit_lift_and_spread(family, *rows, log_evidence[labelled])
            level += float(family.log_prior_evidence)
        elif labelled.any():
            relative = log_evidence[labelled] - family.log_prior_evidence
            log_loss = fit_spread(family, *rows, relative)
        own = Evidence.build(evidence.settings()).restore(evidence.state_dict())
        own.requires_grad_(False).offset = offset + level
        network = PosteriorNetwork(table.latent.shape[1], family, None, decoders.final, own)
        yield Candidate(network, outputs, log_evidence + level, log_loss)


def _cross_fit_evidence(
    sample: Sample, folds: Folds, config: HeadConfig, decoders: Decoders
) -> tuple[Evidence, Tensor]:
    """The first fold's evidence, and every scored row's log evidence from its own fold.

    One refitted on all rows would be on another scale than the scores that calibrate it.
    """
    table, layers = sample.table, config.flow_layers
    source = None
    if sample.classes and config.budget == "calibrated":
        source = "probe" if table.logits is None else "kept"
    first, terms = None, torch.zeros(0)
    for fold, rows in enumerate(folds.training()):
        latent_map, densities, contrast = fit_densities(
            sample, rows, folds.beside(fold), config, layers
        )
        layers = len(densities["latent"].layers)  # the first fold decides for all
        probe = decoders.per_fold[fold] if source == "probe" else None
        evidence = Evidence(densities, latent_map, contrast, probe, source)
        evidence.match_lengths(table.latent[rows])
        if first is None:
            first, terms = evidence, torch.zeros(len(table), len(evidence.term_names))
        with torch.no_grad():
            for part in (~rows if folds.count else rows).nonzero()[:, 0].split(2048):
                logits = None if table.logits is None else table.logits[part]
                terms[part] = evidence.terms(table.latent[part], logits) + _gap(first, evidence)
    assert first is not None
    terms = terms[folds.scored]
    if config.budget == "calibrated":
        weigh_terms(first, terms, term_weights(first, sample, folds, decoders.outputs))
    else:
        first.offset = torch.tensor(BUDGETS[config.budget] * first.density("latent").width)
    return first, terms @ first.weights + first.offset


def _gap(first: Evidence, other: Evidence) -> Tensor:
    """In hundreds of dimensions, a σ that differs by 1% between folds moves log p by several nats."""
    gap = torch.zeros(len(first.term_names))
    for index, name in enumerate(first.densities if first.unit else ()):
        gap[index] = first.density(name).base.log_scale() - other.density(name).base.log_scale()
    return gap
