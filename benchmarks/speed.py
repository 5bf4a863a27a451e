"""`predict`, from raw inputs to decisions, against what a user would run in its place.

Every figure is a ratio within one run. Run nothing else meanwhile.
"""

import io
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
from corpora import read_corpus
from features import MINILM
from PIL import Image
from sentence_transformers import SentenceTransformer
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.backends.graphs import graph_of
from natpn_head.backends.runtime import BACKENDS
from natpn_head.backends.sessions import SLOWER_FUSED, without_outputs
from natpn_head.data.rows import Reading
from natpn_head.layouts import WHOLE

QUIET = {"progress": False}
BATCH, ROUNDS = 32, 5
TEXTS, SINGLE_TEXTS, PICTURES = 1500, 100, 96
# Enough rows for the bank to reach its full size, on which the head's cost depends.
TRAINING_TEXTS, TRAINING_PICTURES = 4500, 100
PICTURE_MODELS = {"ResNet-18": "resnet18.a1_in1k", "ViT-S/16": "vit_small_patch16_224"}

Run = Callable[[Sequence[Any]], object]


def seconds(run: Run, inputs: Sequence[Any]) -> float:
    start = time.perf_counter()
    run(inputs)
    return time.perf_counter() - start


def medians(runs: dict[str, Run], calls: list[Sequence[Any]]) -> dict[str, float]:
    """Each one's median time for a call. They take turns, so that all meet the same machine."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        run(calls[0][:BATCH])
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(0.2)  # until the threads of the one before have stopped spinning
            times[name] += [seconds(run, inputs) for inputs in calls]
    return {name: float(np.median(own)) for name, own in times.items()}


def on_every_back_end(model: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: natpn.load(folder, backend=name) for name in BACKENDS}


def deciding(model: Any) -> Run:
    return lambda inputs: model.predict(inputs, **QUIET).decision


def bare(model: Any, tokenizer: Any) -> Run:
    """The tokenizer and the same backbone on the same back end, and nothing of ours."""

    def batches(texts: Sequence[str], kind: str) -> Iterator[Any]:
        rows = tokenizer(
            list(texts), truncation=True, return_tensors=kind if len(texts) == 1 else None
        )
        if len(texts) == 1:
            yield rows
            return
        order = np.argsort([len(ids) for ids in rows["input_ids"]])
        for start in range(0, len(texts), BATCH):
            some = {name: [x[i] for i in order[start : start + BATCH]] for name, x in rows.items()}
            yield tokenizer.pad(some, return_tensors=kind)

    @torch.no_grad()
    def with_torch(texts: Sequence[str]) -> None:
        for batch in batches(texts, "pt"):
            mask = batch["attention_mask"][..., None]
            (model.backbone(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    def with_onnx(texts: Sequence[str]) -> None:
        for batch in batches(texts, "np"):
            session.run(None, {f"in:{name}": x for name, x in batch.items()})

    if model.backend == "torch":
        return with_torch
    adapter, options = model._adapter, onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    graph = graph_of(adapter, adapter.encode(["a text"], False), WHOLE, "int8" in model.backend)
    latent_alone = without_outputs(graph, {*Reading.__dataclass_fields__} - {"latent"})
    session = onnxruntime.InferenceSession(latent_alone, options, disabled_optimizers=SLOWER_FUSED)
    return with_onnx


def texts(data: Path) -> str:
    encoder, rows = SentenceTransformer(MINILM, device="cpu"), []
    for corpus in ("banking77", "clinc150"):
        table = read_corpus(data, corpus).sample(frac=1, random_state=0)
        train, test = (
            table[table["split"] == "train"][:TRAINING_TEXTS],
            table[table["split"] == "test"],
        )
        fitted = natpn.attach(MINILM, backend="onnx").fit(train["text"], train["label"], **QUIET)
        runs: dict[str, Run] = {"encode": encoder.encode}
        for name, model in on_every_back_end(fitted).items():
            runs |= {name: deciding(model), f"bare {name}": bare(model, encoder.tokenizer)}
        queries = list(test["text"][:TEXTS])
        one, many = medians(runs, [[x] for x in queries[:SINGLE_TEXTS]]), medians(runs, [queries])
        print(
            corpus, {name: f"{1e3 * one[name]:.2f} ms, {TEXTS / many[name]:.0f}/s" for name in runs}
        )
        rows += [
            [
                len(fitted.classes),
                f'`"{name}"`',
                *(f"{times['encode'] / times[name]:.2f}×" for times in (one, many)),
                *(f"{times[name] / times[f'bare {name}'] - 1:+.0%}" for times in (one, many)),
            ]
            for name in BACKENDS
        ]
    speeds = ["Speed against `encode`: one text", "Many"]
    return markdown(
        ["Classes", "Back end", *speeds, "Time added to the bare backbone: one text", "Many"], rows
    )


def pictures(data: Path) -> str:
    table, rows = read_corpus(data, "caltech20"), []
    train, queries = table[:TRAINING_PICTURES], list(table["image"][-PICTURES:])
    for title, name in PICTURE_MODELS.items():
        # Speed does not depend on the weights' values.
        backbone = timm.create_model(name).eval()
        backbone.pretrained_cfg["hf_hub_id"] = None
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))

        @torch.no_grad()
        def usual_loop(
            files: Sequence[bytes], model: Any = backbone, prepare: Any = transform
        ) -> None:
            for start in range(0, len(files), BATCH):
                opened = [
                    Image.open(io.BytesIO(x)).convert("RGB") for x in files[start : start + BATCH]
                ]
                model(torch.stack([prepare(picture) for picture in opened])).softmax(-1)

        fitted = natpn.attach(backbone).fit(train["image"], train["label"], **QUIET)
        runs = {kind: deciding(model) for kind, model in on_every_back_end(fitted).items()}
        times = medians({"timm": usual_loop} | runs, [queries])
        print(title, {kind: f"{PICTURES / own:.0f}/s" for kind, own in times.items()})
        rows.append([title, *(f"{times['timm'] / times[kind]:.2f}×" for kind in BACKENDS)])
    return markdown(["", *(f'`"{name}"`' for name in BACKENDS)], rows)


PARTS = {part.__name__: part for part in (texts, pictures)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    for part in options.only:
        publish(f"speed of {part}", PARTS[part](options.data), options.write)
