"""`forward`'s result, and the Bayesian loss on the labels that a training loop passes."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from natpn_head.basics.precision import placed
from natpn_head.calibration import Calibration, sharpened
from natpn_head.data.rows import Reading
from natpn_head.families import Family
from natpn_head.families.no_target import no_target
from natpn_head.fitting.devices import targets_on
from natpn_head.labels import Labels
from natpn_head.labels.base import IGNORE, VOID_PIXEL
from natpn_head.network import PosteriorNetwork

# While the latent is trained, the loss counts at least this many times the prior's evidence.
TRAINING_EVIDENCE = 1000.0


class Output(dict[str, Tensor]):
    """A dict, as `transformers.Trainer` wants, whose entries are attributes too."""

    @property
    def logits(self) -> Tensor:
        return self["logits"]

    @property
    def log_evidence(self) -> Tensor:
        return self["log_evidence"]

    @property
    def loss(self) -> Tensor | None:
        return self.get("loss")


def run_head(
    network: PosteriorNetwork,
    calibration: Calibration,
    known: Labels,
    reading: Reading,
    labels: Tensor | None,
    entropy_weight: float,
    moving: bool,
) -> Output:
    """`moving` says that the latent is being trained under a density that does not follow it."""
    device = reading.latent.device
    if torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            return run_head(network, calibration, known, reading, labels, entropy_weight, moving)
    family = network.family
    estimate, log_evidence = network.forward(reading, with_votes=not moving)
    estimate = sharpened(estimate, calibration.sharpening)
    if not known.has_targets:
        return Output({"log_evidence": log_evidence}) if labels is None else no_target("a loss")
    counted = held_up(family, log_evidence) if moving else log_evidence
    output = {
        "logits": placed(family.logits(estimate, counted), device),
        "log_evidence": log_evidence,
    }
    if labels is None:
        return Output(output)
    targets, counts = _targets(family, known, labels, reading)
    losses = family.bayesian_loss(family.posterior(estimate, counted), targets, entropy_weight)
    loss = torch.where(counts.to(device), placed(losses, device), 0.0).sum() / counts.sum().clamp(
        min=1
    )
    return Output({"loss": loss, **output})


def held_up(family: Family, log_evidence: Tensor) -> Tensor:
    """A stale density would starve the loss of evidence, and drag latents back to where they were."""
    floor: Any = family.log_prior_evidence + math.log(TRAINING_EVIDENCE)
    return log_evidence.detach().clamp(min=floor)


def _targets(
    family: Family, known: Labels, labels: Tensor, reading: Reading
) -> tuple[Tensor, Tensor]:
    """Targets with the ignored ones zeroed, and a mask of the others."""
    rows = reading.latent.shape[:-1]
    labels = targets_on(reading.latent.device, torch.as_tensor(labels), family)
    if len(rows) == 3 and labels.ndim >= 3:
        labels = _at_cell_centres(labels, rows[1:])
        if 0 < family.strata <= VOID_PIXEL:
            labels = torch.where(labels == VOID_PIXEL, IGNORE, labels.long())
    expected = (*rows, *family.shape)
    if labels.shape not in (expected, (*expected, 1)) and (*labels.shape, 1) != expected:
        raise ValueError(f"labels have shape {tuple(labels.shape)}; these inputs need {expected}.")
    labels = labels.reshape(expected)
    ignored = known.ignored(labels)
    counts = ~(ignored.any(-1) if family.shape else ignored)
    targets = torch.where(ignored, 0, labels)
    counts = counts if reading.mask is None else counts & reading.mask.to(counts.device)
    if not torch.compiler.is_compiling():
        _check_values(family, known, targets[counts] if known.is_vector else targets)
    return targets, counts


def _check_values(family: Family, known: Labels, targets: Tensor) -> None:
    if not known.has_classes:
        flat = targets.detach().cpu().double().reshape(-1, *family.shape)
        replace(known, per_position=False).encode(list(flat.numpy()))
        return
    most = family.strata - 1 if family.strata else 1
    values = targets.float()
    if (bad := (values < 0) | (values > most) | (values % 1 != 0)).any():
        raise ValueError(
            f"labels hold {targets[bad][0].item()}. In forward they are whole numbers from 0 to "
            f"{most} (for classes, indices into model.classes), or {IGNORE} to be ignored."
        )


def _at_cell_centres(masks: Tensor, grid: tuple[int, ...]) -> Tensor:
    for dim, cells in enumerate(grid, 1):
        centres = (torch.arange(cells, device=masks.device) + 0.5) * masks.shape[dim] / cells
        masks = masks.index_select(dim, centres.long())
    return masks
