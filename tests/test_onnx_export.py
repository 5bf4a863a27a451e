import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from samples import (
    QUIET,
    TASKS,
    mlp,
    pictures,
    sentences,
    slow,
    task_data,
    text_model,
    tokenizer,
    vision_model,
)

import natpn_head as natpn
from natpn_head import HeadConfig, NatPNHead

SERVER = Path(__file__).parents[1] / "examples" / "serve_onnx.py"


def assert_agrees(path, inputs, p):
    session = onnxruntime.InferenceSession(path)
    feed = {argument.name: inputs[argument.name].numpy() for argument in session.get_inputs()}
    found = dict(zip([x.name for x in session.get_outputs()], session.run(None, feed), strict=True))
    if p.classes:
        np.testing.assert_allclose(found["probs"], p.probs, atol=1e-4)
    else:
        np.testing.assert_allclose(found["value"], p.value, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(found["familiarity"], p.familiarity, atol=0.03)
    decisions = json.loads(session.get_modelmeta().custom_metadata_map["decisions"])
    assert [decisions[code] for code in found["decision"]] == p.decision


def served(path, items):
    without_torch = (
        f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(SERVER)!r})"
    )
    printed = subprocess.check_output([sys.executable, "-c", without_torch, path, *items])
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize(
    ("task", "config", "shift"),
    [
        ("regression", None, 1e6),
        *slow(*((task, None, 0) for task in TASKS)),
        *slow(("count", HeadConfig.paper(epochs=2, flow_layers=2, flow="maf"), 0)),
    ],
)
def test_a_head_exports_for_every_family(task, config, shift, tmp_path):
    x, y = task_data(task)
    head = NatPNHead(task, config).fit(x, y + shift if shift else y, **QUIET)
    head.export_onnx(tmp_path / "head.onnx")
    queries = torch.cat([torch.randn(30, 6), 1000 * x[:2], x[:1] / 0])
    for rows in (queries, queries[:1]):
        assert_agrees(tmp_path / "head.onnx", {"features": rows}, head.predict(rows))


@pytest.mark.slow
def test_a_text_model_takes_any_batch_and_length(tmp_path):
    (texts, labels), fresh = sentences(150), sentences(200, seed=1)
    model = natpn.attach(text_model(hidden_size=128), processor=tokenizer()).fit(
        texts, labels, **QUIET
    )
    model.calibrate(*fresh, max_error=0.05, **QUIET).export_onnx(tmp_path / "text.onnx")
    queries = [*sentences(30, ("food", "space"), seed=2)[0], "tea", "", "goal " * 30]
    for batch in (queries, queries[:1]):
        assert_agrees(
            tmp_path / "text.onnx",
            tokenizer()(batch, padding=True, padding_side="left", return_tensors="pt"),
            model.predict(batch),
        )
    assert [row["value"] for row in served(tmp_path / "text.onnx", texts[:3])] == labels[:3]


def test_a_vision_model_is_served_without_torch(tmp_path):
    model, images = (
        natpn.attach(vision_model()).fit(*pictures(90), **QUIET),
        pictures(33, seed=1)[0],
    )
    model.export_onnx(tmp_path / "vision.onnx")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.backbone))
    assert_agrees(
        tmp_path / "vision.onnx",
        {"input": torch.stack([*map(transform, images)])},
        model.predict(images),
    )
    images[0].resize((50, 37)).save(tmp_path / "wide.png")
    (row,), p = (
        served(tmp_path / "vision.onnx", [tmp_path / "wide.png"]),
        model.predict(tmp_path / "wide.png"),
    )
    assert row == {"value": "red", "familiarity": p.familiarity.item(), "decision": p.decision[0]}


def test_a_graph_that_disagrees_is_not_written(tmp_path):
    model = natpn.attach(mlp()).fit(*task_data("classification"), **QUIET)
    (tmp_path / "model.onnx").write_text("earlier")
    model.backbone[0].register_forward_hook(lambda _, __, out: out + torch.compiler.is_exporting())
    with pytest.raises(RuntimeError, match="differs"):
        model.export_onnx(tmp_path / "model.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
