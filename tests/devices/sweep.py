"""The verbs on the pretend device, or on a GPU. A new task or model is a row of `CASES`."""

import contextlib
import functools
import os
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import answerers
import samples
import torch
from samples import assert_same, mlp, targets_for

import natpn_head as natpn
from natpn_head.fitting.estimating import decoder, spread
from natpn_head.fitting.splitting import folds

if os.environ.get("SWEEP_ON_GPU"):
    pretend, DEVICE = None, torch.device("cuda", 0)
else:
    import pretend
    from pretend import DEVICE

ROWS = 60
X = torch.randn(ROWS, 6, generator=torch.Generator().manual_seed(0))
CLASSES = targets_for("classification", X)
TEXTS, TOPICS = samples.sentences(ROWS)
PICTURES, COLOURS = samples.pictures(ROWS)
BRIEF = natpn.HeadConfig(epochs=1)

# Verbs whose work on the device is the same for every task need not be in every row.
ANSWERS = "predict calibrate drift evaluate save ensemble"
REVIEW = "explain audit select discover"
REFITS = "update relabel forget strays"
TASK = f"{ANSWERS} {REVIEW} forward refresh joint"
# A backbone runs alike under both sets of rules, so the stricter one is enough.
STRICTER = ("mps",)


@dataclass(frozen=True, eq=False)
class Case:
    make: Callable[[], Any]
    inputs: Any
    labels: Any
    verbs: str
    makers: tuple[str, ...] = ("cuda", "mps")


def of_task(task, labels=None, verbs=TASK, config=BRIEF, outputs=3, **options):
    labels = targets_for(task, X) if labels is None else labels
    return Case(
        lambda: natpn.attach(mlp(6, outputs), task, config=config, **options), X, labels, verbs
    )


def of_head(inputs, labels, verbs, **settings):
    config = natpn.HeadConfig(epochs=1, **settings)
    return Case(lambda: natpn.NatPNHead(config=config), inputs, labels, verbs)


def of_text(kind, head, inputs, labels, verbs, **options):
    def make():
        backbone = samples.text_model(kind, head, attn_implementation="eager")
        return natpn.attach(backbone, processor=samples.tokenizer(), config=BRIEF, **options)

    return Case(make, inputs, labels, verbs, STRICTER)


def of_pictures(labels, verbs):
    return Case(
        lambda: natpn.attach(samples.vision_model(), config=BRIEF),
        PICTURES,
        labels,
        verbs,
        STRICTER,
    )


def of_answers(name, verbs="predict"):
    def make():
        return answerers.attached(name, attn_implementation="eager")

    inputs = answerers.inputs_of(name, 24)
    references = TOPICS[:24] if name == "ctc" else [[]] * 24
    if name in ("gpt2", "spans"):
        references = [True, False] * 12
    return Case(make, inputs, references, verbs, STRICTER)


WORDS = [text.split() for text in TEXTS]
# Float32 cannot tell these apart.
TIMESTAMPS = 1.7e9 + 10 * X[:, 0].double()
PAPER = natpn.HeadConfig(recipe="paper", epochs=1, flow_layers=1)
CASES = {
    **{task: of_task(task) for task in samples.TASKS},
    "direction": of_task("direction", torch.nn.functional.normalize(X[:, :3] + 0.2 * X[:, 3:])),
    "refits": of_task("classification", verbs=f"{REFITS} remove embed head export"),
    "timestamps": of_task("regression", TIMESTAMPS),
    "kept classifier": of_task("classification", keep_classifier=True),
    "kept regressor": of_task("regression", outputs=1, verbs=ANSWERS, keep_classifier=True),
    "kept prices": of_task(
        "regression", 3e5 + 1e5 * X[:, 0].double(), outputs=1, verbs=ANSWERS, keep_classifier=True
    ),
    "paper": of_task("classification", verbs="predict forward refresh joint", config=PAPER),
    "float64 features": of_head(X.double().numpy(), CLASSES, f"{ANSWERS} {REVIEW}"),
    "features on the device": of_head(X.to(DEVICE), CLASSES.to(DEVICE), "predict calibrate"),
    "positions": of_head(X.view(-1, 3, 6), CLASSES.view(-1, 3), ANSWERS),
    "flow": of_head(X, CLASSES, "predict forward", flow_layers=1, latent_dim=4),
    "embeddings": of_head(*samples.blobs(ROWS, 128), "predict", budget="normal", flow="maf"),
    "texts": of_text("Bert", "Model", TEXTS, TOPICS, f"{ANSWERS} {REVIEW} strays head joint"),
    "names": of_text("Bert", "Model", TEXTS, TOPICS, "names"),
    "words": of_text("Bert", "Model", WORDS, [[w < "m" for w in ws] for ws in WORDS], "predict"),
    "decoder": of_text(
        "GPT2", "ForSequenceClassification", TEXTS, CLASSES, "predict", keep_classifier=True
    ),
    "pictures": of_pictures(COLOURS, "predict calibrate drift explain"),
    "anomaly": Case(
        lambda: natpn.attach(samples.vision_model(), "anomaly"),
        PICTURES[:30],
        None,
        "predict calibrate evaluate explain audit forget",
    ),
    "answers": of_answers("gpt2", "predict calibrate drift evaluate explain audit select update"),
    **{name: of_answers(name) for name in ("spans", "entities", "ctc", "detr")},
    "masks": of_pictures(CLASSES[:, None, None].expand(-1, 32, 32), "predict"),
}


