"""Real checkpoints through fit, save, load and predict, each on a few hundred rows."""

import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from corpora import inputs_of, read_corpus
from PIL import Image
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.evaluation.metrics import auroc

QUIET = {"progress": False}
CHECKPOINTS = {
    "microsoft/resnet-50": "eurosat",
    "google/vit-base-patch16-224": "eurosat",
    "facebook/dinov2-small": "eurosat",
    "FacebookAI/roberta-base": "ag_news",
    "distilbert/distilgpt2": "ag_news",
    "google-t5/t5-small": "ag_news",
    "dslim/bert-base-NER": "wnut17",
    "openai/whisper-tiny": "fsdd",
}
CAR, UNLABELLED = 8, 11


def rows_of(data: Path, corpus: str, split: str, count: int) -> tuple[list[Any], list[Any]]:
    table = read_corpus(data, corpus).query("split == @split").sample(count, random_state=0)
    if corpus == "wnut17":
        return list(table["tokens"]), list(table["tags"])
    return inputs_of(table), list(table["label"])


def round_trips(data: Path) -> str:
    rows = []
    for name, corpus in CHECKPOINTS.items():
        model = natpn.attach(name).fit(
            *rows_of(data, corpus, "train", 400 if corpus == "wnut17" else 100), **QUIET
        )
        inputs, labels = rows_of(data, corpus, "test", 40)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            copied = any(Path(folder).glob("backbone-*"))
            before, after = (m.predict(inputs, **QUIET) for m in (model, natpn.load(folder)))
        same = before.to_records() == after.to_records()
        accuracy = np.mean(np.hstack(after.value) == np.hstack(labels))
        rows.append(
            [
                name,
                corpus,
                f"{100 * accuracy:.0f}",
                "yes" if same else "NO",
                "yes" if copied else "no",
            ]
        )
        print(rows[-1], flush=True)
    return markdown(["Checkpoint", "Data", "Accuracy", "Same after load", "Weights copied"], rows)


def own_classes(data: Path) -> str:
    photos, digits = (
        inputs_of(read_corpus(data, "imagenet_sample")),
        inputs_of(read_corpus(data, "svhn")[:200]),
    )
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))
    with torch.no_grad():
        own = [int(backbone(transform(photo)[None]).argmax()) for photo in photos]
    model = natpn.attach(backbone, keep_classifier=True)
    changed = int(
        np.not_equal(model.fit(photos, **QUIET).predict(photos, **QUIET).value, own).sum()
    )
    model.fit([photo for index, photo in enumerate(photos) if index % 5], **QUIET)
    score = auroc(
        *(model.predict(images, **QUIET).log_evidence for images in (photos[::5], digits))
    )
    return (
        f"ResNet-18 with its own 1,000 classes, on 250 unlabelled photos: {changed} labels change. "
        f"Fitted on 200 of them, the other 50 are more familiar than SVHN, "
        f"with an AUROC of {100 * score:.1f}."
    )


def pixels(data: Path) -> str:
    table = read_corpus(data, "camvid")
    images, is_train = (
        np.array([*inputs_of(table), None], dtype=object)[:-1],
        (table["split"] == "train").to_numpy(),
    )
    masks = np.stack([Image.open(io.BytesIO(blob)) for blob in table["mask"]])
    backbone = timm.create_model(
        "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=[3]
    )
    taught = np.where(np.isin(masks, (CAR, UNLABELLED)), 255, masks)
    model = natpn.attach(backbone).fit(list(images[is_train]), taught[is_train], **QUIET)
    p = model.predict(list(images[~is_train]), **QUIET)
    truth = torch.nn.functional.interpolate(
        torch.tensor(masks[~is_train])[None], p.mask.shape[1:], mode="nearest-exact"
    )[0]
    is_known = (truth != CAR) & (truth != UNLABELLED)
    score, accuracy = (
        auroc(p.log_evidence[is_known], p.log_evidence[truth == CAR]),
        (torch.tensor(p.value) == truth)[is_known],
    )
    return (
        f"Per pixel, ResNet-18's third stage on CamVid with cars left out: "
        f"accuracy {100 * accuracy.float().mean():.1f}; "
        f"car pixels are less familiar than the others, with an AUROC of {100 * score:.1f}."
    )


PARTS = {part.__name__: part for part in (round_trips, own_classes, pixels)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    for part in options.only:
        publish(part, PARTS[part](options.data), options.write)
