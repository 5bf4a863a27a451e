"""Pictures of made-up parts, good or with a spot, and small backbones to inspect them with."""

import numpy as np
import timm
import torch
import transformers
from PIL import Image

SIDE = 64


def part(seed, size=(SIDE, SIDE), spot=None):
    """A pale, grainy surface of this (width, height). `spot` is the (x, y) of a stain, from 0 to 1."""
    grain = np.random.default_rng(seed).normal(0, 12, (SIDE, SIDE, 1)) + np.array([150, 180, 210])
    if spot is not None:
        x, y = (round(share * SIDE) for share in spot)
        grain[max(y - 4, 0) : y + 4, max(x - 4, 0) : x + 4] = (120, 10, 10)
    return Image.fromarray(grain.clip(0, 255).astype(np.uint8)).resize(
        size, Image.Resampling.NEAREST
    )


def parts(count, start=0, **options):
    return [part(start + seed, **options) for seed in range(count)]


def peak_of(anomaly_map):
    """The middle of its highest part, as (x, y) from 0 to 1."""
    values = np.asarray(anomaly_map.tolist())
    y, x = np.argwhere(values > 0.85 * values.max() + 0.15 * np.median(values)).mean(0)
    return (x + 0.5) / anomaly_map.shape[1], (y + 0.5) / anomaly_map.shape[0]


def timm_model(name="test_resnet", **options):
    torch.manual_seed(0)
    model = timm.create_model(name, **options).eval()
    model.pretrained_cfg |= {"input_size": (3, SIDE, SIDE), "hf_hub_id": None, "crop_pct": 0.8}
    return model


def hugging_face(kind, **sizes):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**sizes)
    return getattr(transformers, f"{kind}Model")(config).eval()
