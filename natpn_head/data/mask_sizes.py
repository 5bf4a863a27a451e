"""Checks that masks have the proportions of their pictures."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from natpn_head.basics.notices import warn
from natpn_head.data.placements import STRETCHED, Placement

Place = Callable[[Any], Placement | None]


def check_mask_sizes(pairs: Iterable[tuple[Any, Any]], place: Place) -> None:
    """Raises at a transposed mask. Warns of other proportions, which a plain resize may explain."""
    stretched = []
    for index, (item, mask) in enumerate(pairs):
        size = list(getattr(mask, "shape", ()))[:2]
        placement = place(item) if len(size) == 2 else None
        if placement is None or _is_rescaled(size, placement[:2]):
            continue
        sizes = (
            f"The mask in row {index} is {size[0]} high and {size[1]} wide, but its picture is "
            f"{placement.height} high and {placement.width} wide"
        )
        if _is_rescaled(size[::-1], placement[:2]):
            raise ValueError(
                f"{sizes}, so it is transposed or turned. Give masks as (height, width), the way "
                "up that a viewer shows the picture."
            )
        # Where the processor crops, the masks may have been cropped to match.
        if placement.affine == STRETCHED:
            stretched.append(sizes)
    if stretched:
        others = f"; {len(stretched) - 1} more differ in shape too" * (len(stretched) > 1)
        warn(
            f"{stretched[0]}{others}. Each mask is stretched over its whole picture, which is "
            "wrong if either was cropped or padded, or if the mask is another picture's."
        )


def _is_rescaled(size: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one (height, width) is a multiple of the other, up to rounding to whole pixels."""
    return abs(size[0] * other[1] - size[1] * other[0]) <= max(*size, *other)
