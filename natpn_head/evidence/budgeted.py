"""The parts of n(x) = N · p(z): an encoder, one normalized density, and a budget."""

from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.density import Density
from natpn_head.density.bank import Bank
from natpn_head.evidence.gaps import Gaps
from natpn_head.evidence.term import Views


class Evidence(Part):
    """Without `gaps` and their `bank`, z is the decoder's own latent, as in the paper's recipe."""

    name = "budgeted evidence"
    log_budget: Tensor

    def __init__(
        self, flow: Density, log_budget: Tensor, gaps: Gaps | None = None, bank: Bank | None = None
    ) -> None:
        super().__init__()
        self.flow, self.gaps, self.bank = flow, gaps, bank
        self.keep(log_budget=log_budget)

    def encode(self, views: Views) -> Tensor:
        """The (..., H) latent that the flow is a density over."""
        return views.latent if self.gaps is None else self.gaps.forward(views)

    def views(
        self, latent: Tensor, logits: Tensor | None = None, layers: Tensor | None = None
    ) -> Views:
        return Views.of(self.bank, latent, logits, layers)
