"""What the adapters read from each backbone, cached, so that every method sees the same features.

python benchmarks/features.py DATA minilm:clinc150 resnet18:cifar10
"""

import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import timm
import torch
import transformers
from classifiers import MINILM, TUNED
from corpora import inputs_of, known_classes, read_corpus

import natpn_head as natpn
from natpn_head.data.rows import Reading
from natpn_head.encoding.batches import similar_rows

CACHE = Path(os.environ.get("NATPN_BENCHMARK_CACHE", "~/.cache/natpn-benchmarks")).expanduser()
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXT_MODELS = {
    "minilm": MINILM,
    "minilm-whole": MINILM,  # without a cap on the rows
    "distilbert": "distilbert/distilbert-base-uncased",
    "e5-small": "intfloat/e5-small-v2",
    "roberta": "FacebookAI/roberta-base",
    "bert": "google-bert/bert-base-uncased",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
}
# With the size of their pictures, which is small so that two cores can run the benchmark.
TIMM_MODELS = {"resnet18": ("resnet18.a1_in1k", 128), "resnet50": ("resnet50.a1_in1k", 96)}
PICTURE_MODELS = {
    "dinov2": ("facebook/dinov2-small", 98),
    "vit": ("google/vit-base-patch16-224", 96),
}
# For the same reason, slow backbones read only the first rows of each class: (train, test).
MOST_PER_CLASS = {
    ("distilbert", "clinc150"): (30, 14),
    ("distilbert", "banking77"): (50, 26),
    ("e5-small", "clinc150"): (30, 14),
    ("e5-small", "banking77"): (50, 26),
    ("e5-small", "ag_news"): (150, 0),
    ("distilbert", "ag_news"): (150, 0),
    ("minilm", "ag_news"): (600, 250),
    ("minilm", "sst2"): (600, 0),
    ("minilm", "sst5"): (240, 0),
    ("sst2-distilbert", "sst2"): (750, 400),
    ("sst2-distilbert", "ag_news"): (50, 100),
    ("sst2-distilbert", "clinc150"): (3, 0),
    ("sst2-distilbert", "banking77"): (0, 6),
    ("sst2-distilbert", "stackoverflow"): (0, 20),
    ("mpnet", "stackoverflow"): (100, 50),
    ("minilm", "stackoverflow"): (100, 0),
    ("roberta", "stackoverflow"): (80, 40),
    ("roberta", "clinc150"): (16, 0),
    ("roberta", "ag_news"): (150, 100),
    ("bert", "banking77"): (25, 15),
    ("vit", "cifar10"): (70, 50),
    ("vit", "svhn"): (0, 30),
    ("banking-minilm", "banking77"): (50, 26),
    ("banking-minilm", "clinc150"): (3, 0),
    ("news-minilm", "ag_news"): (400, 250),
    ("news-minilm", "clinc150"): (3, 0),
    ("clinc-distilbert", "clinc150"): (30, 20),
    ("clinc-distilbert", "ag_news"): (50, 0),
    ("eurosat-resnet18", "cifar10"): (20, 0),
    ("cifar-resnet18", "eurosat"): (20, 0),
    ("stackoverflow-e5", "stackoverflow"): (100, 50),
    ("mpnet", "banking77_oos"): (40, 20),
    ("resnet50", "cifar10"): (200, 100),
    ("resnet50", "eurosat"): (150, 80),
    ("dinov2", "cifar10"): (200, 100),
    ("dinov2", "eurosat"): (150, 80),
    ("resnet50", "digits"): (15, 0),
    ("dinov2", "digits"): (15, 0),
}
BATCH, WINDOW = 32, 2048


@cache
def rows_of(data: Path, backbone: str, corpus: str) -> pd.DataFrame:
    """The rows of a corpus that a backbone reads."""
    table = read_corpus(data, corpus)
    if backbone in TUNED and TUNED[backbone].corpus == corpus:
        table = table[(table["split"] != "train") | (table.index % 2 == 1)].reset_index(drop=True)
    if (backbone, corpus) not in MOST_PER_CLASS:
        return table
    train, test = MOST_PER_CLASS[backbone, corpus]
    # Shuffled, as some files list similar rows together.
    rank = table.sample(frac=1, random_state=0).groupby(["split", "label"]).cumcount().sort_index()
    strays = 1000 if test else 0
    most = table["split"].map({"train": train, "test": test, "dev": 0}).fillna(strays)
    return table[rank < most].reset_index(drop=True)


def readings(data: Path, backbone: str, corpus: str) -> Reading:
    """The latents, earlier layers and any kept logits, in the order of `rows_of`."""
    table = rows_of(data, backbone, corpus)
    if backbone == "raw":
        return Reading(latent=torch.tensor(table.filter(regex=r"^x\d+$").to_numpy(np.float32)))
    path = CACHE / f"{backbone}-{corpus}.pt"
    if not path.exists():
        reading = read_all(attached(data, backbone)._adapter, inputs_of(table))
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        torch.save(reading.tensors(), partial)
        partial.replace(path)
    return Reading.of(torch.load(path, mmap=True))


