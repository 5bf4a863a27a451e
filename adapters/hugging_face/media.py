"""Pictures and waveforms, through the model's own processor."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from natpn_adapters.hugging_face import sounds
from natpn_adapters.items import as_tensor
from natpn_head.adapter import Encoded

# In milliseconds. That extractor counts its limit in frames.
AST_HOP, AST_FRAME = 10, 25


def encode_picture(processor: Any, picture: Image.Image, whole: bool) -> Encoded:
    """Preprocesses a picture. `whole` keeps the borders that a centre crop would take."""
    if not hasattr(processor, "save_pretrained"):
        return Encoded({"pixel_values": as_tensor(processor(picture))})
    options = uncropping(processor) if whole else {}
    if "crop_pct" in options:
        picture = picture.resize((max(picture.size),) * 2)
    batch = processor(images=[picture], return_tensors="pt", **options)
    return Encoded({name: as_tensor(values[0]) for name, values in batch.items()})


def uncropping(processor: Any) -> dict[str, Any]:
    """The options that stop a processor from cropping. With `crop_pct`, pictures must be square."""
    if getattr(processor, "do_center_crop", False):
        return {"do_center_crop": False, "size": dict(processor.crop_size)}
    return {"crop_pct": 1.0} if getattr(processor, "crop_pct", None) else {}


def encode_waveform(extractor: Any, item: Any) -> Encoded:
    """Resamples a sound for the extractor. A bare array is taken to be at the model's own rate."""
    from scipy import signal

    wanted = extractor.sampling_rate
    sound, rate = sounds.sound_of(item)
    if isinstance(sound, str | bytes | os.PathLike):
        samples, rate = _read_sound(sound)
    else:
        rate = sounds.checked_rate(item, rate, wanted)
        samples = sounds.one_channel(sound)
    if not samples.size:
        raise ValueError("This waveform is empty.")
    if rate != wanted:
        samples = signal.resample_poly(samples, wanted, rate)
    options = {"return_attention_mask": True, "return_tensors": "pt"}
    batch = extractor(samples.astype(np.float32), sampling_rate=wanted, **options)
    most = getattr(extractor, "n_samples", len(samples))
    if type(extractor).__name__ == "ASTFeatureExtractor":
        most = (extractor.max_length * AST_HOP + AST_FRAME) * wanted // 1000 - 1
    truncated = len(samples) > most
    return Encoded({name: values[0] for name, values in batch.items()}, truncated=truncated)


def _read_sound(file: Any) -> tuple[np.ndarray, int]:
    """A file's samples and rate. libsndfile is loaded only once there is a file to read."""
    import soundfile

    from natpn_head.data.sound_files import BLOCK_FRAMES, open_sound

    try:
        with open_sound(file if isinstance(file, bytes) else Path(file).read_bytes()) as sound:
            blocks = [np.empty(0)]
            while len(block := sound.read(BLOCK_FRAMES, always_2d=True)):
                blocks.append(block.mean(1))
            return np.concatenate(blocks), sound.samplerate
    except soundfile.LibsndfileError as error:
        name = "This sound" if isinstance(file, bytes) else os.fspath(file)
        raise ValueError(f"{name} cannot be read as sound: {error.error_string}") from error
