"""Special functions in forms that do not cancel in float32."""

import math

import torch
from torch import Tensor

# From here up, the series below are exact to float32 and to 1e-10 in float64.
SERIES_FROM = 20.0
# From this order up, Debye's expansion of a Bessel function is exact to 1e-7 at every argument.
DEBYE_FROM = 12
# Its polynomials u₁ to u₄, each as a divisor and the factors of tᵏ, tᵏ⁺², …
DEBYE = (
    (24, (3, -5)),
    (1152, (81, -462, 385)),
    (414720, (30375, -369603, 765765, -425425)),
    (39813120, (4465125, -94121676, 349922430, -446185740, 185910725)),
)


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


def scaled_bessel(order: float, x: Tensor) -> tuple[Tensor, Tensor]:
    """log(Iᵥ(x)·e⁻ˣ/xᵛ) and 1 − Iᵥ₊₁(x)/Iᵥ(x), for any order v ≥ 0 and 0 ≤ x < 1e18."""
    steps = max(math.ceil(DEBYE_FROM - order), 0)
    v = order + steps
    root = (x.square() + v * v).sqrt()
    t, excess = v / root, v * v / (root + x)
    factors = [0.0] * (3 * len(DEBYE) + 1)
    for k, (divisor, polynomial) in enumerate(DEBYE, 1):
        for index, factor in enumerate(polynomial):
            factors[k + 2 * index] += factor / divisor / v**k
    series = slope = torch.zeros_like(t)
    for term in reversed(factors):
        series, slope = series * t + term, slope * t + series
    log_scaled = excess - v * (v + root).log() - 0.5 * (2 * math.pi * root).log() + series.log1p()
    # Minus the derivative of the line above.
    shortfall = (v + excess) / (v + root) + x / root / root * (0.5 + t * slope / (1 + series))
    for step in range(steps):  # the recurrence is stable downwards
        rest = 2 * (v - step) - x * shortfall
        log_scaled, shortfall = log_scaled + (x + rest).log(), rest / (x + rest)
    return log_scaled, shortfall


def interpolate(x: Tensor, xs: Tensor, ys: Tensor) -> Tensor:
    """Linearly, along the last dimension of the ascending `xs`."""
    x = x[..., None].contiguous()
    right = torch.searchsorted(xs.contiguous(), x).clamp(1, xs.shape[-1] - 1)
    x0, x1, y0, y1 = (t.gather(-1, i) for t in (xs, ys) for i in (right - 1, right))
    return torch.lerp(y0, y1, ((x - x0) / (x1 - x0)).nan_to_num().clamp(0, 1))[..., 0]
