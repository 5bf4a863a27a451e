"""`predict`, from raw inputs to decisions, against what a user would run in its place.

Every figure is a ratio within one run. Run nothing else meanwhile.
"""

import io
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import timm
import torch
from corpora import traffic_of
from exits import costs
from features import MINILM
from PIL import Image
from sentence_transformers import SentenceTransformer
from serving import under_clients
from tables import arguments, markdown, publish

import natpn_head as natpn
from natpn_head.basics.choices import BACKENDS

QUIET = {"progress": False}
BATCH, ROUNDS = 32, 3
# Enough training rows for the bank to reach its full size, on which the head's cost depends.
TRAINING_TEXTS, TEXTS, SINGLE_TEXTS = 4000, 1000, 200
TRAINING_PICTURES, PICTURES = 800, 160
# Single texts take turns this many at a time, since a shared machine's speed drifts.
TURN = 20
TEXT_MODELS = {"MiniLM-L6": MINILM, "MiniLM-L12": "sentence-transformers/all-MiniLM-L12-v2"}
PICTURE_MODELS = {
    "ResNet-50": "resnet50.a1_in1k",
    "ViT-S/16": "vit_small_patch16_224.augreg_in21k_ft_in1k",
}

Run = Callable[[Any], object]


def mean_seconds(runs: dict[Any, Run], turns: list[list[Any]]) -> dict[Any, float]:
    """Each one's mean time for a call. All make the calls of one turn before the next begins."""
    totals = dict.fromkeys(runs, 0.0)
    for calls in turns:
        for name, run in runs.items():
            time.sleep(0.05)  # until the threads of the one before have stopped spinning
            start = time.perf_counter()
            for given in calls:
                run(given)
            totals[name] += time.perf_counter() - start
    return {name: total / sum(map(len, turns)) for name, total in totals.items()}


def deciding(backbone: str, rows: dict[str, Any]) -> dict[tuple[str, bool], Run]:
    """A calibrated head's `predict` on every back end, without and with early exits.

    Each head is fitted in the precision that it answers in.
    """
    runs = {}
    for early_exit, backends in product((False, True), (("onnx", "torch"), ("onnx-int8",))):
        fitted = natpn.attach(backbone, backend=backends[0], early_exit=early_exit)
        fitted.fit(*rows["training"], **QUIET)
        print(backbone, backends[0], fitted.exits, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            fitted.save_pretrained(folder)
            for backend in backends:
                model = natpn.load(folder, backend=backend).calibrate(rows["calibration"], **QUIET)
                runs[backend, early_exit] = lambda x, own=model: own.predict(x, **QUIET).decision
    return runs


def texts(data: Path) -> str:
    rows = []
    for (title, backbone), corpus in zip(
        TEXT_MODELS.items(), ("banking77", "clinc150"), strict=True
    ):
        given = traffic_of(data, corpus, TRAINING_TEXTS, TEXTS)
        runs = {"peer": SentenceTransformer(backbone, device="cpu").encode} | deciding(
            backbone, given
        )
        singles = [[text] for text in given["traffic"][:SINGLE_TEXTS]] * ROUNDS
        turns = [singles[start : start + TURN] for start in range(0, len(singles), TURN)]
        mean_seconds(runs, [[given["traffic"][:BATCH], *turns[0]]])
        one, many = mean_seconds(runs, turns), mean_seconds(runs, [[given["traffic"]]] * ROUNDS)
        print(
            title, {x: f"{1e3 * one[x]:.2f} ms, {TEXTS / many[x]:.0f}/s" for x in runs}, flush=True
        )
        for backend in BACKENDS:
            ratios = [
                own["peer"] / own[backend, early] for own in (one, many) for early in (False, True)
            ]
            rows.append([title, f'`"{backend}"`', *(f"{ratio:.2f}×" for ratio in ratios)])
    header = ["", "Back end", "One text", "With early exit", "Many", "With early exit"]
    return markdown(header, rows)


def pictures(data: Path) -> str:
    given, rows = traffic_of(data, "eurosat", TRAINING_PICTURES, PICTURES), []
    for title, name in PICTURE_MODELS.items():
        backbone = timm.create_model(name, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))
        runs = {"peer": partial(_usual_loop, backbone, transform)} | deciding(name, given)
        mean_seconds(runs, [[given["traffic"][:BATCH]]])
        times = mean_seconds(runs, [[given["traffic"]]] * ROUNDS)
        print(title, {kind: f"{PICTURES / own:.0f}/s" for kind, own in times.items()}, flush=True)
        for backend in BACKENDS:
            ratios = (times["peer"] / times[backend, early] for early in (False, True))
            rows.append([title, f'`"{backend}"`', *(f"{ratio:.2f}×" for ratio in ratios)])
    return markdown(["", "Back end", "Many", "With early exit"], rows)


