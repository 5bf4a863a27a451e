"""`forward`: the head's outputs with gradients, and the Bayesian loss, for a user's own loop."""

import torch
from torch import Tensor

from natpn_head.basics.precision import placed
from natpn_head.calibration import sharpened
from natpn_head.data.rows import Reading
from natpn_head.families import Family
from natpn_head.families.devices import targets_on
from natpn_head.fitting.training.epochs import held_up
from natpn_head.labels import Labels
from natpn_head.labels.base import IGNORE
from natpn_head.state import FitState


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
    state: FitState, reading: Reading, labels: Tensor | None, entropy_weight: float, moving: bool
) -> Output:
    """The logits and log evidence of a padded reading, and with `labels` the loss.

    `moving` says that the latent is being trained under a density that does not follow it.
    """
    device = reading.latent.device
    if torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            return run_head(state, reading, labels, entropy_weight, moving)
    network, family = state.network, state.network.family
    estimate, log_evidence = network.forward(reading, with_votes=not moving)
    estimate = sharpened(estimate, state.calibration.sharpening)
    counted = held_up(family, log_evidence) if moving else log_evidence
    logits = family.logits(estimate, counted)
    output = {} if logits is None else {"logits": placed(logits, device)}
    output["log_evidence"] = log_evidence
    if labels is None:
        return Output(output)
    family.require_target("a loss")
    targets, counts = _targets(state, labels, reading)
    losses = family.bayesian_loss(family.posterior(estimate, counted), targets, entropy_weight)
    total = torch.where(counts.to(device), placed(losses, device), 0.0).sum()
    return Output({"loss": total / counts.sum().clamp(min=1), **output})


def _targets(state: FitState, labels: Tensor, reading: Reading) -> tuple[Tensor, Tensor]:
    """The labels as targets, with zeros for the ignored ones, and a mask of those that count."""
    family, known, layout = state.network.family, state.labels, state.layout
    rows = reading.latent.shape[:-1]
    labels = targets_on(reading.latent.device, torch.as_tensor(labels), family)
    labels = layout.padded_labels(labels, rows, family.strata)
    expected = (*rows, *family.shape)
    if labels.shape not in (expected, (*expected, 1)) and (*labels.shape, 1) != expected:
        raise ValueError(f"labels have shape {tuple(labels.shape)}; these inputs need {expected}.")
    labels = labels.reshape(expected)
    ignored = layout.ignored(known, labels)
    counts = ~(ignored.any(-1) if family.shape else ignored)
    targets = torch.where(ignored, 0, labels)
    counts = counts if reading.mask is None else counts & reading.mask.to(counts.device)
    if not torch.compiler.is_compiling():
        _check_values(family, known, targets[counts] if known.is_vector else targets)
    return targets, counts


def _check_values(family: Family, known: Labels, targets: Tensor) -> None:
    """Raises at a target that is not valid for the task."""
    if not known.has_classes:
        flat = targets.detach().cpu().double().reshape(-1, *family.shape)
        known.encode(list(flat.numpy()))
        return
    most = family.strata - 1 if family.strata else 1
    values = targets.float()
    if (bad := (values < 0) | (values > most) | (values % 1 != 0)).any():
        raise ValueError(
            f"labels hold {targets[bad][0].item()}. In forward they are whole numbers from 0 to "
            f"{most} (for classes, indices into model.classes), or {IGNORE} to be ignored."
        )
