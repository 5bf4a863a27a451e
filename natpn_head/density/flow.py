"""A normalized density: invertible layers onto a mixture. A new flow is a line in `FLOWS`."""

from collections.abc import Callable, Iterable

from torch import Generator, Tensor, nn

from natpn_head.basics.part import Part
from natpn_head.density.maf import MaskedAutoregressiveLayer
from natpn_head.density.mixture import Mixture
from natpn_head.density.radial import RadialLayer

# Each makes a layer that is the identity, from the width and its place in the stack.
FLOWS: dict[str, Callable[[int, int, Generator], Part]] = {
    "radial": RadialLayer.new,
    "maf": MaskedAutoregressiveLayer.new,
}


class Density(Part):
    name = "density"

    def __init__(self, base: Mixture, layers: Iterable[Part] = ()) -> None:
        super().__init__()
        self.layers, self.base = nn.ModuleList(layers), base

    def with_layers(self, flow: str, count: int, random: Generator) -> "Density":
        """The same density, with layers to be trained."""
        width = self.base.weight.shape[1]
        return Density(self.base, [FLOWS[flow](width, index, random) for index in range(count)])

    def forward(self, z: Tensor) -> Tensor:
        """(..., H) to the (...) log density."""
        log_dets = []
        for layer in self.layers:
            z, log_det = layer(z)
            log_dets.append(log_det)
        return sum(log_dets, start=self.base.forward(z))
