"""Where a picture lies on a grid of patches, so that a map can be drawn at the picture's size.

Coordinates run from −1 to 1 across the picture, and across what the backbone is given.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from natpn_head.basics.notices import warn

# (x, y, 1) in the picture to (x, y) in the backbone's input, row by row.
Affine = tuple[float, float, float, float, float, float]
STRETCHED: Affine = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)


class Placement(NamedTuple):
    """A picture's size, and what resizing, cropping or padding did to it."""

    height: int
    width: int
    affine: Affine = STRETCHED
    # Whether that could not be found out.
    is_guess: bool = False

    def packed(self, grid: Sequence[int]) -> Tensor:
        """As one row of numbers, with the (rows, columns) of its grid."""
        return torch.tensor([self.height, self.width, *self.affine, self.is_guess, *grid]).float()

    @classmethod
    def unpacked(cls, row: Tensor) -> tuple[Self, tuple[slice, slice]]:
        """Also gives the part of a padded grid that is this picture's."""
        height, width, a, b, c, d, e, f, is_guess, rows, columns = row.tolist()
        if is_guess:
            warn(
                "Cannot tell where this preprocessing puts a picture, as it is random or adapts to "
                "each one. Maps are drawn as if it resized the whole picture."
            )
        own = cls(int(height), int(width), (a, b, c, d, e, f))
        return own, (slice(int(rows)), slice(int(columns)))

    def on_grid(self) -> tuple[Tensor, Tensor]:
        """Each pixel's (H, W, 2) x and y on the grid, and a mask of those that the backbone saw."""
        x, y = ((2 * torch.arange(n) + 1) / n - 1 for n in (self.width, self.height))
        by_x, by_y, start = torch.tensor(self.affine).view(2, 3).T
        points = x[:, None] * by_x + (y[:, None] * by_y + start)[:, None]
        return points, (points.abs() <= 1).all(-1)

    def share_seen(self) -> float:
        """Of the picture's area."""
        return float(self._replace(height=100, width=100).on_grid()[1].float().mean())

    def drawn(self, cells: Tensor) -> Tensor:
        """An (h, w) map as (H, W), with 0 where the picture was cropped away."""
        if self.affine == STRETCHED:
            return stretched(cells[None], (self.height, self.width))[0]
        points, is_seen = self.on_grid()
        found = functional.grid_sample(
            cells[None, None], points[None].to(cells), "bilinear", "border", False
        )
        return found[0, 0] * is_seen

    def neighbours(self, rows: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each pixel's (4, H, W) nearest cells in the flat grid, their weights, and the mask."""
        points, is_seen = self.on_grid()
        last = torch.tensor([columns, rows]) - 1
        cells = torch.minimum(((points + 1) * (last + 1) / 2 - 0.5).clamp(min=0), last)
        corners = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])[:, None, None]
        near = cells.long() + corners
        weights = (1 - (cells - near).abs()).prod(-1)
        x, y = torch.minimum(near, last).unbind(-1)
        return y * columns + x, weights, is_seen


def stretched(maps: Tensor, size: Sequence[int]) -> Tensor:
    """(B, h, w) maps as (B, *size)."""
    return functional.interpolate(maps[:, None], size, mode="bilinear")[:, 0]
