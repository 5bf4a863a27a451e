"""Sounds, in the forms that audio libraries and data sets give them, as one channel of floats."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from natpn_adapters.items import as_tensor, column_of

SAMPLE_KEYS = ("audio", "array", "raw", "waveform", "samples", "bytes", "path")
RATE_KEYS = ("sampling_rate", "sample_rate", "samplerate", "rate", "sr")
MOST_CHANNELS = 8
# With more than two channels, a shorter array is more likely a few frames of ready features.
FEWEST_SAMPLES = 400


def sound_of(item: Any) -> tuple[Any, Any]:
    """An input's samples or file, and the rate that is given beside them, or None."""
    if hasattr(item, "get_all_samples"):  # torchcodec's decoder, which data sets hold
        item = item.get_all_samples()
    if _is_decoded(item):
        return item.data, item.sample_rate
    if isinstance(item, Mapping):
        named = {str(name).lower(): value for name, value in item.items() if value is not None}
        found = next((named[key] for key in SAMPLE_KEYS if key in named), None)
        samples, rate = (item, None) if found is None else sound_of(found)
        beside = next((named[key] for key in RATE_KEYS if key in named), None)
        return samples, beside if rate is None else rate
    if isinstance(item, tuple | list) and len(item) == 2:
        for samples, rate in (item, item[::-1]):
            is_array = isinstance(samples, np.ndarray | Tensor | list) and not _is_number(samples)
            if is_array and _is_number(rate):
                return samples, rate
    return item, None


def is_sound_with_rate(value: Any) -> bool:
    """Whether a tuple, dict or decoder is one sound, and not several or a sound and its label."""
    if hasattr(value, "get_all_samples") or _is_decoded(value):
        return True
    if isinstance(value, Mapping):
        return _is_number(sound_of(value)[1])
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    samples, rate = sound_of(value)
    if rate is None or samples is value[1]:  # a label never comes first
        return rate is not None
    # Slow sensors sample at round rates. Other numbers that small, such as years, are labels.
    return bool(rate % 1 == 0 and (rate >= 4000 or rate in (1000, 2000, 3000)))


def is_waveform(shape: Sequence[int]) -> bool:
    """Whether an array is samples, perhaps in channels, and not features made from them."""
    has_channels = len(shape) == 2 and (
        min(shape) <= 2 or (min(shape) <= MOST_CHANNELS and max(shape) >= FEWEST_SAMPLES)
    )
    return has_channels or len(shape) == 1


def checked_rate(item: Any, rate: Any, usual_rate: int) -> int:
    """The `rate` that was found in an input of samples, or `usual_rate` for a bare array."""
    # A dict of samples may have its rate under a name that we do not know.
    if rate is None and isinstance(column_of(item, ["audio"]), Mapping):
        raise ValueError(
            f'This input has {list(item)}. Give {{"array": ..., "sampling_rate": ...}}.'
        )
    if rate is not None and not (_is_number(rate) and rate >= 1 and rate % 1 == 0):
        raise ValueError(f"This sound's rate is {rate!r}. Give its samples per second, as 16000.")
    return usual_rate if rate is None else int(rate)


def one_channel(sound: Any) -> np.ndarray:
    """The mean of an array's channels, with integers scaled by their type's range."""
    tensor = as_tensor(sound).cpu()
    samples: np.ndarray = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if samples.ndim not in (1, 2):
        raise ValueError(
            f"This sound has shape {samples.shape}. Give (samples,), (samples, channels) or "
            "(channels, samples), and several sounds in a list."
        )
    if samples.dtype.kind in "iu":
        # Narrower samples in a wider type would be scaled to silence.
        peak = np.abs(samples).max(initial=0)
        if samples.itemsize > 2 and 0 < peak <= 2 ** (4 * samples.itemsize - 1):
            raise ValueError(
                f"These samples are {samples.dtype}, which does not tell how loud they are. Give "
                "floats from −1 to 1, or for 16-bit sound np.array(samples, np.int16)."
            )
        samples = samples / 2.0 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return (
        samples.mean(int(np.argmin(samples.shape)))
        if samples.ndim == 2 and samples.size
        else samples
    )


def _is_decoded(value: Any) -> bool:
    """Whether a value is the `AudioSamples` that torchcodec's decoder returns."""
    return all(hasattr(value, name) for name in ("data", "sample_rate", "pts_seconds"))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or (
        isinstance(value, np.ndarray | Tensor) and value.ndim == 0
    )
