"""Brings targets, which may be float64, to a device that may have none."""

import torch
from torch import Tensor

from natpn_head.basics.precision import has_float64, placed
from natpn_head.families import Family
from natpn_head.families.normal import NormalFamily


def targets_on(device: torch.device, targets: Tensor, family: Family) -> Tensor:
    """Moves targets to the device, unless they need float64 and it has none."""
    if isinstance(family, NormalFamily) and family.needs_float64 and not has_float64(device):
        return targets.cpu()
    return placed(targets, device)
