"""Finds where preprocessing puts a picture, by passing ramps of grey through it."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from natpn_head.data.placements import STRETCHED, Affine, Placement

# (height, width). Preprocessing that stretches all of these whole is taken to do so always.
TRIED_SIZES = ((200, 320), (640, 480))
# In the coordinates of placements.py: what rounding to 8 bits and resampling may move.
TOLERANCE = 0.02
MOST_SIZES = 4096
# Pairs of passes, which all agree by chance once in a thousand if the picture is flipped at random.
REPEATS = 10
# A centre crop that keeps this much of the shorter side is a classifier's habit, not a choice.
HABITUAL_CROP = 0.75

Preprocess = Callable[[Image.Image], Tensor]


class Placer:
    """Remembers what it found for each size of picture."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, int], Affine | None] = {}

    def placement(self, size: tuple[int, int], preprocess: Preprocess) -> Placement:
        if all(self._probed(tried, preprocess) == STRETCHED for tried in TRIED_SIZES):
            return Placement(*size)
        found = self._probed(size, preprocess)
        return Placement(*size, found or STRETCHED, is_guess=found is None)

    def _probed(self, size: tuple[int, int], preprocess: Preprocess) -> Affine | None:
        if len(self._found) > MOST_SIZES:
            self._found = {}
        known = self._found
        if size not in known:
            known[size] = _measured(size, preprocess)
        return known[size]


def _measured(size: tuple[int, int], preprocess: Preprocess) -> Affine | None:
    """Each ramp tells every pixel of the result one of its coordinates in the picture."""
    height, width = size
    x, y = ((np.arange(n) + 0.5) / n for n in (width, height))

    def seen(greys: Any) -> Tensor:
        pixels = np.broadcast_to(np.round(255 * greys), size).astype(np.uint8)
        return preprocess(Image.fromarray(pixels).convert("RGB")).double().mean(0)

    try:
        black, white, *ramps = (seen(greys) for greys in (0.0, 1.0, x, y[:, None]))
        sources = torch.stack([2 * (ramp - black) / (white - black) - 1 for ramp in ramps], -1)
        if any(not torch.equal(seen(x * y[:, None]), seen(x * y[:, None])) for _ in range(REPEATS)):
            return None
    except Exception:  # a user's function may insist on the size of its own pictures
        return None
    contrast = (white - black).abs()
    is_picture = contrast > 0.99 * contrast.max()  # and not padding
    if not is_picture.any() or is_picture.ndim != 2:
        return None
    cells = torch.tensor(is_picture.shape).flip(0)
    targets = (2 * is_picture.nonzero().flip(1).double() + 1) / cells - 1
    design = torch.cat([sources[is_picture], torch.ones_like(targets[:, :1])], 1)
    matrix = torch.linalg.lstsq(design, targets, driver="gelsd").solution
    if not (design @ matrix - targets).abs().mean() < TOLERANCE:
        return None
    if (matrix.T.flatten() - torch.tensor(STRETCHED)).abs().max() < TOLERANCE / 2:
        return STRETCHED
    a, b, c, d, e, f = matrix.T.flatten().tolist()
    return a, b, c, d, e, f


def without_centre_crop(processor: Any) -> Any:
    """A torchvision transform that resizes and then trims the borders, as one that only resizes."""
    processor = getattr(processor, "val_transforms", processor)  # in transformers' wrapper of timm
    steps = getattr(processor, "transforms", None)
    names = [type(step).__name__ for step in steps] if isinstance(steps, list) else []
    place = next((i for i, name in enumerate(names[:-1]) if name == "Resize"), None)
    if steps is None or place is None or names[place + 1] != "CenterCrop":
        return processor
    resize, crop = copy.copy(steps[place]), steps[place + 1]
    if resize.size is None or min(crop.size) < HABITUAL_CROP * np.min(resize.size):
        return processor
    resize.size, resize.max_size = list(crop.size), None
    whole = copy.copy(processor)
    whole.transforms = [*steps[:place], resize, *steps[place + 2 :]]
    return whole