def predict(model, x, y, folder):
    found = model.predict(x[:9])
    assert len(found.to_records()) == 9
    assert len(model.predict(x[:0])) == 0
    assert found.log_evidence.device.type == "cpu"
    if model.task == "anomaly":
        return found.anomaly_map
    if model.task == "answers":
        return found.items.to_records()
    return found.label_sets() if model.classes else (found.interval(), found.credible_interval())


def save(model, x, y, folder):
    model.save_pretrained(folder)
    backbone = [model.backbone] if hasattr(model, "backbone") else []
    assert_same(natpn.load(folder, *backbone).to(DEVICE).predict(x[:9]), model.predict(x[:9]))


def forward(model, x, y, folder):
    if hasattr(model, "unfreeze"):
        model.unfreeze()
    # The labels stay on the CPU, since they may be float64.
    output = model(x[:8].to(DEVICE), labels=y[:8])
    assert all(value.device == DEVICE and value.isfinite().all() for value in output.values())
    output.loss.backward()


def export(model, x, y, folder):
    def rounding(operator, args, kwargs):
        result = execute(operator, args, kwargs)
        return (
            pretend.Resident(1.01 * result.host)
            if operator is torch.ops.aten.addmm.default
            else result
        )

    # The graph is to be checked against the CPU, since a GPU's convolutions are less exact.
    execute = pretend and pretend._execute
    with mock.patch.object(pretend, "_execute", rounding) if pretend else contextlib.nullcontext():
        model.export_onnx(folder / "model.onnx", x[:2])
    assert (folder / "model.onnx").exists()


# In the order in which they run, on one model.
def names(model, x, y, folder):
    words = {"food": "bread soup", "sport": "ball goal", "money": "bank loan"}
    model.update(names=words | {"space": "moon"}).predict(x[:9])
    model.fit(names=words).calibrate(x, y).predict(x[:9])
    model.fit(x, names=words, unfamiliar=["moon star"]).update(x[:6], y[:6]).select(x[:30], 5)


VERBS = {
    "names": names,
    "predict": predict,
    "calibrate": lambda model, x, y, _: model.calibrate(x, y),
    "drift": lambda model, x, y, _: model.drift(x[:20]),
    "evaluate": lambda model, x, y, _: model.evaluate(x, y, x[:20]),
    "save": save,
    "ensemble": lambda model, x, y, _: natpn.ensemble([model] * 2).calibrate(x, y).predict(x[:9]),
    "explain": lambda model, x, y, _: model.explain(x[:9]).to_records(),
    "audit": lambda model, x, y, _: model.audit(),
    "select": lambda model, x, y, _: model.select(x[:30], 5),
    "discover": lambda model, x, y, _: model.discover(x[:30]),
    "embed": lambda model, x, y, _: model.embed(x[:9]).numpy(),
    "forward": forward,
    "update": lambda model, x, y, _: model.update(x[:9], y[:9]),
    "relabel": lambda model, x, y, _: model.relabel({20: y[21]}),
    "forget": lambda model, x, y, _: model.forget([22]),
    "strays": lambda model, x, y, _: model.update([], unfamiliar=x[-5:]).predict(x[:9]),
    "head": lambda model, x, y, _: model.head.predict(model.embed(x[:9])),
    "export": export,
    "refresh": lambda model, x, y, _: model.refresh(x, y),
    "remove": lambda model, x, y, _: model.remove_labels(model.classes[0]),
    "joint": lambda model, x, y, folder: model.fit(x, y, train_backbone=True, cache_dir=folder),
}


def fitted(case, device):
    torch.manual_seed(0)
    on_cpu = (x.cpu() if torch.is_tensor(x) else x for x in (case.inputs, case.labels))
    return case.make().to(device).fit(*on_cpu if device == "cpu" else (case.inputs, case.labels))


@functools.cache
def truth_of(case):
    inputs = case.inputs.cpu() if torch.is_tensor(case.inputs) else case.inputs
    return fitted(case, "cpu").predict(inputs)


def faults_of(case):
    """Each verb that fails, with its traceback."""
    try:
        model = fitted(case, DEVICE)
        found, truth = model.predict(case.inputs), truth_of(case)
        assert_same(found, truth, 0.02)
        if (
            found.confidence is None and case.labels is not None
        ):  # against their spread, which may be far less than their size
            assert (found.value - truth.value).abs().max() < 0.02 * truth.value.std()
    except Exception:
        yield "fit", traceback.format_exc()
        return
    for verb in sorted(set(case.verbs.split()), key=list(VERBS).index):
        try:
            with tempfile.TemporaryDirectory() as folder:
                VERBS[verb](model, case.inputs, case.labels, Path(folder))
            assert {tensor.device for tensor in model.state_dict().values()} == {DEVICE}
        except Exception:
            yield verb, traceback.format_exc()


@contextlib.contextmanager
def short_fits():
    """Further folds and steps repeat the same operations, and the pretend device is slow."""
    steps = dict.fromkeys(["MAX_PENALTY_STEPS", "FINAL_ITERATIONS", "HALF_ITERATIONS"], 1)
    with (
        mock.patch.multiple(decoder, **steps),
        mock.patch.object(decoder._Problem.solve, "__defaults__", (1,)),
        mock.patch.object(folds, "ENOUGH_HELD_OUT", 15),
        mock.patch.multiple(spread, MOST_RISES=0, MAX_STEPS=2),
    ):
        yield


def faults(maker, cases):
    with pretend.rules_of(maker), short_fits():
        return {f"{name}, {verb}": why for name in cases for verb, why in faults_of(cases[name])}
