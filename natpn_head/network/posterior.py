"""The Natural Posterior Network itself: from a latent to χ(x) and log n(x).

z = encoder(x)
χ = link(decoder(x))
n = N · p(z)
posterior = family.update(χ, n)
"""

from typing import Self

import torch
from torch import Tensor

from natpn_head.basics import limits
from natpn_head.basics.limits import MAX_FEATURE
from natpn_head.basics.part import Part
from natpn_head.data.rows import Outputs, Reading
from natpn_head.density.affine import Affine
from natpn_head.density.bank import Bank, stacked_views, vote_logits
from natpn_head.density.mixing import Mixing
from natpn_head.density.reductions import length
from natpn_head.evidence import Evidence, Views, WeightedSum
from natpn_head.families import Family
from natpn_head.network.verifier import Verifier, scores_of_logits, with_chance_of_right

# The log evidence of a row that cannot be read: finite, so that it sorts and is valid JSON.
NO_EVIDENCE = -1e30


def finite_or_none(log_evidence: Tensor, usable: Tensor) -> Tensor:
    """The log evidence, with `NO_EVIDENCE` for rows that are not usable or gave no number."""
    return torch.where(usable & (log_evidence > NO_EVIDENCE), log_evidence, NO_EVIDENCE)


def blended(
    logits: Tensor, votes: Tensor, blend: tuple[float, float], mixing: Mixing | None
) -> Tensor:
    """Joins logits and votes: by the two `blend` factors, or for ordered classes by `mixing`."""
    return blend[0] * logits + blend[1] * votes if mixing is None else mixing.forward(logits, votes)


