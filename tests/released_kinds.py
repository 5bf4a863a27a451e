"""Kinds of head whose inputs do not fit in JSON: how each is fitted, and what it is asked.

Released fixtures hold the answers to these very inputs, so never change an entry. Add another.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import transformers
from answerers import attached
from parts import part, parts, timm_model
from samples import TOPICS, blobs, sentences, task_data, text_model, tokenizer

import natpn_head as natpn
from natpn_head import NatPNHead
from natpn_head.fitting.gathering import sample


class Kind(NamedTuple):
    """`rows(count, seed)` gives inputs and labels; `fitted` makes a head from a function like it."""

    rows: Callable
    fitted: Callable


def directions(count, seed):
    x, _ = blobs(count, 4, seed=seed)
    return x, torch.nn.functional.normalize(x[:, :3])


def unlabelled(rows):
    return lambda count, seed: (rows(count, seed)[0], None)


def features(count, seed):
    return blobs(count, 4, seed=seed)


def frame(count, seed):
    x, y = features(count, seed)
    return pd.DataFrame(x.numpy(), columns=[*"abcd"]), y


def positions(task, *grid):
    def rows(count, seed):
        x, y = task_data(task, count * int(np.prod(grid)), 4, seed)
        return x.view(count, *grid, 4), y.view(count, *grid, *y.shape[1:])

    return rows


def texts(count, seed):
    return sentences(count, seed=seed)


def long_texts(count, seed):
    short, labels = texts(count, seed)
    return [" ".join([text] * 4) for text in short], labels


def words(count, seed):
    random, topics = np.random.default_rng(seed), list(TOPICS)[:3]
    tags = [random.choice(topics, random.integers(3, 8)).tolist() for _ in range(count)]
    return [[str(random.choice(TOPICS[tag])) for tag in row] for row in tags], tags


def pictures(count, seed):
    spots = [(0.3, 0.6) if row % 2 else None for row in range(count)]
    made = [part(100 * seed + row, (24, 16), spot) for row, spot in enumerate(spots)]
    return made, ["good" if spot is None else "stained" for spot in spots]


def masks(count, seed):
    made = [part(100 * seed + row, (24, 16), (0.5, 0.5)) for row in range(count)]
    return made, [np.tile(np.arange(24) // 12, (16, 1))] * count


def sounds(count, seed):
    pitches = np.random.default_rng(seed).normal(300, 10, count) + 1200 * (np.arange(count) % 2)
    waves = 0.4 * np.sin(2 * np.pi * pitches[:, None] * np.arange(1600) / 16000)
    return list(waves.astype(np.float32)), ["low", "high"] * (count // 2)


def text_backbone(head="Model", **options):
    backbone = text_model(head=head, hidden_size=8, num_hidden_layers=1, intermediate_size=8)
    return natpn.attach(backbone, processor=tokenizer(), **options)


def picture_backbone(classes=0, **options):
    backbone = timm_model(channels=(4, 4, 4, 4), stem_width=4, num_classes=classes)
    return natpn.attach(backbone, **options)


def sound_backbone():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    bins = {"num_mel_bins": 32, "max_length": 32}
    config = transformers.ASTConfig(**sizes, **bins, intermediate_size=8)
    processor = transformers.ASTFeatureExtractor(**bins)
    return natpn.attach(transformers.ASTModel(config).eval(), processor=processor)


def plainly(make, count=40):
    return lambda rows: make().fit(*rows(count, 0))


def calibrated(make):
    return lambda rows: plainly(make)(rows).calibrate(*rows(40, 1))


def grouped(rows):
    """Ten rows each of the groups 0 to 3, typed as an integer, a float and a text in turn."""
    head = NatPNHead().fit(*rows(40, 0), groups=np.arange(40) // 10)
    head.update(*rows(40, 1), groups=(np.arange(40) // 10).astype(float))
    return head.update(*rows(40, 2), groups=(np.arange(40) // 10).astype(str))


def sampled(rows):
    """With more rows than its memory holds."""
    usual, sample.MEMORY_CAPACITY = sample.MEMORY_CAPACITY, (45, 2**30)
    try:
        return NatPNHead().fit(*rows(120, 0))
    finally:
        sample.MEMORY_CAPACITY = usual


def moved_to_strays(rows):
    x, y = rows(60, 0)
    return NatPNHead().fit(x, y, groups=np.arange(60) // 6).update([], [], unfamiliar=x[:2])


def anomaly_with_strays(_):
    model = picture_backbone(task="anomaly").fit(parts(20), unfamiliar=parts(3, 40, spot=(0, 0)))
    return model.calibrate(parts(20, 20))


def joined_models(rows):
    members = [text_backbone().fit(*rows(40, seed)) for seed in (0, 1)]
    return natpn.ensemble(members).calibrate(*rows(40, 2))


def names_alone(rows):
    return text_backbone().fit(rows(60, 0)[0], names=NAMES)


def names_and_rows(count):
    return lambda rows: text_backbone().fit(*rows(count, 0), names=NAMES).calibrate(*rows(40, 1))


def grades(count, seed):
    x, y = task_data("ordinal", count, 4, seed)
    return x, [GRADES[grade] for grade in y]


def verdicts(count, seed):
    """Texts for a model that answers, with every third answer judged wrong."""
    return texts(count, seed)[0], [row % 3 > 0 for row in range(count)]


def numbered(count, seed):
    return texts(count, seed)[0], [row % 3 for row in range(count)]


def with_exits(rows):
    backbone = text_model(hidden_size=8, num_hidden_layers=3, intermediate_size=8)
    topics = torch.randn(4, 8).repeat_interleave(8, 0)
    backbone.embeddings.word_embeddings.weight.data[5:37] = topics + 0.3 * torch.randn(32, 8)
    model = natpn.attach(backbone, processor=tokenizer(), early_exit=True).fit(*rows(400, 0))
    assert model.exits
    return model.calibrate(*rows(60, 1), max_error=0.1)


NAMES = {"food": "bread soup", "sport": "ball goal", "money": "bank loan"}
GRADES = ["low", "medium", "high"]
KINDS = {
    "direction": Kind(directions, calibrated(lambda: NatPNHead("direction"))),
    "anomaly-features": Kind(unlabelled(features), calibrated(lambda: NatPNHead("anomaly"))),
    "anomaly-text": Kind(unlabelled(texts), plainly(lambda: text_backbone(task="anomaly"))),
    "anomaly-strays": Kind(unlabelled(pictures), anomaly_with_strays),
    "frame": Kind(frame, plainly(NatPNHead)),
    "groups": Kind(features, grouped),
    "sampled": Kind(features, sampled),
    "moved-to-strays": Kind(features, moved_to_strays),
    "grid": Kind(positions("classification", 2, 3), calibrated(NatPNHead)),
    "positions-regression": Kind(
        positions("regression", 3), calibrated(lambda: NatPNHead("regression"))
    ),
    "positions-multilabel": Kind(
        positions("multilabel", 3), plainly(lambda: NatPNHead("multilabel"))
    ),
    "words": Kind(words, calibrated(text_backbone)),
    "words-kept": Kind(
        unlabelled(words),
        plainly(lambda: text_backbone("ForTokenClassification", keep_classifier=True)),
    ),
    "chunks": Kind(long_texts, plainly(lambda: text_backbone(long_texts="chunk", max_length=12))),
    "text-onnx": Kind(texts, calibrated(lambda: text_backbone(backend="onnx"))),
    "ensemble-models": Kind(texts, joined_models),
    "pictures": Kind(pictures, calibrated(picture_backbone)),
    "pictures-kept": Kind(
        unlabelled(pictures), plainly(lambda: picture_backbone(3, keep_classifier=True))
    ),
    "pixels": Kind(masks, plainly(picture_backbone, 12)),
    "sounds": Kind(sounds, plainly(sound_backbone)),
}
SINCE_FORMAT_3 = {
    "names": Kind(texts, names_alone),
    "names-few-rows": Kind(texts, names_and_rows(6)),
    "names-rows": Kind(texts, names_and_rows(40)),
    "grades": Kind(grades, calibrated(lambda: NatPNHead("ordinal", order=GRADES))),
    "kept-verified": Kind(
        numbered,
        plainly(lambda: text_backbone("ForSequenceClassification", keep_classifier=True), 60),
    ),
    "answers-generated": Kind(verdicts, calibrated(lambda: attached("gpt2", hidden_size=8))),
    "answers-entities": Kind(
        unlabelled(texts), plainly(lambda: attached("entities", hidden_size=8))
    ),
    "early-exit": Kind(texts, with_exits),
}
KINDS |= SINCE_FORMAT_3


def answers_of_kind(model, name):
    """The numbers that a head gives on six inputs of its kind, with zeros for padding."""
    p = model.predict(KINDS[name].rows(6, 9)[0])
    found = {"log_evidence": p.log_evidence, "familiarity": p.familiarity}
    said = [list(p.decision)]
    if p.anomaly_map is not None:
        found["anomaly_map"] = torch.stack(p.anomaly_map)
    if p.classes:
        found["probs"] = p.probs
        said += [list(p.value), p.label_sets(0.8)]
    elif model.task == "answers":
        found |= {"confidence": p.confidence, "items": p.items.confidence}
        said += [list(p.value)]
    elif model.task != "anomaly":
        found |= dict(zip(["value", "low", "high"], [p.value, *p.interval(0.8)], strict=True))
    if p.mask is not None:
        found = {name: x[p.mask] for name, x in found.items()} | {"mask": p.mask}
    if name == "pixels":
        found["at_picture_size"] = p[0].at_picture_size().probs
    found["words"] = torch.tensor(list(repr(said).encode()), dtype=torch.uint8)
    return {name: values.clone().contiguous() for name, values in found.items()}
