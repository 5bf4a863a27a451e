"""The head's settings, checked against what is registered."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from natpn_head.basics.choices import check_choice
from natpn_head.basics.settings import Settings
from natpn_head.density import FLOWS
from natpn_head.evidence import BUDGETS
from natpn_head.families import families_for
from natpn_head.fitting.recipes import RECIPES
from natpn_head.fitting.recipes.paper import PRESET
from natpn_head.layouts import LAYOUTS, TASK_LAYOUTS


@dataclass(frozen=True, kw_only=True)
class HeadConfig(Settings):
    """Settings of a head. The defaults need no tuning.

    Args:
        seed: Fixes the folds and all training.
        recipe: "default", or "paper" for the authors' gradient training.
        flow: "radial" or "maf", the kind of layer in the density.
        flow_layers: How many such layers. None is 2, or 8 in the paper's recipe.
        latent_dim: The most columns that the density's latent has. None is one per term, or 16.
        budget: "calibrated" lets held-out rows choose it; the paper has "exp-half", "exp", "normal".
        entropy_weight: The weight of the posterior's entropy in the Bayesian loss.
        count_family: "poisson", "negative_binomial", or "auto" to let held-out rows choose.
        shift_signal: Whether to fit the signal behind the decision "shifted".
        autocast: Runs the backbone in bfloat16, in `fit` and ever after, where the processor has it.
        epochs: The most epochs of gradient training.
        patience: How many epochs without a gain stop it.
        learning_rate: The head's, in gradient training.
        backbone_learning_rate: The backbone's. None chooses by its size.
        layout: What gets a posterior: "whole", "words" or "grid". None chooses by the labels.

    >>> natpn.HeadConfig(seed=1).budget
    'calibrated'
    """

    def __post_init__(self) -> None:
        choices: dict[str, list[Any]] = {
            "recipe": list(RECIPES),
            "layout": [None, *(x for x in LAYOUTS if LAYOUTS[x] not in TASK_LAYOUTS.values())],
            "flow": list(FLOWS),
            "budget": ["calibrated", *BUDGETS],
            "count_family": ["auto", *(family.name for family in families_for("count"))],
            "shift_signal": [True, False],
            "autocast": [True, False],
        }
        for name, allowed in choices.items():
            check_choice(name, getattr(self, name), allowed)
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
        """The authors' recipe: a learned 16-wide latent, 8 radial layers, three training phases.

        Args:
            overrides: Any fields to set otherwise.

        >>> natpn.HeadConfig.paper(flow="maf").latent_dim
        16
        """
        return cls(**vars(PRESET) | overrides)
