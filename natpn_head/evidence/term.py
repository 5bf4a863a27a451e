"""What a term of the evidence is, what it sees of an input, and what it is fitted on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Generator, Tensor

from natpn_head.basics.part import Part
from natpn_head.data.rows import Reading
from natpn_head.density.bank import Bank, side_by_side, stacked_views
from natpn_head.density.moments import tame_deviation


class Views(NamedTuple):
    """Some rows, in the coordinates that terms share."""

    latent: Tensor
    # A kept classifier's, or for classes the linear decoder's.
    logits: Tensor | None
    # Their `Nearness` to the bank's centres, if there is a bank.
    near: Any
    # For the retired terms: the latent after their head's latent map, and before its whitening.
    whitened: Tensor
    plain: Tensor
    # (B, h · w): how far each patch of a picture is from the good ones; for task="anomaly" only.
    patches: Tensor | None = None
    # (..., C): the cosines to the classes, where they have names.
    likeness: Tensor | None = None

    @classmethod
    def of(
        cls, bank: Bank | None, latent: Tensor, logits: Tensor | None, layers: Tensor | None
    ) -> "Views":
        near = None if bank is None else bank.forward(latent, layers)
        return cls(latent, logits, near, latent, latent)


@dataclass(frozen=True)
class Training:
    """The rows of one fold, or all rows, to fit terms on.

    The rows and the bank are on the model's device; `classes` and `random` are on the CPU. A
    fitted term is moved to that device.
    """

    rows: Reading
    is_embedding: bool
    # (N,) each row's class; None without classes, or where most rows are nearly alone in theirs.
    classes: Tensor | None
    # Whether a decoder was fitted to those classes, and whether there are logits at all: its own,
    # or a kept classifier's.
    learns_classes: bool
    has_logits: bool
    strays: Reading | None
    bank: Bank
    # (V,) how much each of its views counts, and (C,) the held-out vote of a class for its own rows.
    view_shares: Tensor
    typical_votes: Tensor | None
    random: Generator

    def joined(self, rows: Reading) -> Tensor:
        """Their whitened views, side by side."""
        return side_by_side(self.bank.whitener(stacked_views(rows.latent, rows.layers)))


class Term(Part, ABC):
    """A score of an input, which is higher for more familiar ones."""

    # The weight of its squared gap, where fitting/estimating/shares.py does not list it.
    share: ClassVar[float] = 0.2
    # A penalty is zero for most familiar inputs, and is already in deviations.
    is_penalty: ClassVar[bool] = False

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

    def settle(self, held_out: Tensor) -> Tensor:
        """Sees the scores of rows that it was not fitted on, and returns what they now would be."""
        return held_out

    def unit(self, held_out: Tensor) -> Tensor:
        """The difference of scores that counts as one deviation."""
        if self.is_penalty:
            return held_out.new_ones(())
        return tame_deviation(held_out).clamp(min=1e-3)
