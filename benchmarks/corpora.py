"""Reads the benchmark data sets into one shape. docs/benchmarks.md says where each comes from."""

import io
import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy.signal import resample_poly
from sklearn.datasets import load_digits

SPEECH_RATE = 16_000


def read_corpus(data: Path, name: str) -> pd.DataFrame:
    """One row per input, with a `split` column and the set's own columns."""
    folder = data / name
    if name == "digits":
        return _digits()
    if name == "street_crops":
        return _street_crops(read_corpus(data, "camvid"))
    if name == "sst2_dev":  # unlike the training rows, these are new to the SST-2 classifier
        return read_corpus(data, "sst2").query("split == 'dev'").assign(split="train")
    if name in ("clinc150", "banking77"):
        parts = [_csv(path).assign(split=path.stem) for path in sorted(folder.glob("*.csv"))]
        return pd.concat(parts, ignore_index=True)
    if name == "wnut17":
        return pd.read_json(folder / "wnut17.jsonl", lines=True)
    parquet = folder / f"{name}.parquet"
    table = pd.read_parquet(parquet) if parquet.exists() else _csv(folder / f"{name}.csv")
    if "kind" in table:
        return _with_strays(table)
    return table if "split" in table else table.assign(split="test")


def inputs_of(table: pd.DataFrame) -> list[Any]:
    """The texts, PIL images or 16 kHz waveforms of a table."""
    if "text" in table:
        return list(table["text"])
    if "audio" in table:
        return [_waveform(blob) for blob in table["audio"]]
    return [Image.open(io.BytesIO(blob)).convert("RGB") for blob in table["image"]]


def known_classes(data: Path, key: str) -> list[str]:
    return list(json.loads((data / "known_classes.json").read_text())[key])


def traffic_of(data: Path, name: str, training: int, traffic: int) -> dict[str, Any]:
    """Raw rows of a set: labelled ones to fit on, inputs to calibrate on, and test inputs.

    A tenth of the last are unfamiliar: out of scope, or of the classes that are not known.
    """
    table = read_corpus(data, name).sample(frac=1, random_state=0)
    column, is_known = "text" if "text" in table else "image", table["split"] != "out_of_scope"
    if hiding := {"banking77": "banking77-50", "eurosat": "eurosat-7"}.get(name):
        is_known = table["label"].isin(known_classes(data, hiding))
    train, test = (table[is_known & (table["split"] == split)] for split in ("train", "test"))
    strays = table[~is_known & (table["split"] != "train")][: traffic // 10]
    mixed = pd.concat([test[: traffic - len(strays)], strays]).sample(frac=1, random_state=0)
    return {
        "training": (list(train[column][:training]), list(train["label"][:training])),
        "calibration": list(train[column][training:][: training // 8]),
        "traffic": list(mixed[column]),
    }


def _with_strays(table: pd.DataFrame) -> pd.DataFrame:
    """Out-of-scope test rows get their kind as their split; other such rows are not used."""
    in_scope, is_test = table["kind"] == "in_scope", table["split"] == "test"
    table = table[is_test | (in_scope & (table["split"] == "train"))]
    split = table["split"].where(in_scope, table["kind"])
    return table.assign(split=split).reset_index(drop=True)


def _csv(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, keep_default_na=False)


def _waveform(blob: bytes) -> np.ndarray:
    with wave.open(io.BytesIO(blob)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), dtype="<i2") / 32768
        return resample_poly(samples, SPEECH_RATE, file.getframerate()).astype(np.float32)


def _digits() -> pd.DataFrame:
    digits = load_digits()
    blobs = []
    for pixels in digits.images:
        buffer = io.BytesIO()
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(buffer, "PNG")
        blobs.append(buffer.getvalue())
    split = np.where(np.arange(len(blobs)) % 3 == 0, "test", "train")
    pixels = {f"x{index}": column for index, column in enumerate(digits.data.T)}
    return pd.DataFrame({"image": blobs, "label": digits.target, "split": split, **pixels})


def _street_crops(frames: pd.DataFrame, count: int = 200) -> pd.DataFrame:
    """Bits of training frames, sized and encoded as CIFAR-10 is: strays of a mild kind for it."""
    pictures = inputs_of(frames[frames["split"] == "train"])
    random, blobs = np.random.default_rng(0), []
    for index in random.integers(len(pictures), size=count):
        picture, side = pictures[index], int(random.integers(16, 64))
        left, top = (int(random.integers(size - side)) for size in picture.size)
        buffer = io.BytesIO()
        picture.crop((left, top, left + side, top + side)).resize((32, 32)).save(buffer, "JPEG")
        blobs.append(buffer.getvalue())
    return pd.DataFrame({"image": blobs, "label": "street", "split": "train"})