def features(data: Path, backbone: str, corpus: str) -> np.ndarray:
    """The (rows, width) latents alone."""
    return readings(data, backbone, corpus).latent.numpy()


@cache
def own_classifier(data: Path, backbone: str) -> torch.nn.Linear:
    """The final layer of a backbone that classifies; its input is that backbone's latent."""
    if backbone in TUNED:
        model = _tuned(data, backbone)[0]
    elif backbone in TIMM_MODELS:
        model = timm.create_model(TIMM_MODELS[backbone][0], pretrained=True)
    elif backbone in PICTURE_MODELS:
        name = PICTURE_MODELS[backbone][0]
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2)
    return (getattr(model, "classifier", None) or model.get_classifier()).requires_grad_(False)


def _tuned(data: Path, backbone: str) -> tuple[torch.nn.Module, Any]:
    CACHE.mkdir(parents=True, exist_ok=True)
    return TUNED[backbone].load(data, CACHE / f"{backbone}.safetensors")


def attached(data: Path, backbone: str) -> natpn.NatPNModel:
    if backbone in TUNED:
        model, processor = _tuned(data, backbone)
        return natpn.attach(model, keep_classifier=True, processor=processor)
    if backbone in TIMM_MODELS:
        name, size = TIMM_MODELS[backbone]
        model = timm.create_model(name, pretrained=True)
        settings = timm.data.resolve_model_data_config(model) | {"input_size": (3, size, size)}
        transform = timm.data.create_transform(**settings)
        return natpn.attach(model, keep_classifier=backbone == "resnet18", processor=transform)
    if backbone in PICTURE_MODELS:
        return _picture_model(*PICTURE_MODELS[backbone])
    if backbone == "whisper":
        return natpn.attach("openai/whisper-tiny")
    if backbone == "sst2-distilbert":
        return natpn.attach(SST2, keep_classifier=True)
    return natpn.attach(
        _tuned_minilm(data) if backbone == "minilm-tuned" else TEXT_MODELS[backbone]
    )


@torch.no_grad()
def read_all(adapter: natpn.Adapter, inputs: list[Any]) -> Reading:
    parts, order = [], []
    for start in range(0, len(inputs), WINDOW):
        rows = adapter.encode(inputs[start : start + WINDOW], per_position=False)
        adapter.prepare(max(rows[:8], key=lambda row: row.size), per_position=False)
        for chosen in similar_rows(adapter, rows, BATCH):
            batch = adapter.place(adapter.collate([rows[i] for i in chosen]))
            # Copied, as a class token is a view that would keep its whole batch alive.
            parts.append(adapter.read(batch, False, statistics=False).map(torch.clone))
            order += [start + i for i in chosen]
    return Reading.join(parts).take(torch.tensor(order).argsort())


def _picture_model(name: str, size: int) -> natpn.NatPNModel:
    model = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    transform = timm.data.create_transform(
        input_size=size, crop_pct=1.0, mean=processor.image_mean, std=processor.image_std
    )
    if model.config.model_type == "vit":  # unlike DINOv2, it must be told that the size differs
        model.embeddings.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"interpolate_pos_encoding": True}),
            with_kwargs=True,
        )
    return natpn.attach(model, processor=transform)


def _mean_pooled(model: Any, tokenizer: Any, texts: list[str]) -> torch.Tensor:
    batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def _tuned_minilm(data: Path) -> Path:
    """MiniLM after two epochs of cross-entropy on Banking77's 50 known intents."""
    folder = CACHE / "minilm-tuned"
    if (folder / "tokenizer_config.json").exists():
        return folder
    known = known_classes(data, "banking77-50")
    table = read_corpus(data, "banking77").query("split == 'train' and label in @known")
    texts, labels = list(table["text"]), torch.tensor([known.index(x) for x in table["label"]])
    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained(MINILM).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    head = torch.nn.Linear(model.config.hidden_size, len(known))
    optimizer = torch.optim.AdamW(
        [{"params": model.parameters(), "lr": 5e-5}, {"params": head.parameters(), "lr": 5e-3}]
    )
    for _ in range(2):
        for pool in torch.randperm(len(texts)).split(BATCH * 8):
            for rows in torch.tensor(sorted(pool, key=lambda i: len(texts[i]))).split(BATCH):
                logits = head(_mean_pooled(model, tokenizer, [texts[i] for i in rows]))
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits, labels[rows]).backward()
                optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    for pair in sys.argv[2:]:
        print(pair, features(Path(sys.argv[1]), *pair.split(":")).shape, flush=True)
