"""Cheap statistics of the input and of an early layer, for the shift signal."""

import torch
from torch import Tensor

from natpn_adapters.pooling import mean_over_positions

EARLY_CHANNELS = 64
# Odd, so that a pattern of period two, as JPEG and upsampling leave, is not sampled in one phase.
IMAGE_STRIDE, MAP_STRIDE = 5, 3
TINY = 1e-6
# In pixels. Blur and noise change how detail is shared among scales, whatever a picture shows.
DETAIL_STEPS = (1, 2, 4, 8)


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


def of_detail(values: Tensor) -> Tensor | None:
    """A picture's mean absolute Laplacian at several scales, as logs; None for other inputs."""
    if not _is_image(values):
        return None
    green, (height, width) = values[:, values.shape[1] // 2], values.shape[2:]
    margin = min(DETAIL_STEPS[-1], (min(height, width) - 1) // 2)
    # Small pictures have few pixels to spare.
    stride = IMAGE_STRIDE if min(height, width) >= 100 else 1

    def moved(down: int, right: int) -> Tensor:
        rows = slice(margin + down, height - margin + down, stride)
        return green[:, rows, margin + right : width - margin + right : stride].float()

    steps, middle = [min(step, margin) for step in DETAIL_STEPS], 4 * moved(0, 0)
    around = [moved(s, 0) + moved(-s, 0) + moved(0, s) + moved(0, -s) - middle for s in steps]
    return (torch.stack(around, 1).abs().mean((2, 3)) + 1e-4).log()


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
