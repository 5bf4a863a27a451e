"""Pictures and waveforms, through the model's own processor."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from natpn_adapters.items import as_tensor
from natpn_head.adapter import Encoded


def encode_picture(processor: Any, picture: Image.Image, whole: bool) -> Encoded:
    """`whole` keeps the borders that a centre crop would take from a mask."""
    if not hasattr(processor, "save_pretrained"):
        return Encoded({"pixel_values": as_tensor(processor(picture))})
    options: dict[str, Any] = {}
    if whole and getattr(processor, "do_center_crop", False):
        options = {"do_center_crop": False, "size": dict(processor.crop_size)}
    elif whole and getattr(processor, "crop_pct", None):
        picture, options = picture.resize((max(picture.size),) * 2), {"crop_pct": 1.0}
    batch = processor(images=[picture], return_tensors="pt", **options)
    return Encoded({name: as_tensor(values[0]) for name, values in batch.items()})


def is_waveform(item: Any) -> bool:
    if isinstance(item, str | os.PathLike | Mapping) or hasattr(item, "get_all_samples"):
        return True
    shape = as_tensor(item).shape
    return len(shape) == 1 or (len(shape) == 2 and min(shape) <= 2)


def encode_waveform(extractor: Any, item: Any) -> Encoded:
    """An array is taken to be at the model's own rate; a WAV file or a dict says its rate."""
    from scipy import signal
    from scipy.io import wavfile

    rate = wanted = extractor.sampling_rate
    if isinstance(item, str | os.PathLike):
        rate, item = wavfile.read(item)
    elif isinstance(item, Mapping) or hasattr(item, "get_all_samples"):
        rate, item = item["sampling_rate"], item["array"]
    samples = as_tensor(item).cpu().numpy()
    if samples.dtype.kind in "iu":
        half = 2.0 ** (8 * samples.itemsize - 1)
        samples = samples / half - (samples.dtype.kind == "u")
    if samples.ndim == 2:
        samples = samples.mean(int(np.argmin(samples.shape)))
    if not samples.size:
        raise ValueError("This waveform is empty.")
    if rate != wanted:
        samples = signal.resample_poly(samples, wanted, int(rate))
    batch = extractor(
        samples.astype(np.float32),
        sampling_rate=wanted,
        return_attention_mask=True,
        return_tensors="pt",
    )
    truncated = len(samples) > getattr(extractor, "n_samples", len(samples))
    return Encoded({name: values[0] for name, values in batch.items()}, truncated=truncated)
