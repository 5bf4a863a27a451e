"""From a sample of rows to a fitted, calibrated head."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from natpn_head.calibration import Calibration
from natpn_head.config import HeadConfig
from natpn_head.families import Family, families_for
from natpn_head.fitted import FittedHead
from natpn_head.labels import Labels
from natpn_head.network import PosteriorNetwork
from natpn_head.rows import Scores
from natpn_head.training.closed_form import Candidate, fit_closed_form
from natpn_head.training.folds import FOLDS, Folds, make_folds
from natpn_head.training.paper import finish_network, fit_paper
from natpn_head.training.sample import Sample
from natpn_head.training.shift import fit_shift

# A later, richer family must gain this many nats per row to be chosen.
MIN_FAMILY_GAIN = 0.005
SKETCH_WIDTH = 32
# Gradient training is too slow to cross-fit: one part in this many stops it, and one calibrates.
PAPER_FOLDS = 8


@contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Seeded, differentiable and float32, whatever the caller's modes, which come back after."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(seed)
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default)


def new_families(task: str, labels: Labels, sample: Sample, config: HeadConfig) -> list[Family]:
    kinds = families_for(task, config.count_family)
    families = [kind(labels.shape, len(labels.classes)) for kind in kinds]
    for family in families:
        family.match_prior(sample.table.targets)
    return families


def folds_for(sample: Sample, labels: Labels, config: HeadConfig) -> Folds:
    if config.recipe == "default":
        return make_folds(sample, labels.per_position, FOLDS)
    folds = make_folds(sample, labels.per_position, 2 if sample.table.pinned.any() else PAPER_FOLDS)
    # With only two folds and nothing pinned, validating on one would leave nothing to train on.
    spare = (folds.assignment > 1).any() or (folds.assignment < 0).any()
    assignment = folds.assignment if spare else folds.assignment.masked_fill(folds.beside(0), -1)
    return Folds(assignment, min(folds.count, 1), folds.fair)


def fit_head(sample: Sample, labels: Labels, task: str, config: HeadConfig) -> FittedHead:
    with repeatable(config.seed):
        folds = folds_for(sample, labels, config)
        families = new_families(task, labels, sample, config)
        if config.recipe == "paper":
            candidates = [fit_paper(family, sample, folds, config) for family in families]
        else:
            candidates = list(fit_closed_form(families, sample, folds, config))
        ranked = enumerate(candidates)
        _, best = min(ranked, key=lambda pair: pair[1].log_loss + MIN_FAMILY_GAIN * pair[0])
        return _calibrated(best, sample, labels, folds)


def refit_density(
    trained: PosteriorNetwork,
    sample: Sample,
    labels: Labels,
    config: HeadConfig,
    refit_spread: bool = False,
) -> FittedHead:
    """A new density and calibration around a trained decoder."""
    with repeatable(config.seed):
        trained = copy.deepcopy(trained).to("cpu", torch.float32)
        folds = folds_for(sample, labels, config)
        if config.recipe == "paper":
            candidate = finish_network(trained, sample, folds, config, refit_spread)
        else:
            (candidate,) = fit_closed_form([copy.deepcopy(trained.family)], sample, folds, config)
            trained.evidence = candidate.network.evidence
            rows = sample.table.take(folds.scored)
            outputs = trained.decode(rows.latent, rows.logits).detach()
            candidate = replace(candidate, network=trained, outputs=outputs)
        return _calibrated(candidate, sample, labels, folds)


@torch.no_grad()
def _calibrated(candidate: Candidate, sample: Sample, labels: Labels, folds: Folds) -> FittedHead:
    network, rows = candidate.network, sample.table.take(folds.scored)
    shift, shift_scores = fit_shift(sample.table, folds)
    head = FittedHead(labels, network, shift, Calibration())
    head.sketching = torch.randn(network.width, min(SKETCH_WIDTH, network.width))
    estimate = network.family.link(candidate.outputs)
    scores = Scores(
        estimate=estimate,
        log_evidence=candidate.log_evidence,
        value=network.value(estimate, candidate.log_evidence, rows.logits),
        shift=shift_scores,
        targets=rows.targets,
        labelled=rows.labelled,
    )
    # Sampled positions cannot stand for the whole inputs that `drift` compares.
    if folds.count and not labels.per_position:
        scores = head.with_signals(scores, rows)
    head.calibration = Calibration.of(
        network.family, scores if folds.count else scores.take(slice(0))
    )
    return head
