"""Pictures and waveforms, through the model's own processor."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from natpn_adapters.items import as_tensor
from natpn_head.adapter import Encoded

# In milliseconds. That extractor counts its limit in frames.
AST_HOP, AST_FRAME = 10, 25


def encode_picture(processor: Any, picture: Image.Image, whole: bool) -> Encoded:
    """`whole` keeps the borders that a centre crop would take from a mask."""
    if not hasattr(processor, "save_pretrained"):
        return Encoded({"pixel_values": as_tensor(processor(picture))})
    options = uncropping(processor) if whole else {}
    if "crop_pct" in options:
        picture = picture.resize((max(picture.size),) * 2)
    batch = processor(images=[picture], return_tensors="pt", **options)
    return Encoded({name: as_tensor(values[0]) for name, values in batch.items()})


def uncropping(processor: Any) -> dict[str, Any]:
    """The options under which it keeps a picture's borders; with `crop_pct`, a square one's."""
    if getattr(processor, "do_center_crop", False):
        return {"do_center_crop": False, "size": dict(processor.crop_size)}
    return {"crop_pct": 1.0} if getattr(processor, "crop_pct", None) else {}


def is_waveform(item: Any) -> bool:
    if isinstance(item, str | bytes | os.PathLike | Mapping) or hasattr(item, "get_all_samples"):
        return True
    shape = as_tensor(item).shape
    return len(shape) == 1 or (len(shape) == 2 and min(shape) <= 2)


def encode_waveform(extractor: Any, item: Any) -> Encoded:
    """An array is taken to be at the model's own rate; a file or a dict says its rate."""
    from scipy import signal

    wanted = extractor.sampling_rate
    samples, rate = _samples_of(item, wanted)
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
    most = getattr(extractor, "n_samples", len(samples))
    if type(extractor).__name__ == "ASTFeatureExtractor":
        most = (extractor.max_length * AST_HOP + AST_FRAME) * wanted // 1000 - 1
    truncated = len(samples) > most
    return Encoded({name: values[0] for name, values in batch.items()}, truncated=truncated)


def _samples_of(item: Any, usual_rate: int) -> tuple[np.ndarray, int]:
    """One channel, from −1 to 1, and its rate."""
    if isinstance(item, Mapping) and "array" not in item and item.keys() & {"bytes", "path"}:
        item = item.get("bytes") or item.get("path")  # a data set's audio, not yet decoded
    if isinstance(item, str | bytes | os.PathLike):
        return _read_sound(item)
    rate = usual_rate
    if isinstance(item, Mapping) and not item.keys() >= {"array", "sampling_rate"}:
        raise ValueError(
            f'This input has {list(item)}. Give {{"array": ..., "sampling_rate": ...}}.'
        )
    if isinstance(item, Mapping) or hasattr(item, "get_all_samples"):
        rate, item = item["sampling_rate"], item["array"]
    samples = as_tensor(item).cpu().numpy()
    if samples.dtype.kind in "iu":
        # Narrower samples in a wider type would be scaled to silence.
        peak = np.abs(samples).max(initial=0)
        if samples.itemsize > 2 and 0 < peak <= 2 ** (4 * samples.itemsize - 1):
            raise ValueError(
                f"These samples are {samples.dtype}, which does not tell how loud they are. Give "
                "floats from −1 to 1, or for 16-bit sound np.array(samples, np.int16)."
            )
        samples = samples / 2.0 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return samples.mean(int(np.argmin(samples.shape))) if samples.ndim == 2 else samples, rate


def _read_sound(file: Any) -> tuple[np.ndarray, int]:
    import soundfile

    name = "This sound" if isinstance(file, bytes) else os.fspath(file)
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb") as contents:
            channels, rate = soundfile.read(contents, always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{name} cannot be read as sound: {error.error_string}") from error
    return channels.mean(1), rate
