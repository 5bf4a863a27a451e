"""The fields of `HeadConfig`, which the lower layers read."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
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
    layout: str | None = None
