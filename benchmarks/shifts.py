"""Shifted images: single decisions on EuroSAT, and drift of batches on CIFAR-10."""

from pathlib import Path

import numpy as np
from corpora import inputs_of, read_corpus
from picture_faults import SET_ASIDE, TUNED_ON, Fault
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.calibration import Calibration, drift
from natpn_head.data.rows import Scores
from natpn_head.encoding.batches import Pass

QUIET, RANDOM = {"progress": False}, np.random.default_rng(0)
BATCHES, SPOILT = 100, 200
IN_BATCHES = {name: TUNED_ON[name] for name in ("swapped channels", "greyscale", "noise", "blur")}
IN_BATCHES["lighter tone"] = TUNED_ON["lighter tone"]


def scored(
    data: Path, corpus: str, faults: dict[str, Fault]
) -> tuple[natpn.NatPNModel, dict[str, Scores]]:
    """The backbone reads each image once; splits then work on the scores, as the verbs do inside."""
    table = read_corpus(data, corpus).sample(frac=1, random_state=0)
    train, test = (table[table["split"] == name] for name in ("train", "test"))
    model = natpn.attach("timm/resnet18.a1_in1k").fit(
        inputs_of(train[:1000]), train["label"][:1000], **QUIET
    )
    scores, scorer = {}, model._scorer()
    clean = inputs_of(test)
    for name, fault in {"clean": None, **faults}.items():
        images = list(map(fault, clean[:SPOILT])) if fault else clean
        scores[name] = scorer.study(scorer.source(images), Pass(32, False)).items
    return model, scores


def decisions(data: Path) -> str:
    model, scores = scored(data, "eurosat", TUNED_ON | SET_ASIDE)
    family = model._scorer().family

    def refused(own: Scores, with_signal: bool) -> float:
        clean, tested = (
            Scores.of(s.tensors() | ({} if with_signal else {"shift": None}))
            for s in (scores["clean"], own)
        )
        calibration = Calibration.of(family, clean.take(slice(400, None)))
        return float((calibration.decide(tested.take(slice(400)), None) != 0).float().mean())

    found = {name: [refused(own, True), refused(own, False)] for name, own in scores.items()}
    rows = [["clean", *found["clean"]]]
    for title, faults in (("tuned on", TUNED_ON), ("set aside", SET_ASIDE)):
        mean = np.mean([found[name] for name in faults], 0)
        rows += [[f"**{len(faults)} faults {title}**", *mean], *([x, *found[x]] for x in faults)]
    cells = [[name, *(f"{share:.1%}" for share in shares)] for name, *shares in rows]
    return markdown(["EuroSAT: not accepted", "With the shift signal", "Without"], cells)


def batches(data: Path) -> str:
    model, scores = scored(data, "cifar10", IN_BATCHES)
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
