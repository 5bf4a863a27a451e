"""Special functions in forms that do not cancel in float32."""

import math

import torch
from torch import Tensor

# From here up, the series below are exact to float32 and to 1e-10 in float64.
SERIES_FROM = 20.0


def gamma_entropy(a: Tensor) -> Tensor:
    """The entropy of Gamma(a, 1): a + log Γ(a) + (1 − a)ψ(a)."""
    small, large = a.clamp(max=SERIES_FROM), a.clamp(min=SERIES_FROM)
    direct = small + small.lgamma() + (1 - small) * small.digamma()
    r = 1 / large
    correction = r * (1 / 3 + r * (1 / 12 + r * (1 / 90 - r * (1 / 120 + r / 210))))
    series = 0.5 * (large.log() + 1 + math.log(2 * math.pi)) - correction
    return torch.where(a < SERIES_FROM, direct, series)


def log_rising(x: Tensor, d: Tensor | float) -> Tensor:
    """log Γ(x + d) − log Γ(x), for d ≥ 0."""
    small, large = x.clamp(max=SERIES_FROM), x.clamp(min=SERIES_FROM)
    direct = (small + d).lgamma() - small.lgamma()
    stirling = (large - 0.5) * torch.log1p(d / large) + d * ((large + d).log() - 1)
    series = stirling + _stirling_remainder(large + d) - _stirling_remainder(large)
    return torch.where(x < SERIES_FROM, direct, series)


def _stirling_remainder(x: Tensor) -> Tensor:
    r = 1 / x
    return r * (1 / 12 - r * r * (1 / 360 - r * r / 1260))
