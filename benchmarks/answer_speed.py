"""The time and memory of `predict` for task="answers", as ratios to the bare model's own call.

python benchmarks/answer_speed.py DATA [--only time memory] [--write]
"""

import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import transformers
from answer_peers import semantic_entropy_of
from answer_tasks import live, replayed, rows_of
from answer_trials import fitted
from PIL import Image
from tables import arguments, markdown, publish
from torch.profiler import profile

import natpn_head as natpn

# Per task, how many inputs are timed.
TIMED = {
    "flan-t5-small:reddit": 32,
    "flan-t5-base:cities": 16,
    "smollm2:webquestions": 16,
    "distilbert:squad": 48,
    "bert-ner:wnut17": 64,
    "whisper-tiny:speechocean": 16,
    "wav2vec2:speechocean": 8,
    "detr:coco": 4,
}
BATCH, ROUNDS, LONG = 16, 3, 500


def bare(name: str, kind: Any) -> Callable[[list], Any]:
    """What a user would run on a batch without us."""
    model, processor = kind.model, kind.processor

    def write(batch: list) -> Any:
        options = {"padding": True, "return_tensors": "pt"}
        if isinstance(batch[0], str):
            given = processor(batch, **options)
        else:
            processor.padding_side = "left"
            given = processor.apply_chat_template(batch, add_generation_prompt=True, **options)
        return processor.batch_decode(model.generate(**given, **kind.settings))

    def extract(batch: list) -> Any:
        texts = ([x[field] for x in batch] for field in ("question", "context"))
        output = model(**processor(*texts, padding=True, truncation=True, return_tensors="pt"))
        return (
            (output.start_logits[..., None] + output.end_logits[:, None])
            .triu()
            .flatten(1)
            .argmax(1)
        )

    def transcribe(batch: list) -> Any:
        sounds = [soundfile.read(io.BytesIO(x), dtype="float32")[0] for x in batch]
        options = {"sampling_rate": 16_000, "return_tensors": "pt"}
        if model.can_generate():
            ids = model.generate(**processor(sounds, **options), max_length=None, **kind.settings)
            return processor.batch_decode(ids)
        # Padding would change this model's answers.
        return [
            processor.decode(model(**processor(x, **options)).logits[0].argmax(1)) for x in sounds
        ]

    if name.startswith("bert-ner"):
        tag = transformers.pipeline("ner", model, tokenizer=processor, aggregation_strategy="first")
        return lambda batch: tag([" ".join(x) for x in batch], batch_size=len(batch))
    if name.startswith("detr"):
        detect = transformers.pipeline("object-detection", model, image_processor=processor)
        return lambda batch: [detect(Image.open(io.BytesIO(x))) for x in batch]
    return {"generated text": write, "spans": extract, "transcripts": transcribe}[kind.name]


@torch.no_grad()
def ratio(runs: list[Callable[[list], Any]], batches: list[list], rounds: int = ROUNDS) -> float:
    """The first's time over the second's. They take turns, and each batch counts with its least time."""
    times = np.zeros((rounds, len(batches), 2))
    for place in np.ndindex(times.shape):
        start = time.perf_counter()
        runs[place[2]](batches[place[1]])
        times[place] = time.perf_counter() - start
    ours, theirs = times.min(0).sum(0)
    return ours / theirs


def with_head(data: Path, name: str) -> natpn.NatPNModel:
    train = rows_of(data, name).query("split == 'train'")[:1000]
    return live(fitted(replayed(data, name, exact=True), train))


def timed(data: Path, name: str) -> list[str]:
    model = with_head(data, name)
    kind, test = model._adapter.kind, rows_of(data, name).query("split == 'test'")
    # Sorted, so that the bare call pads as little as we do.
    inputs = sorted(test["input"].sample(TIMED[name], random_state=0), key=lambda x: len(str(x)))

    def ours(batch: list) -> Any:
        p = model.predict(batch, batch_size=BATCH, progress=False)
        return p.value, p.decision, p.items.confidence

    runs, singles = [ours, bare(name, kind)], [[x] for x in inputs[:: 1 + len(inputs) // 10]]
    batches = [inputs[start : start + BATCH] for start in range(0, len(inputs), BATCH)]
    found = [f"{ratio(runs, x):.2f}" for x in (singles, batches)] + [""]
    if kind.name == "generated text":
        sampling = [ours, lambda batch: semantic_entropy_of(kind, batch[0])]
        semantic_entropy_of(kind, inputs[0])  # which loads its second model
        found[2] = f"{ratio(sampling, singles, 1):.2f}"
    print(name, found, flush=True)
    return [name.replace(":", ", "), *found]


def times(data: Path) -> str:
    header = ["Our time, over", "the bare call's, one input", "in batches", "semantic entropy's"]
    return markdown(header, [timed(data, name) for name in TIMED])


def peak_of(run: Callable[[], Any]) -> float:
    """The most megabytes of tensors that a call holds at once."""
    with (
        torch.no_grad(),
        profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as seen,
    ):
        run()
    events = [x for x in seen.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(np.cumsum([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())])) / 1e6


def memory(data: Path) -> str:
    model, chat = (
        with_head(data, "smollm2:webquestions"),
        [{"role": "user", "content": "Tell a tale."}],
    )
    model._adapter.configure(generation={"min_new_tokens": LONG, "max_new_tokens": LONG})
    adapter, write = model._adapter, bare("smollm2", model._adapter.kind)
    ours, theirs = peak_of(lambda: model.predict(chat)), peak_of(lambda: write([chat]))
    with torch.no_grad():
        read = adapter.read(adapter.collate(adapter.encode([chat], False)), False, False)
    numbers = sum(x.numel() for x in read.tensors().values() if x.is_floating_point())
    header = [
        f"One answer of {LONG} tokens",
        "Peak, MB",
        "The bare call's",
        "Ratio",
        "Numbers kept",
    ]
    row = ["smollm2", f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", f"{numbers:,}"]
    return markdown(header, [row])


if __name__ == "__main__":
    parts = {"time": times, "memory": memory}
    options = arguments(__doc__, parts)
    for part in options.only:
        publish(f"answers_{part}", parts[part](options.data), options.write)
