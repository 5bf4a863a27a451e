"""A bounded memory of good patches, and how far other patches are from what it can explain."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.basics.part import Part

# A patch is compared with blends of this many neighbours, which stand for the patches between them.
NEIGHBOURS = 8
# Of each one's squared distance: what a blend pays for leaning on it.
RIDGE = 0.02
# Of the patches' squared length. Nearer than this, rounding decides.
DISTANCE_FLOOR = 2e-5
# The nearest are sought within the best few of the columns of a table with this many rows.
TABLE_ROWS = 32
# Patches compared at once: what stays in a processor's cache, and what keeps a GPU busy.
AT_ONCE_ON_CPU, AT_ONCE = 256, 8192
# Between two passes over all points, several are picked from so many of the farthest, as long as
# each has this share of the largest squared gap.
CANDIDATES, NEARLY_FARTHEST = 1024, 0.9


class PatchMemory(Part):
    """Neighbours are found along the leading `axes`, and then measured in full."""

    name = "patch memory"
    points: Tensor  # (M, P)
    centre: Tensor  # (P,)
    axes: Tensor  # (P, R)
    sketches: Tensor  # (M, R), padded to fill the table
    squares: Tensor  # their squared lengths
    floor: Tensor

    def __init__(self, points: Tensor, centre: Tensor, axes: Tensor) -> None:
        super().__init__()
        sketches, padding = (points - centre) @ axes, -len(points) % TABLE_ROWS
        self.keep(points=points, centre=centre, axes=axes)
        self.keep(
            sketches=functional.pad(sketches, (0, 0, 0, padding)),
            squares=functional.pad(sketches.square().sum(1), (0, padding), value=1e36),
            floor=DISTANCE_FLOOR * points.square().sum(1).mean() + 1e-20,
        )

    def forward(self, patches: Tensor) -> Tensor:
        """(N, P) patches' (N,) distances to the nearest blend of remembered ones."""
        if torch.compiler.is_compiling():
            products = self._products(patches)
        else:
            parts = patches.split(AT_ONCE_ON_CPU if self.points.is_cpu else AT_ONCE)
            products = torch.cat([self._products(part) for part in parts])
        return torch.maximum(_least_blend(products, 0.01 * self.floor), self.floor).sqrt()

    def _products(self, patches: Tensor) -> Tensor:
        """(N, k, k): of the steps from each patch to its k neighbours."""
        patches = patches.to(self.points)
        sketches = (patches - self.centre) @ self.axes
        distances = torch.addmm(self.squares, sketches, self.sketches.T, alpha=-2)
        nearest = _least(distances, min(NEIGHBOURS, len(self.points)))
        # Only a patch of NaN can be nearest to the padding.
        near = functional.embedding(nearest.clamp(max=len(self.points) - 1), self.points)
        steps = near - patches[:, None]
        return steps @ steps.mT


def _least(values: Tensor, k: int) -> Tensor:
    """The indices of each row's k least values, which lie in the k columns with the least minima."""
    width = values.shape[1] // TABLE_ROWS
    if width <= k:
        return values.topk(k, largest=False).indices
    table = values.view(-1, TABLE_ROWS, width)
    columns = table.amin(1).topk(k, largest=False).indices
    candidates = table.gather(2, columns[:, None].expand(-1, TABLE_ROWS, -1)).flatten(1)
    best = candidates.topk(k, largest=False).indices
    return best // k * width + columns.gather(1, best % k)


def _least_blend(products: Tensor, floor: Tensor) -> Tensor:
    """The least wᵀ(G + ridge)w over weights w that add up to 1, which is 1/(1ᵀ(G + ridge)⁻¹1).

    By elimination, since ONNX cannot solve equations.
    """
    eye = torch.eye(products.shape[1], dtype=products.dtype, device=products.device)
    matrix = (products + (RIDGE * products + floor) * eye).permute(1, 2, 0).contiguous()
    right = torch.ones_like(matrix[0])
    total = torch.zeros_like(right[0])
    for _ in range(len(eye) - 1):
        total, factors = total + right[0].square() / matrix[0, 0], matrix[1:, 0] / matrix[0, 0]
        right = right[1:] - factors * right[0]
        matrix = matrix[1:, 1:] - factors[:, None] * matrix[0, 1:]
    return 1 / (total + right[0].square() / matrix[0, 0])


def farthest_points(points: Tensor, count: int) -> Tensor:
    """The indices, on the CPU, of points that leave none far away; all, if there are no more."""
    if len(points) <= count:
        return torch.arange(len(points))
    squares = points.square().sum(1)
    gaps, chosen = torch.full_like(squares, torch.inf), [squares.argmin()[None]]
    found = 1
    while found < count:
        new, lengths = points[chosen[-1]].T.contiguous(), squares[chosen[-1]]
        parts = points.split(AT_ONCE_ON_CPU * 4 if points.is_cpu else AT_ONCE * 32)
        nearest = torch.cat([torch.addmm(lengths, x, new, alpha=-2).amin(1) for x in parts])
        gaps = torch.minimum(gaps, (nearest + squares).clamp(min=0))
        gaps = gaps.index_fill(0, chosen[-1], -torch.inf)
        far = gaps.topk(min(CANDIDATES, len(points) - found))
        chosen.append(far.indices[_one_by_one(points[far.indices], far.values, count - found)])
        found += len(chosen[-1])
    return torch.cat(chosen).cpu()


def _one_by_one(points: Tensor, gaps: Tensor, most: int) -> list[int]:
    """Each time the point with the largest gap, which narrows the others'. `gaps` are falling.

    It stops once a point that is not among these may be clearly farther.
    """
    squares = points.square().sum(1)
    among = torch.addmm(squares, points, points.T, alpha=-2) + squares[:, None]
    apart, left, picks = among.clamp(min=0).cpu().numpy(), gaps.cpu().numpy().copy(), list[int]()
    enough = NEARLY_FARTHEST * left[-1]
    while len(picks) < most and left[pick := int(left.argmax())] >= enough:
        picks.append(pick)
        np.minimum(left, apart[pick], out=left)
        left[pick] = -np.inf
    return picks
