"""What a term of the evidence is, what it sees of an input, and what it is fitted on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from torch import Generator, Tensor

from natpn_head.basics.part import Part
from natpn_head.basics.settings import Settings
from natpn_head.density import Density
from natpn_head.density.affine import Affine
from natpn_head.density.latent_map import LatentMap
from natpn_head.density.moments import Moments


class Views(NamedTuple):
    """Some rows, in the coordinates that terms share. Each is (..., width)."""

    latent: Tensor
    # An embedding's centred unit vector, or else the same as `whitened`.
    plain: Tensor
    whitened: Tensor
    # A kept classifier's.
    logits: Tensor | None

    @classmethod
    def of(cls, latent_map: LatentMap | None, latent: Tensor, logits: Tensor | None) -> "Views":
        if latent_map is None:
            return cls(latent, latent, latent, logits)
        centred = latent_map.centred(latent)
        whitened = latent_map.whitened(centred)
        return cls(latent, centred if latent_map.unit else whitened, whitened, logits)


@dataclass(frozen=True)
class Training:
    """The rows of one fold, to fit terms on."""

    views: Views
    latent_map: LatentMap
    # Of the latents (an embedding's unit vectors) by class, with the rows that were not sampled.
    moments: Moments
    # (N,) each row's class; None without classes, or where most rows are nearly alone in theirs.
    classes: Tensor | None
    # The linear decoder of these rows, where it gives one logit per class.
    probe: Affine | None
    has_class_logits: bool
    # (N,) mask of the rows to stop gradient training on.
    validation: Tensor
    settings: Settings
    random: Generator


class Term(Part, ABC):
    """A score of an input, which is higher for more familiar ones."""

    # Its weight in units of its deviation, where fitting/shares.py does not list it.
    share: ClassVar[float] = 0.2
    # Whether it is part of the latent's normalized density, to which a certainty budget applies.
    is_in_density: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def fit(cls, training: Training) -> Self | None:
        """None where the term does not apply to such rows."""

    @abstractmethod
    def forward(self, views: Views) -> Tensor:
        """(...) scores."""

    def level(self) -> Tensor | float:
        """A constant in the scores that differs by chance between folds, and is evened out."""
        return 0.0

    def settle(self, held_out: Tensor) -> None:
        """Called once, with the scores of rows that the term was not fitted on."""


class DensityTerm(Term, ABC):
    """The log of a density over one view."""

    def __init__(self, density: Density) -> None:
        super().__init__()
        self.density = density

    def level(self) -> Tensor:
        # In hundreds of dimensions, a σ that differs by 1% moves log p by several nats.
        return self.density.base.log_scale()
