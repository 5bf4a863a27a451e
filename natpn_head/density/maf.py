"""The masked autoregressive flow of Papamakarios, Pavlakou and Murray, from zuko."""

from torch import Tensor, nn


class MaskedAutoregressiveLayer(nn.Module):
    """One affine autoregressive step; every other layer runs through the coordinates backwards."""

    def __init__(self, width: int, index: int) -> None:
        from zuko.flows import MaskedAutoregressiveTransform

        super().__init__()
        self.reverses = index % 2 == 1
        self.step = MaskedAutoregressiveTransform(width, hidden_features=(max(64, width),) * 2)
        # A new layer is the identity. In one dimension zuko keeps two numbers, not a network.
        for parameter in list(self.step.parameters())[-2:]:
            nn.init.zeros_(parameter)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """(..., H) to (..., H), and the (...) log determinant."""
        moved, log_det = self.step().call_and_ladj(z.flip(-1) if self.reverses else z)
        return moved.flip(-1) if self.reverses else moved, log_det
