"""Measures how far int8 moves the latents of a user's own rows, and warns if that is far."""

import torch
from torch import Tensor

from natpn_head.basics.notices import warn
from natpn_head.data.rows import Reading

MEASURED_ROWS = 32
# As a share of the latents' spread.
HARMFUL_FROM = 0.25


class Harm:
    def __init__(self) -> None:
        self.is_known, self._rows = False, 0
        self._pairs: list[Tensor] = []

    def add(self, rounded: Reading, exact: Reading) -> None:
        """The same rows, in int8 and in float32. It judges once it has enough of them."""
        pair = torch.stack([rounded.latent, exact.latent])
        self._pairs.append(pair if exact.mask is None else pair[:, exact.mask])
        self._rows += len(exact)
        if self._rows < MEASURED_ROWS:
            return
        (found, truth), self._pairs = torch.cat(self._pairs, 1), []
        if len(truth.unique(dim=0)) < MEASURED_ROWS / 4:  # copies have no spread to compare with
            self._rows = 0
            return
        self.is_known = True
        if (moved := (found - truth).norm() / (truth - truth.mean(0)).norm()) > HARMFUL_FROM:
            warn(
                f"int8 moves the latents of {self._rows} of these rows by {moved:.0%} of their "
                'spread, which may cost accuracy. Compare with backend="onnx" in evaluate.'
            )
