"""A picture's evidence from its worst patches, joined with that of the picture as a whole."""

from typing import NamedTuple

import torch
from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.density.patch_memory import PatchMemory

# A scratch may cover no more patches than this.
WORST = 2
# Past its onset, a deviation of the whole picture counts as this many of its worst patches.
WHOLE_WEIGHT = 3.0


class Judged(NamedTuple):
    log_evidence: Tensor
    # (B, h, w). One good picture in twenty has a spot above 1.
    patch_map: Tensor


class PatchEvidence(Part):
    """`usual` holds held-out pictures' (median, deviation): of `worst`, and of the whole's evidence.

    The picture as a whole is heard once it is `onset` deviations out.
    """

    name = "patch evidence"
    usual: Tensor  # (2, 2)
    map_unit: Tensor
    scale: Tensor  # (slope, offset), from `strangeness` to log evidence

    def __init__(
        self, memory: PatchMemory, usual: Tensor, map_unit: Tensor, scale: Tensor, onset: float
    ) -> None:
        super().__init__()
        self.memory, self.onset = memory, onset
        self.keep(usual=usual, map_unit=map_unit, scale=scale)

    def forward(self, patches: Tensor, whole: Tensor) -> Judged:
        """From (B, h, w, P) patches, and the (B,) log evidence of the pictures as wholes."""
        distances = self.memory.forward(patches.flatten(0, 2)).reshape(patches.shape[:3])
        strange = strangeness(worst(distances.flatten(1)), whole, self.usual, self.onset)
        return Judged(self.scale[1] - self.scale[0] * strange, distances / self.map_unit)


def worst(distances: Tensor) -> Tensor:
    """(B, patches) to the (B,) log of the mean of the largest."""
    return distances.topk(min(WORST, distances.shape[1])).values.mean(1).log()


def strangeness(worst: Tensor, whole: Tensor, usual: Tensor, onset: float) -> Tensor:
    """In deviations of good pictures' worst patches."""
    of_patches, of_whole = (worst - usual[0, 0]) / usual[0, 1], (usual[1, 0] - whole) / usual[1, 1]
    return torch.maximum(of_patches, WHOLE_WEIGHT * (of_whole - onset))
