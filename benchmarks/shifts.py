"""Shifted images: single decisions on EuroSAT, and drift of batches on CIFAR-10."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from corpora import inputs_of, read_corpus
from PIL import Image, ImageFilter
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.calibration import Calibration, drift
from natpn_head.data.rows import Scores
from natpn_head.encoding.batches import Pass

QUIET, RANDOM = {"progress": False}, np.random.default_rng(0)
BATCHES = 100
SHIFTS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "clean": lambda image: image,
    "swapped channels": lambda image: Image.merge("RGB", image.split()[::-1]),
    "greyscale": lambda image: image.convert("L"),
    "noise": lambda image: Image.fromarray(
        RANDOM.normal(np.asarray(image), 15).clip(0, 255).astype(np.uint8)
    ),
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
}


def scored(data: Path, corpus: str) -> tuple[natpn.NatPNModel, dict[str, Scores]]:
    """The backbone reads each image once; splits then work on the scores, as the verbs do inside."""
    table = read_corpus(data, corpus).sample(frac=1, random_state=0)
    train, test = (table[table["split"] == name] for name in ("train", "test"))
    model = natpn.attach("timm/resnet18.a1_in1k").fit(
        inputs_of(train[:1000]), train["label"][:1000], **QUIET
    )
    scores, scorer = {}, model._scorer()
    for name, shift in SHIFTS.items():
        images = [shift(image) for image in inputs_of(test if name == "clean" else test[:400])]
        scores[name] = scorer.study(scorer.source(images), Pass(32, False)).items
    return model, scores


def decisions(data: Path) -> str:
    model, scores = scored(data, "eurosat")
    family, rows = model._scorer().family, []
    for name, own in scores.items():
        shares = []
        for with_signal in (True, False):
            clean, tested = (
                Scores.of(s.tensors() | ({} if with_signal else {"shift": None}))
                for s in (scores["clean"], own)
            )
            calibration = Calibration.of(family, clean.take(slice(400, None)))
            shares.append((calibration.decide(tested.take(slice(400)), None) != 0).float().mean())
        rows.append([name, *(f"{share:.1%}" for share in shares)])
    return markdown(["EuroSAT: not accepted", "With the shift signal", "Without"], rows)


def batches(data: Path) -> str:
    model, scores = scored(data, "cifar10")
    family, rows, clean = model._scorer().family, [], scores["clean"]
    for name, own in scores.items():
        results = []
        for _ in range(2 * BATCHES if name == "clean" else BATCHES):
            batch = RANDOM.permutation(len(own))[:100]
            others = RANDOM.permutation(np.setdiff1d(np.arange(len(clean)), batch))[:1000]
            reference = drift.signals_of(family, clean.take(others))
            results.append(
                drift.compare(reference, drift.signals_of(family, own.take(batch)), 0.05)
            )
        by_signal = [
            np.mean([signal in result.moved for result in results]) for signal in reference.blocks
        ]
        rows.append(
            [
                name,
                *(f"{share:.0%}" for share in (np.mean([r.drifted for r in results]), *by_signal)),
            ]
        )
    alarms = []
    for count in (100, 1000):
        orders = [RANDOM.permutation(len(clean)) for _ in range(100)]
        codes = [
            Calibration.of(family, clean.take(o[:count])).decide(clean.take(o[count:]), None)
            for o in orders
        ]
        alarms.append(f"{np.mean([(c != 0).float().mean() for c in codes]):.1%} with {count:,}")
    table = markdown(["CIFAR-10: batches of 100", "Drifted", *reference.blocks], rows)
    flagged = f"{' and '.join(alarms)} calibration rows"
    return f"{table}\n\nOver 100 splits at a budget of 5%, both signals together flag {flagged}."


PARTS = {part.__name__: part for part in (decisions, batches)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    for part in options.only:
        publish(part, PARTS[part](options.data), options.write)
