"""Speed as a ratio to the bare backbone in the same run. Run nothing else meanwhile."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from corpora import inputs_of, read_corpus
from features import MINILM
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.data.rows import statistics_of

QUIET = {"progress": False}


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def ratio(ours: Callable[[], object], theirs: Callable[[], object], repeats: int) -> float:
    """The median over alternating runs."""
    return float(np.median([seconds(ours) / seconds(theirs) for _ in range(repeats)]))


@torch.no_grad()
def measure(
    name: str, bare: Any, wrapped: Any, prepare: Callable, pooled: Callable, table: Any
) -> list[str]:
    train, test = (
        table[table["split"] == split].sample(frac=1, random_state=0) for split in ("train", "test")
    )
    train = train if "text" in table else train[:640]
    inputs, queries = inputs_of(train), inputs_of(test[: 2000 if "text" in table else 96])

    def plain_loop(items: list[Any]) -> torch.Tensor:
        return torch.cat(
            [pooled(bare, prepare(items[i : i + 32])) for i in range(0, len(items), 32)]
        )

    plain_loop(queries[:64])
    model = natpn.attach(wrapped)
    fit = ratio(lambda: model.fit(inputs, train["label"], **QUIET), lambda: plain_loop(inputs), 1)
    predict = ratio(
        lambda: plain_loop(queries), lambda: model.predict(queries, **QUIET).to_records(), 3
    )
    # The same weights on both sides from here on, lest their place in memory count.
    added = []
    for size, repeats in (
        (32, 60 if "text" in table else 16),
        (1, 300 if "text" in table else 100),
    ):
        batch = prepare(queries[:size])
        added.append(
            ratio(lambda b=batch: model(b), lambda b=batch: pooled(wrapped, b), repeats) - 1
        )
    adapter = model._adapter
    batch = adapter.collate(adapter.encode(queries[:32], False))

    def with_signal() -> object:
        return model._head.shift(statistics_of(adapter.read(batch, False, True)))

    shift = "none"
    if model._head.shift is not None:
        shift = f"{ratio(with_signal, lambda: adapter.read(batch, False, False), 10) - 1:+.1%}"
    return [name, *(f"{share:+.1%}" for share in added), shift, f"{predict:.2f}×", f"{fit:.2f}×"]


def text(data: Path) -> list[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)

    def pooled(model: Any, batch: Any) -> torch.Tensor:
        mask = batch["attention_mask"][..., None]
        return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    def prepare(texts: list[str]) -> Any:
        return dict(tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))

    models = [transformers.AutoModel.from_pretrained(MINILM).eval() for _ in range(2)]
    return measure("MiniLM, CLINC150", *models, prepare, pooled, read_corpus(data, "clinc150"))


def images(data: Path) -> list[str]:
    models = [timm.create_model("resnet18.a1_in1k", pretrained=True).eval() for _ in range(2)]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(models[0]))

    def prepare(pictures: list[Any]) -> torch.Tensor:
        return torch.stack([transform(picture) for picture in pictures])

    return measure(
        "ResNet-18, CIFAR-10",
        *models,
        prepare,
        lambda model, x: model(x),
        read_corpus(data, "cifar10"),
    )


PARTS = {part.__name__: part for part in (text, images)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    header = [
        "",
        "`forward`, batch 32",
        "Batch 1",
        "Shift signal",
        "`predict` throughput",
        "`fit` time",
    ]
    publish(
        "speed",
        markdown(header, [PARTS[name](options.data) for name in options.only]),
        options.write,
    )
