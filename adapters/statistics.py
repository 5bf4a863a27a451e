"""Cheap statistics of the input and of an early layer, for the shift signal."""

from functools import partial

import torch
from torch import Tensor

from natpn_adapters.pooling import mean_over_positions

EARLY_CHANNELS = 64
# Odd, so that a pattern of period two, as JPEG and upsampling leave, is not sampled in one phase.
IMAGE_STRIDE, MAP_STRIDE = 5, 3
TINY = 1e-6
# In pixels. Blur and noise change how detail is shared among scales, whatever a picture shows.
DETAIL_STEPS, GRAIN_STEPS = (1, 2, 4, 8), (1, 4)
# About a third of a grey level. Less grain than this is a matter of rounding.
GRAIN_FLOOR = 5e-3


def thinned(activations: Tensor, channels_first: bool) -> Tensor:
    """(B, *positions, channels): a view of the first channels, at a fraction of a map's positions."""
    values = (activations.movedim(1, -1) if channels_first else activations)[..., :EARLY_CHANNELS]
    return values[:, ::MAP_STRIDE, ::MAP_STRIDE] if values.ndim == 4 else values


def of_early_layer(values: Tensor, mask: Tensor | None) -> Tensor:
    """Each channel's mean and log deviation."""
    values = values.float().flatten(1, -2)
    mean = mean_over_positions(values, mask)
    centred = values - mean[:, None]
    return torch.cat([mean, _log_deviation(mean_over_positions(centred * centred, mask))], -1)


def of_input(values: Tensor, mask: Tensor | None) -> Tensor:
    if not values.is_floating_point():
        return _of_tokens(values, mask)
    return _of_image(values) if _is_image(values) else _of_signal(values)


def of_picture(values: Tensor) -> dict[str, Tensor]:
    """The statistics that only pictures have, by their fields in `Reading`."""
    if not _is_image(values):
        return {}
    grain = _of_grain(values)
    return {
        "detail_statistics": _of_detail(values),
        # Bright scenes are rough or smooth in their own way, so tone is judged beside the texture.
        "tone_statistics": torch.cat([_of_tone(values), grain[:, 2:4].mean(1, keepdim=True)], 1),
        "grain_statistics": grain,
    }


def _of_detail(images: Tensor) -> Tensor:
    """The mean absolute Laplacian at several scales, as logs."""
    moved = partial(_moved, images[:, images.shape[1] // 2])
    middle = 4 * moved(0, 0)
    around = [moved(s, 0) + moved(-s, 0) + moved(0, s) + moved(0, -s) for s in DETAIL_STEPS]
    return ((torch.stack(around, 1) - middle[:, None]).abs().mean((2, 3)) + 1e-4).log()


def _of_grain(images: Tensor) -> Tensor:
    """Mean absolute second differences, as logs: of green and of red minus blue, across and down.

    The last number says how much of the finest ones lies in a few sharp edges.
    """
    each = []
    for s in GRAIN_STEPS:
        for down, right in ((0, s), (s, 0)):
            each.append(_moved(images, down, right) + _moved(images, -down, -right))
    bends = torch.stack(each, 2) - 2 * _moved(images, 0, 0)[:, :, None]
    bends = torch.cat([bends[:, images.shape[1] // 2], bends[:, 0] - bends[:, -1]], 1).flatten(2)
    sizes = (bends.abs().mean(2) + GRAIN_FLOOR).log()
    peak = ((bends[:, :2].square().mean((1, 2)) + TINY).sqrt() + GRAIN_FLOOR).log()
    return torch.cat([sizes, (peak - sizes[:, :2].mean(1))[:, None]], 1)


def _of_tone(images: Tensor) -> Tensor:
    """Each channel's darkest, brightest and mean value, and the log contrast."""
    pixels = _moved(images, 0, 0).flatten(2)
    contrast = _log_deviation(pixels.mean(1).var(1, correction=0, keepdim=True))
    return torch.cat([pixels.amin(2), pixels.amax(2), pixels.mean(2), contrast], 1)


def _moved(planes: Tensor, down: int, right: int) -> Tensor:
    """A grid of points in the last two dimensions, moved by so many pixels or as far as it can be."""
    height, width = planes.shape[-2:]
    margin = min(DETAIL_STEPS[-1], (min(height, width) - 1) // 2)
    # Small pictures have few pixels to spare.
    stride = IMAGE_STRIDE if min(height, width) >= 100 else 1
    top, left = (margin + max(min(step, margin), -margin) for step in (down, right))
    rows, columns = height - 2 * margin, width - 2 * margin
    return planes[..., top : top + rows : stride, left : left + columns : stride].float()


def _is_image(values: Tensor) -> bool:
    return values.is_floating_point() and values.ndim == 4 and values.shape[1] <= 4


def _of_image(images: Tensor) -> Tensor:
    """A picture's statistics.

    Colour: means, deviations and correlations. Sharpness: differences between neighbours.
    """
    pixels = images[:, :, ::IMAGE_STRIDE, :-1:IMAGE_STRIDE].float().flatten(2)
    steps = images[:, :, ::IMAGE_STRIDE, 1::IMAGE_STRIDE].float().flatten(2) - pixels
    mean = pixels.mean(2)
    centred = pixels - mean[..., None]
    variance = (centred * centred).mean(2)
    standard = centred / (variance + TINY).sqrt()[..., None]
    # Half the mean square of a difference is 1 − correlation, without the cancellation.
    apart = standard - standard.roll(1, 1)
    unlike = (0.5 * (apart * apart).mean(2) + 1e-4).log()
    sharpness = _log_deviation((steps * steps).mean((1, 2))[:, None])
    return torch.cat([mean, _log_deviation(variance), unlike, sharpness], 1)


def _of_tokens(ids: Tensor, mask: Tensor | None) -> Tensor:
    """A text's length and the rarity of its tokens, as vocabularies are roughly in order of frequency."""
    ranks = (ids.flatten(1).float().abs() + 1).log()[..., None]
    real = torch.ones_like(ranks[..., 0], dtype=torch.bool) if mask is None else mask
    mean = mean_over_positions(ranks, real)
    spread = (mean_over_positions((ranks - mean[:, None]) ** 2, real) + TINY).sqrt()
    return torch.cat([(real.sum(1, keepdim=True).float() + 1).log(), mean, spread], 1)


def _of_signal(values: Tensor) -> Tensor:
    """Level, loudness and roughness of a waveform or a spectrogram."""
    flat = values.float().flatten(1)
    mean = flat.mean(1, keepdim=True)
    squares = [(x * x).mean(1, keepdim=True) for x in (flat - mean, flat[:, 1:] - flat[:, :-1])]
    return torch.cat([mean, *map(_log_deviation, squares)], 1)


def _log_deviation(variance: Tensor) -> Tensor:
    return 0.5 * (variance + TINY).log()