class PosteriorNetwork(Part):
    """A linear decoder, whose outputs are `blended` with a bank's votes if there is a `blend`.

    That bank is `voter`, or else the evidence's own. Votes rest on remembered latents, so a
    backbone that is being trained does without them. A kept classifier's logits stand in for the
    decoder's first block of outputs, and a `verifier` then sets the probability of its label.
    """

    name = "network"

    def __init__(
        self,
        width: int,
        family: Family,
        bottleneck: Affine | None,
        decoder: Affine | None,
        evidence: Evidence | WeightedSum,
        blend: tuple[float, float] | None = None,
        voter: Bank | None = None,
        verifier: Verifier | None = None,
        mixing: Mixing | None = None,
    ) -> None:
        super().__init__()
        self.width, self.family = width, family
        self.bottleneck, self.decoder, self.evidence = bottleneck, decoder, evidence
        self.blend, self.voter, self.verifier, self.mixing = blend, voter, verifier, mixing

    def forward(self, reading: Reading, with_votes: bool = True) -> tuple[Tensor, Tensor]:
        """The estimate χ(x) and the (...) log n(x), of which `family.posterior` makes the update."""
        reading, usable = self._readable(reading)
        outputs, views = self.outputs(reading, with_votes)
        return self.family.link(outputs), finite_or_none(self.log_evidence(views), usable)

    def encode(self, views: Views) -> Tensor:
        """The narrow latent z."""
        return self.evidence.encode(views)

    def log_evidence(self, views: Views) -> Tensor:
        """log n = log N + log p(z)."""
        log_density: Tensor = self.evidence.flow(self.encode(views))
        return self.evidence.log_budget + log_density

    def outputs(self, reading: Reading, with_votes: bool = True) -> tuple[Tensor, Views]:
        """The decoder's outputs blended with any votes, and the views that the evidence needs."""
        latent = self.narrowed(reading.latent)
        outputs = self.decode(latent, reading.logits)
        logits = outputs if self.family.strata else reading.logits
        views = self.evidence.views(latent, logits, reading.layers)
        if self.blend and with_votes:
            near = views.near if self.voter is None else self.voter.forward(latent, reading.layers)
            assert near.votes is not None
            outputs = blended(outputs, vote_logits(near.votes), self.blend, self.mixing)
        return outputs, views

    def without_votes(self) -> "PosteriorNetwork":
        """The network without the parts of its decoder that rest on remembered latents."""
        has_any = self.blend or self.verifier
        return self.replace(blend=None, voter=None, verifier=None, mixing=None) if has_any else self

    def with_weights_of(self, other: "PosteriorNetwork") -> Self:
        """This network, with the other's trainable layers in place of its own."""
        own = self.arguments().keys() & {"bottleneck", "decoder"}
        return self.replace(**{name: getattr(other, name) for name in own})

    def voting_bank(self) -> Bank | None:
        return (self.voter or self.evidence.bank) if self.blend else None

    def reads_layers(self) -> bool:
        return any(bank and len(bank.centres) > 1 for bank in (self.voter, self.evidence.bank))

    def reads_patches(self) -> bool:
        return False

    def score(self, reading: Reading, with_votes: bool = True) -> Outputs:
        estimate, log_evidence = self.forward(reading, with_votes)
        if self.verifier is not None and with_votes:
            estimate = self.verified(self._readable(reading)[0])
        return self.scores_of(estimate, log_evidence, reading)

    def verified(self, reading: Reading) -> Tensor:
        """A kept classifier's log probabilities, with that of its label set by the verifier."""
        assert self.verifier is not None
        assert reading.logits is not None
        views, logits = stacked_views(reading.latent, reading.layers), reading.logits
        log_odds = self.verifier.forward(views, scores_of_logits(logits))[:, 0]
        return with_chance_of_right(logits / self.family.log_spread.exp(), log_odds)

    def narrowed(self, latent: Tensor) -> Tensor:
        """The backbone's latent, after the bottleneck of the paper's recipe."""
        return latent if self.bottleneck is None else self.bottleneck.forward(latent)

    def decode(self, z: Tensor, logits: Tensor | None) -> Tensor:
        blocks = [] if logits is None else [self.family.adopt(logits)]
        blocks += [] if self.decoder is None else [self.decoder.forward(z)]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)

    def scores_of(self, estimate: Tensor, log_evidence: Tensor, reading: Reading) -> Outputs:
        """Bundles an estimate and its evidence with the prediction, which a kept classifier makes."""
        value, logits = self.family.value(estimate, log_evidence), reading.logits
        if logits is not None:
            own = self.family.own_value(logits).to(value.device).to(value.dtype)
            finite = (length(logits.to(log_evidence.dtype)) < MAX_FEATURE).to(value.device)
            value = torch.where(
                finite if own.ndim == finite.ndim else finite[..., None], own, value
            )
        return Outputs(estimate=estimate, log_evidence=log_evidence, value=value)

    def blank(self, *rows: int) -> Reading:
        """A reading of zeros, with all that this network reads."""
        like = self.evidence.log_budget
        decoded = 0 if self.decoder is None else len(self.decoder.bias)
        kept = sum(self.family.stages) - decoded
        logits = like.new_zeros(*rows, kept) if kept else None
        layers = None
        if self.reads_layers() and self.evidence.bank is not None:
            views, _, width = self.evidence.bank.centres.shape
            layers = like.new_zeros(*rows, views - 1, width)
        return Reading(latent=like.new_zeros(*rows, self.width), logits=logits, layers=layers)

    def _readable(self, reading: Reading) -> tuple[Reading, Tensor]:
        """The reading in the head's dtype with non-finite rows zeroed, and a mask of the finite ones."""
        limits.check_same_width(reading.latent.shape[-1], self.width)
        dtype = self.evidence.log_budget.dtype
        latent, logits, layers = reading.latent.to(dtype), reading.logits, reading.layers
        usable = length(latent, keepdim=True) < MAX_FEATURE
        if logits is not None:
            usable = usable & (length(logits.to(dtype), keepdim=True) < MAX_FEATURE)
        if layers is not None:
            usable = usable & (length(layers.to(dtype).flatten(1), keepdim=True) < MAX_FEATURE)
            layers = torch.where(usable[..., None], layers.to(dtype), 0.0)
        logits = None if logits is None else torch.where(usable, logits.to(dtype), 0.0)
        latent = torch.where(usable, latent, 0.0)
        return Reading(latent=latent, logits=logits, layers=layers), usable[..., 0]
