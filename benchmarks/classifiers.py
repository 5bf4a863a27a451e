"""Classifiers that are fine-tuned as a user would, for the tasks that keep a model's own labels.

Each learns some classes of a corpus from the even rows, and no head is given those rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from corpora import inputs_of, read_corpus
from safetensors.torch import load_model, save_model

BATCH, STEPS, PICTURE_SIZE = 32, 150, 64
TEXT_RATE, PICTURE_RATE, LAST_LAYER_RATE = 5e-5, 1e-3, 3e-3


@dataclass(frozen=True)
class Tuned:
    base: str
    corpus: str
    known: int

    def classes(self, data: Path) -> np.ndarray:
        labels = read_corpus(data, self.corpus).query("split == 'train'")["label"].to_numpy()
        return np.sort(np.random.default_rng(1).permutation(np.unique(labels))[: self.known])

    def load(self, data: Path, path: Path) -> tuple[torch.nn.Module, Any]:
        """The model and its processor. It is trained unless its weights are at `path`."""
        torch.manual_seed(0)
        if self.base.startswith("resnet"):
            model = timm.create_model(self.base, pretrained=True, num_classes=self.known)
            processor = timm.data.create_transform(PICTURE_SIZE, crop_pct=1.0)
            rate, last = PICTURE_RATE, model.get_classifier()

            def logits_of(pictures: list) -> torch.Tensor:
                return model(torch.stack([processor(picture) for picture in pictures]))
        else:
            kind = transformers.AutoModelForSequenceClassification
            model = kind.from_pretrained(self.base, num_labels=self.known)
            processor = transformers.AutoTokenizer.from_pretrained(self.base)
            rate, last = TEXT_RATE, model.classifier

            def logits_of(texts: list) -> torch.Tensor:
                return model(**processor(texts, padding=True, return_tensors="pt")).logits

        if not path.exists():
            own = set(last.parameters())
            rest = [weight for weight in model.parameters() if weight not in own]
            groups = [{"params": rest, "lr": rate}, {"params": list(own), "lr": LAST_LAYER_RATE}]
            model.train()
            self._train(data, logits_of, torch.optim.AdamW(groups))
            save_model(model, path)
        load_model(model, path)
        return model.eval(), processor

    @torch.enable_grad()
    def _train(self, data: Path, logits_of: Callable, optimizer: torch.optim.Optimizer) -> None:
        known, table = self.classes(data), read_corpus(data, self.corpus)[::2]
        table = table[(table["split"] == "train") & table["label"].isin(known)]
        inputs, labels = inputs_of(table), torch.tensor(np.searchsorted(known, table["label"]))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
        for rows in torch.randint(len(inputs), (STEPS, BATCH)):
            optimizer.zero_grad()
            logits = logits_of([inputs[row] for row in rows])
            torch.nn.functional.cross_entropy(logits, labels[rows]).backward()
            optimizer.step()
            schedule.step()


MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "resnet18.a1_in1k"
TUNED = {
    "banking-minilm": Tuned(MINILM, "banking77", 20),
    "news-minilm": Tuned(MINILM, "ag_news", 3),
    "clinc-distilbert": Tuned("distilbert/distilbert-base-uncased", "clinc150", 10),
    "eurosat-resnet18": Tuned(RESNET, "eurosat", 7),
    "cifar-resnet18": Tuned(RESNET, "cifar10", 6),
    "stackoverflow-e5": Tuned("intfloat/e5-small-v2", "stackoverflow", 10),
    "digits-resnet18": Tuned(RESNET, "digits", 6),
}