@torch.no_grad()
def _usual_loop(model: Any, transform: Any, files: Sequence[bytes]) -> None:
    for start in range(0, len(files), BATCH):
        opened = [Image.open(io.BytesIO(x)).convert("RGB") for x in files[start : start + BATCH]]
        model(torch.stack([transform(picture) for picture in opened])).softmax(-1)


def start(data: Path) -> str:
    """New processes, up to their first result. Their files are in the system's cache."""
    given = traffic_of(data, "banking77", TRAINING_TEXTS, 0)
    peer = "sentence-transformers, to its first embedding"
    with tempfile.TemporaryDirectory() as head:
        model = natpn.attach(MINILM, backend="onnx-int8", early_exit=True)
        model.fit(*given["training"], **QUIET).save_pretrained(head)
        command = (
            "from natpn_head.cli import main; main('fit model rows.csv --out head {}'.split())"
        )
        ours = f"import natpn_head; natpn_head.load({head!r}).predict('Hi').decision"
        programs = {
            peer: f"import sentence_transformers as s; s.SentenceTransformer({MINILM!r}).encode('Hi')",
            "A saved int8 head, to its first answer": ours,
            "`natpn`, to refuse a wrong flag": command.format("--tsak count"),
            "`natpn`, to refuse a wrong task": command.format("--task counts"),
        }
        runs = {name: partial(_new_process, code) for name, code in programs.items()}
        times = mean_seconds(runs, [[None]] * ROUNDS)
    rows = [[name, f"{own:.1f} s", f"{own / times[peer]:.2f}"] for name, own in times.items()]
    return markdown(["From a new process", "Time", "Ratio"], rows)


def _new_process(code: str, _: None) -> None:
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if done.returncode and not done.stderr.startswith("natpn: "):
        raise RuntimeError(done.stderr)


def growth(_: Path) -> str:
    """Ten times the work, on features 384 wide with a twentieth of the labels wrong."""

    def features(classes: int, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        torch.manual_seed(0)
        labels = torch.arange(rows) % classes
        latent = 0.4 * torch.randn(classes, 384)[labels] + torch.randn(rows, 384)
        return latent, torch.where(torch.rand(rows) < 0.05, torch.randint(classes, (rows,)), labels)

    def fit(classes: int, rows: int) -> Run:
        given = features(classes, rows)
        return lambda _: natpn.NatPNHead().fit(*given, **QUIET)

    def audit(classes: int, rows: int) -> Run:
        head = fit(classes, rows)(None)
        return lambda _: head.audit()

    cases = {
        "`audit` of 1,000 rows": (audit, (20, 1000), (20, 10_000)),
        "`audit` of 4,000 rows": (audit, (20, 4000), (20, 40_000)),
        "`fit` of 50 classes, 20 rows each": (fit, (50, 1000), (500, 10_000)),
        "`fit` of 200 classes, 10 rows each": (fit, (200, 2000), (2000, 20_000)),
    }
    rows = []
    for title, (verb, *sizes) in cases.items():
        runs = {size: verb(*size) for size in sizes}
        runs[sizes[0]](None)
        small, large = mean_seconds(runs, [[None]] * 2).values()
        rows.append([title, f"{small:.1f} s", f"{large / small:.1f}×"])
    return markdown(["", "Time", "With ten times as many"], rows)


def processor() -> str:
    """The processor's name where Linux gives it, with the instructions that matter to int8."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (x.partition(": ")[2] for x in lines if x.startswith("model name")), platform.machine()
    )
    vnni = "with" if torch.cpu._is_vnni_supported() else "without"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()} {vnni} VNNI, {torch.get_num_threads()} threads"


PARTS = {part.__name__: part for part in (texts, pictures, costs, start, under_clients, growth)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    print(processor())
    for part in options.only:
        publish(f"speed: {part}", PARTS[part](options.data), options.write)
