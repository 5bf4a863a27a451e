"""Features from the bare backbones, computed once and cached, so every method sees the same ones.

python benchmarks/features.py DATA minilm:clinc150 resnet18:cifar10
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from corpora import SPEECH_RATE, inputs_of, known_classes, read_corpus

CACHE = Path(os.environ.get("NATPN_BENCHMARK_CACHE", "~/.cache/natpn-benchmarks")).expanduser()
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXT_MODELS = {
    "minilm": MINILM,
    "distilbert": "distilbert/distilbert-base-uncased",
    "e5-small": "intfloat/e5-small-v2",
}
# Image size; None is the model's own.
TIMM_MODELS = {
    "resnet18": ("resnet18.a1_in1k", None),
    "resnet50": ("resnet50.a1_in1k", 160),
}
DINO_SIZE = 112
BATCH = 32

Encoder = Callable[[list[Any]], torch.Tensor]


def features(data: Path, backbone: str, corpus: str) -> np.ndarray:
    """(rows, width), in the order of `read_corpus`."""
    if backbone == "raw":
        return read_corpus(data, corpus).filter(regex=r"^x\d+$").to_numpy(np.float32)
    path = CACHE / f"{backbone}-{corpus}.npy"
    if not path.exists():
        inputs = inputs_of(read_corpus(data, corpus))
        encode = _encoder(data, backbone)
        order = np.arange(len(inputs))
        if isinstance(inputs[0], str):
            order = np.argsort([len(text) for text in inputs], kind="stable")
        with torch.no_grad():
            batches = np.split(order, range(BATCH, len(order), BATCH))
            rows = torch.cat([encode([inputs[i] for i in batch]) for batch in batches])
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npy")
        np.save(partial, rows.numpy()[np.argsort(order)])
        partial.replace(path)
    return np.load(path)


def own_classifier(data: Path, backbone: str) -> torch.nn.Linear:
    """The final layer of a backbone that classifies; its input is that backbone's features."""
    if backbone == "sst2-distilbert":
        return transformers.AutoModelForSequenceClassification.from_pretrained(SST2).classifier
    return timm.create_model(TIMM_MODELS[backbone][0], pretrained=True).get_classifier()


def _encoder(data: Path, backbone: str) -> Encoder:
    if backbone in TIMM_MODELS:
        return _timm_encoder(*TIMM_MODELS[backbone])
    if backbone == "dinov2":
        return _dino_encoder()
    if backbone == "whisper":
        return _whisper_encoder()
    if backbone == "sst2-distilbert":
        return _sst2_encoder()
    name = str(_tuned_minilm(data)) if backbone == "minilm-tuned" else TEXT_MODELS[backbone]
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return lambda texts: _mean_pooled(model, tokenizer, texts)


def _mean_pooled(model: Any, tokenizer: Any, texts: list[str]) -> torch.Tensor:
    batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def _sst2_encoder() -> Encoder:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SST2)

    def encode(texts: list[str]) -> torch.Tensor:
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        return model.pre_classifier(model.distilbert(**batch).last_hidden_state[:, 0]).relu()

    return encode


def _timm_encoder(name: str, size: int | None) -> Encoder:
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    model = model.to(memory_format=torch.channels_last)
    settings = timm.data.resolve_model_data_config(model)
    if size:
        settings["input_size"] = (3, size, size)
    transform = timm.data.create_transform(**settings)
    return lambda images: model(torch.stack([transform(image) for image in images]))


def _dino_encoder() -> Encoder:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    transform = timm.data.create_transform(input_size=DINO_SIZE, crop_pct=1.0)

    def encode(images: list[Any]) -> torch.Tensor:
        return model(torch.stack([transform(image) for image in images])).pooler_output

    return encode


def _whisper_encoder() -> Encoder:
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").get_encoder().eval()
    extractor = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    samples_per_state = 2 * extractor.hop_length

    def encode(clips: list[np.ndarray]) -> torch.Tensor:
        states = model(**extractor(clips, sampling_rate=SPEECH_RATE, return_tensors="pt"))[0]
        spoken = [-(-len(clip) // samples_per_state) for clip in clips]
        return torch.stack([row[:count].mean(0) for row, count in zip(states, spoken, strict=True)])

    return encode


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
