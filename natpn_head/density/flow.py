"""A normalized density: invertible layers onto a mixture. A new flow is a line in `FLOWS`."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from natpn_head.density.maf import MaskedAutoregressiveLayer
from natpn_head.density.mixture import Mixture
from natpn_head.density.radial import RadialLayer
from natpn_head.part import Part

# Each takes the width and its place in the stack, and starts as the identity.
FLOWS: dict[str, Callable[[int, int], nn.Module]] = {
    "radial": RadialLayer,
    "maf": MaskedAutoregressiveLayer,
}


class Density(Part):
    def __init__(self, width: int, components: int, flow: str = "radial", layers: int = 0) -> None:
        super().__init__()
        self.width, self.flow = width, flow
        self.layers = nn.ModuleList(FLOWS[flow](width, index) for index in range(layers))
        self.base = Mixture(components)

    def settings(self) -> dict[str, Any]:
        sizes = {"width": self.width, "components": self.base.components}
        return {**sizes, "flow": self.flow, "layers": len(self.layers)}

    @classmethod
    def onto(cls, base: Mixture, flow: str = "radial", layers: int = 0) -> Self:
        density = cls(base.weight.shape[1], base.components, flow, layers)
        density.base = base
        return density

    def forward(self, z: Tensor) -> Tensor:
        """(..., H) to the (...) log density."""
        log_dets = []
        for layer in self.layers:
            z, log_det = layer(z)
            log_dets.append(log_det)
        return sum(log_dets, start=self.base.forward(z))
