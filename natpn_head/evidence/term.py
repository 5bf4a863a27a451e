"""What a term of the evidence is, what it sees of an input, and what it is fitted on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Generator, Tensor

from natpn_head.basics.part import Part
from natpn_head.basics.settings import Settings
from natpn_head.data.rows import Reading
from natpn_head.density.bank import Bank, side_by_side, stacked_views
from natpn_head.density.latent_map import LatentMap
from natpn_head.density.moments import tame_deviation


class Views(NamedTuple):
    """Some rows, in the coordinates that terms share."""

    latent: Tensor
    # A kept classifier's.
    logits: Tensor | None
    # Their `Nearness` to the bank's centres, if there is a bank.
    near: Any
    # The latent after the evidence's latent map, and before its whitening, if there is a map.
    whitened: Tensor
    plain: Tensor


@dataclass(frozen=True)
class Training:
    """The rows of one fold, or all rows, to fit terms on.

    The rows, the bank and the map are on the model's device; `classes`, `validation` and `random`
    are on the CPU. A fitted term is moved to that device.
    """

    rows: Reading
    is_embedding: bool
    # (N,) each row's class; None without classes, or where most rows are nearly alone in theirs.
    classes: Tensor | None
    has_class_logits: bool
    strays: Reading | None
    # None under a certainty budget, which needs one normalized density.
    bank: Bank | None
    # (V,) how much each of its views counts, and (C,) the held-out vote of a class for its own rows.
    view_shares: Tensor
    typical_votes: Tensor | None
    # None where no density over the latent is wanted.
    latent_map: LatentMap | None
    # (N,) mask of the rows to stop gradient training on.
    validation: Tensor
    settings: Settings
    random: Generator

    def joined(self, rows: Reading) -> Tensor:
        """Their whitened views, side by side."""
        assert self.bank is not None
        return side_by_side(self.bank.whitener(stacked_views(rows.latent, rows.layers)))


class Term(Part, ABC):
    """A score of an input, which is higher for more familiar ones."""

    # Its weight in units of `unit`, where fitting/estimating/shares.py does not list it. A term without a
    # share is a penalty that is zero for most familiar inputs, and is added as it is.
    share: ClassVar[float] = 0.2
    # Whether it is part of the latent's normalized density, to which a certainty budget applies.
    is_in_density: ClassVar[bool] = False

    def __init__(self) -> None:
        """A term is saved as its arguments, so one that needs none must not inherit *args."""
        super().__init__()

    @classmethod
    def fit(cls, training: Training) -> Self | None:
        """None where the term does not apply to such rows."""
        return None

    @abstractmethod
    def forward(self, views: Views) -> Tensor:
        """(...) scores."""

    def level(self) -> Tensor | float:
        """A constant in the scores that differs by chance between folds, and is evened out."""
        return 0.0

    def settle(self, held_out: Tensor) -> Tensor:
        """Sees the scores of rows that it was not fitted on, and returns what they now would be."""
        return held_out

    def unit(self, held_out: Tensor) -> Tensor:
        """The difference of scores that its share is a weight for."""
        return tame_deviation(held_out).clamp(min=1e-3)
