"""A network whose classes have names, which count beside its decoder or stand in for it."""

import torch
from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.data.rows import Reading
from natpn_head.density.affine import Affine
from natpn_head.density.bank import Bank
from natpn_head.density.prototypes import Prototypes
from natpn_head.evidence import Evidence, Views, WeightedSum
from natpn_head.families import Family
from natpn_head.network.posterior import PosteriorNetwork

# Log odds per unit of cosine, between a newcomer and the classes that have rows.
SLOPE = 15.0


class Newcomers(Part):
    """Lets classes that have a name, but hardly a row, claim inputs from a head on other classes.

    `gains` (C,) multiply their cosines, and are 0 for the others. An input that they claim is
    familiar only if that product is also above `floor`.
    """

    name = "newcomers"
    gains: Tensor

    def __init__(self, gains: Tensor, floor: float) -> None:
        super().__init__()
        self.floor = floor
        self.keep(gains=gains)

    def forward(self, logits: Tensor, likeness: Tensor) -> Tensor:
        """The logits, with a newcomer's raised above the others' by its lead in likeness."""
        leads = self.gains * likeness - self._best_other(likeness)
        claims = logits.amax(-1, keepdim=True) + SLOPE * leads
        return torch.where(self.gains > 0, torch.maximum(logits, claims), logits)

    def chance(self, likeness: Tensor) -> Tensor:
        """(..., 1): the chance that an input is of one of these classes."""
        best = (self.gains * likeness).amax(-1, keepdim=True)
        return (SLOPE * (best - self._best_other(likeness).clamp(min=self.floor))).sigmoid()

    def _best_other(self, likeness: Tensor) -> Tensor:
        return torch.where(self.gains > 0, -1.0, likeness).amax(-1, keepdim=True)


class NamedNetwork(PosteriorNetwork):
    """Its logits are the usual outputs and the cosines to the classes, by two `factors`.

    Those are to the `priors` where there are any: prototypes without the rows, which the decoder has.
    """

    name = "named network"

    def __init__(
        self,
        width: int,
        family: Family,
        decoder: Affine | None,
        evidence: Evidence | WeightedSum,
        prototypes: Prototypes,
        factors: tuple[float, float],
        newcomers: Newcomers | None = None,
        blend: tuple[float, float] | None = None,
        voter: Bank | None = None,
        priors: Prototypes | None = None,
    ) -> None:
        super().__init__(width, family, None, decoder, evidence, blend, voter)
        self.prototypes, self.factors, self.newcomers = prototypes, factors, newcomers
        self.priors = priors

    def outputs(self, reading: Reading, with_votes: bool = True) -> tuple[Tensor, Views]:
        outputs, views = super().outputs(reading, with_votes)
        likeness = self.prototypes.forward(reading.latent)
        if with_votes:
            cosines = likeness if self.priors is None else self.priors.forward(reading.latent)
            outputs = self.factors[0] * outputs + self.factors[1] * cosines
            if self.newcomers is not None:
                outputs = self.newcomers.forward(outputs, likeness)
        return outputs, views._replace(likeness=likeness)

    def encode(self, views: Views) -> Tensor:
        """A newcomer has no rows to be near to, so its inputs get a typical row's gaps."""
        z, gaps = super().encode(views), getattr(self.evidence, "gaps", None)
        if self.newcomers is None or gaps is None or views.likeness is None:
            return z
        chance = self.newcomers.chance(views.likeness)
        return torch.lerp(z, torch.minimum(z, gaps.of_scores(gaps.centres)), chance)

    def without_votes(self) -> PosteriorNetwork:
        return PosteriorNetwork(self.width, self.family, None, self.decoder, self.evidence)
