"""Readings on disk, so that a killed fit resumes.

A batch's file is named by a hash of the weights, the settings and the preprocessed tensors, so
nothing can be served for other weights, preprocessing or data.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from natpn_head.adapter import Adapter
from natpn_head.basics.files import serialized, write_atomically
from natpn_head.data.rows import Reading
from natpn_head.encoding.batches import key_of, raw_bytes

CHECKSUM = "checksum"


def identity_of(adapter: Adapter, settings: object) -> str:
    """A hash of everything but the inputs that a reading depends on."""
    backbone = adapter.backbone
    described = (settings, adapter.plan, adapter.keep_classifier, adapter.layer, adapter.pooling)
    hasher = hashlib.sha256(repr((described, adapter.source(), torch.__version__)).encode())
    for name, module in backbone.named_modules():
        own = {k: v for k, v in vars(module).items() if k[0] != "_" and k != "training"}
        own = {k: v for k, v in own.items() if isinstance(v, int | float | str)}
        hasher.update(repr((name, type(module).__name__, module.extra_repr(), own)).encode())
    for tensor in adapter.weights().values():
        hasher.update(raw_bytes(tensor))
    return hasher.hexdigest()


class FeatureCache:
    """A folder with one file of readings per batch, for one backbone and one set of settings."""

    def __init__(self, folder: Path, identity: str) -> None:
        self._folder = folder / f"features-{identity[:24]}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def fetch(self, keys: Tensor, compute: Callable[[], Reading]) -> Reading:
        """The reading of the inputs with these keys: from its file if that is whole, or computed."""
        path = self._folder / f"{hashlib.sha256(raw_bytes(keys)).hexdigest()[:32]}.safetensors"
        try:  # not mapped, since Windows could then not replace a damaged file
            saved = dict(sorted(load(path.read_bytes()).items()))
            if saved.pop(CHECKSUM).item() == key_of(saved):
                return Reading.of(saved).map(Tensor.clone)
        except (OSError, KeyError, RuntimeError, SafetensorError):
            pass  # missing or damaged: compute it again
        reading = compute()
        tensors = dict(sorted(reading.tensors().items()))
        contents = serialized({**tensors, CHECKSUM: torch.tensor(key_of(tensors))})
        write_atomically(path, contents, durable=False)
        return reading
