"""A picture's worst patches, as a term of its evidence and as a map."""

import torch
from torch import Tensor

from natpn_head.basics.part import Part
from natpn_head.density.patch_memory import PatchMemory
from natpn_head.evidence.term import Term, Views

# A scratch may cover no more patches than this.
WORST = 2
# Past its onset, a deviation of the whole picture counts as this many of its worst patches.
WHOLE_WEIGHT = 3.0


class PatchMap(Part):
    """Measures patches against good ones. One good picture in twenty has a spot past `map_unit`."""

    name = "patch map"
    map_unit: Tensor

    def __init__(self, memory: PatchMemory, map_unit: Tensor) -> None:
        super().__init__()
        self.memory = memory
        self.keep(map_unit=map_unit)

    def forward(self, patches: Tensor) -> Tensor:
        """(B, h, w, P) patches to their (B, h, w) distances."""
        return self.memory.forward(patches.flatten(0, 2)).reshape(patches.shape[:3])


class WorstPatches(Term):
    name = "worst patches"

    def forward(self, views: Views) -> Tensor:
        assert views.patches is not None
        return -worst(views.patches)


class JoinedPatchMap(PatchMap):
    """That of a head saved in format 2, which itself joins the patches with the whole picture.

    `usual` holds held-out pictures' (median, deviation): of `worst`, and of the whole's evidence.
    """

    name = "patch evidence"
    usual: Tensor  # (2, 2)
    scale: Tensor  # (slope, offset), from deviations to log evidence

    def __init__(
        self, memory: PatchMemory, usual: Tensor, map_unit: Tensor, scale: Tensor, onset: float
    ) -> None:
        super().__init__(memory, map_unit)
        self.onset = onset
        self.keep(usual=usual, scale=scale)

    def joined(self, distances: Tensor, whole: Tensor) -> Tensor:
        """The log evidence, from (B, patches) distances and the pictures' log evidence as wholes."""
        of_patches = (worst(distances) - self.usual[0, 0]) / self.usual[0, 1]
        of_whole = WHOLE_WEIGHT * ((self.usual[1, 0] - whole) / self.usual[1, 1] - self.onset)
        return self.scale[1] - self.scale[0] * torch.maximum(of_patches, of_whole)


def worst(distances: Tensor) -> Tensor:
    """(B, patches) to the (B,) log of the mean of the largest."""
    return distances.topk(min(WORST, distances.shape[1])).values.mean(1).log()
