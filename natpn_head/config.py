"""The head's settings."""

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from natpn_head.density import BUDGETS, FLOWS
from natpn_head.families import FAMILIES


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """Settings of a head. The defaults need no tuning; docs/api.md explains each field.

    >>> HeadConfig(seed=1).budget
    'calibrated'
    >>> HeadConfig.paper(flow="maf").latent_dim
    16
    """

    seed: int = 0
    recipe: str = "default"
    flow: str = "radial"
    flow_layers: int | None = None
    latent_dim: int | None = None
    budget: str = "calibrated"
    entropy_weight: float = 0.0
    count_family: str = "auto"
    shift_signal: bool = True
    autocast: bool = False
    epochs: int | None = None
    patience: int | None = None
    learning_rate: float = 1e-3
    backbone_learning_rate: float | None = None

    def __post_init__(self) -> None:
        choices: dict[str, list[Any]] = {
            "recipe": ["default", "paper"],
            "flow": list(FLOWS),
            "budget": ["calibrated", *BUDGETS],
            "count_family": ["auto", *(n for n, f in FAMILIES.items() if f.task == "count")],
            "shift_signal": [True, False],
            "autocast": [True, False],
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} is unknown; use one of {allowed}."
                )
        whole = {"seed": 0, "flow_layers": 0, "latent_dim": 1, "epochs": 1, "patience": 1}
        for name, least in whole.items():
            self._require_number(name, Integral, int, least)
        for name in ("entropy_weight", "learning_rate", "backbone_learning_rate"):
            self._require_number(name, Real, float, 0)

    def _require_number(self, name: str, kind: type, plain: type, least: int) -> None:
        value: Any = getattr(self, name)
        if value is None and getattr(HeadConfig, name) is None:
            return
        if not isinstance(value, kind) or not least <= plain(value) < float("inf"):
            raise ValueError(f"{name}={value!r} is not valid; use {plain.__name__} >= {least}.")
        object.__setattr__(self, name, plain(value))  # NumPy scalars are not JSON

    @classmethod
    def paper(cls, **overrides: Any) -> "HeadConfig":
        """The authors' recipe: a learned 16-wide latent, 8 radial layers, three training phases."""
        preset = cls(
            recipe="paper", latent_dim=16, flow_layers=8, budget="normal", entropy_weight=1e-5
        )
        return replace(preset, **overrides)
