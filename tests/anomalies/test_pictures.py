"""The verbs of a head that judges pictures by their patches."""

import copy
import json
import re
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from parts import part, parts, peak_of, timm_model
from PIL import Image
from samples import QUIET, sentences, share, text_model, tokenizer

import natpn_head as natpn
from natpn_head.cli import main
from natpn_head.fitting.gathering import patch_pool
from natpn_head.fitting.recipes import good_examples

GOOD, FRESH = parts(60), parts(150, 1000)
BAD = parts(12, 2000, spot=(0.7, 0.3))


def fitted(pictures=GOOD, **options):
    return natpn.attach(timm_model(), task="anomaly").fit(pictures, **options, **QUIET)


@pytest.fixture(scope="module")
def original():
    return fitted()


@pytest.fixture
def model(original):
    return copy.deepcopy(original)


def test_defects_are_flagged_and_few_good_pictures_are(original):
    assert share(original.predict(BAD), "unfamiliar") == 1
    p = original.predict(FRESH)
    assert share(p, "accept") > 0.88
    assert p.familiarity.mean() == pytest.approx(0.5, abs=0.15)
    assert np.mean([x.max() > 1 for x in p.anomaly_map]) < 0.12


def test_groups_keep_retakes_from_making_the_threshold_too_strict():
    def retake(picture, seed):  # moved by a cell, so that it is no near copy as a whole
        return Image.fromarray(np.roll(picture, 16 * seed, 1))

    takes = [retake(picture, seed) for picture in GOOD[:20] for seed in range(3)]
    grouped, ungrouped = (
        fitted(takes, groups=groups).predict(FRESH).familiarity.mean()
        for groups in (np.arange(60) // 3, None)
    )
    assert grouped == pytest.approx(0.5, abs=0.2)
    assert ungrouped < grouped - 0.15


def test_the_memory_is_bounded_and_the_threshold_stays_honest(monkeypatch, original):
    width = original._head.memory.kept.patches.vectors.shape[1]
    limits = {
        "MAX_HELD": 9000 * width,
        "MAX_KEPT": 6400 * width,
        "FEWEST_POINTS": 300,
        "MOST_POINTS": 300,
    }
    for name, value in limits.items():
        monkeypatch.setattr(patch_pool, name, value)
    model = fitted(parts(260, 3000))
    with pytest.warns(UserWarning, match="Only 200 of the 260 rows"):
        model.audit()
    for _ in range(2):
        assert len(model._head.memory.kept.patches) <= 6400
        assert len(model._head.network.patches.memory.points) == 300
        assert model.predict(FRESH).familiarity.mean() == pytest.approx(0.5, abs=0.15)
        assert share(model.predict(BAD), "unfamiliar") == 1
        model.update(GOOD, **QUIET)


def test_update_teaches_a_spot_and_forget_leaves_no_patch_of_it(model, original, tmp_path):
    model.save_pretrained(tmp_path)
    model = natpn.load(tmp_path).update(BAD[:8], groups=[f"spot {i}" for i in range(8)], **QUIET)
    before, after = (x.predict(BAD[8:]).anomaly_map[0].max() for x in (original, model))
    assert after < before / 2
    model.forget(groups=[f"spot {i}" for i in range(8)])
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    torch.testing.assert_close(*(x._head.memory.kept.patches.tensors() for x in (model, original)))


def test_audit_finds_a_defect_among_the_good_and_strays_take_it_out(model):
    first = model.update(BAD[:1], ids=["slipped in"], **QUIET).audit()[0]
    assert (first.id, first.problem) == ("slipped in", "stray")
    model.update([], unfamiliar=BAD[:1], **QUIET)
    assert share(model.predict(BAD), "unfamiliar") == 1
    assert len(model.audit()) == 60


def test_the_other_verbs(model):
    x, y = map(int, re.findall(r"= (\d+)", model.explain(BAD[0])[0].reason))
    assert (x / 64, y / 64) == pytest.approx((0.7, 0.3), abs=0.15)
    assert "evidence" in model.calibrate(FRESH[:40], **QUIET).drift(BAD, **QUIET).moved
    assert model.head.predict(model.embed(BAD)).anomaly_map is None
    joined = natpn.ensemble([model, model]).predict(BAD[0])
    torch.testing.assert_close(joined.anomaly_map, model.predict(BAD[0]).anomaly_map)
    assert share(model.refresh(FRESH[:40], **QUIET).predict(BAD), "unfamiliar") == 1
    assert share(model.bfloat16().fit(GOOD, **QUIET).predict(BAD), "unfamiliar") == 1


@pytest.mark.parametrize("pictures", [GOOD[:1], [Image.new("RGB", (64, 64))] * 25])
@pytest.mark.filterwarnings("ignore")
def test_one_picture_is_enough_for_a_map(pictures):
    p = fitted(pictures).predict([pictures[0], BAD[0]])
    assert p.log_evidence[0] > p.log_evidence[1] > -1e20
    assert p.anomaly_map[0].max() < 1.05 < p.anomaly_map[1].max()


def test_a_saved_head_needs_no_memory_file_to_predict(original, tmp_path):
    original.save_pretrained(tmp_path)
    next(tmp_path.glob("memory-*")).unlink()
    ours, theirs = (x.predict(BAD[:2]) for x in (natpn.load(tmp_path), original))
    torch.testing.assert_close(ours.anomaly_map, theirs.anomaly_map)
    assert ours.to_records() == theirs.to_records()


@pytest.mark.slow
def test_onnx_gives_the_map_from_the_preprocessing_that_it_states(original, tmp_path):
    original.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    stated = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["images"]
    pictures = [*FRESH[:5], *BAD[:2]]
    pixels = torch.stack(list(map(timm.data.create_transform(**stated), pictures))).numpy()
    evidence, maps = session.run(["log_evidence", "anomaly_map"], {"input": pixels})
    p = original.predict(pictures)
    np.testing.assert_allclose(evidence, p.log_evidence, rtol=0.01, atol=0.05)
    np.testing.assert_allclose(maps, torch.stack(p.anomaly_map), rtol=0.05)


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code or 0


def test_the_command_line_on_folders(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    timm.models.save_for_hf(timm_model(), tmp_path / "model", safe_serialization=True)
    wide = parts(2, 2000, size=(96, 48), spot=(0.7, 0.3))
    for folder, pictures in {
        "flat": GOOD[:30],
        "line/good": FRESH[:20],
        "line/stain": wide,
    }.items():
        (tmp_path / folder).mkdir(parents=True)
        for number, picture in enumerate(pictures):
            picture.save(f"{folder}/{number}.png")
    wide[0].save("line/stain/0.bmp")
    assert run("fit", "model", "flat", "--out", "head")
    assert "--task anomaly" in capsys.readouterr().err
    assert run("fit", "model", "line", "--task", "anomaly", "--out", "head")
    assert "3 inputs whose label is not good" in capsys.readouterr().err
    shutil.copytree("line", "deeper/images")
    assert run("fit", "model", "deeper", "--task", "anomaly", "--out", "head")
    assert "3 inputs whose label is not good" in capsys.readouterr().err
    assert not run("fit", "model", "flat", "--task", "anomaly", "--out", "head")
    assert not run("update", "head", "flat")
    assert not run("calibrate", "head", "line/good")
    assert not run("report", "head", "line", "--out", "report.html")
    assert "catches 100.0%" in capsys.readouterr().out
    assert (tmp_path / "report.html").read_text().count('alt="The map of row') == 12 + 3 + 3
    (tmp_path / "line/stain/cut.png").write_bytes(b"\x89PNG")
    assert run("predict", "head", "line", "--maps", "line/maps")
    assert not run("predict", "head", "line", "--maps", "maps", "--explain", "--out", "out.csv")
    rows = pd.read_csv("out.csv").query("label == 'stain'")
    assert list(rows["decision"]) == ["unfamiliar"] * 3 + ["unreadable"]
    assert len(list(tmp_path.glob("maps/*/*.png"))) == 23
    for file in rows["map"][:3]:
        greys = np.array(Image.open(file))
        assert greys.shape == (48, 96)
        assert peak_of(greys) == pytest.approx((0.7, 0.3), abs=0.15)
    (tmp_path / "flat/list.csv").write_text("image\n0.png\n")
    assert not run("predict", "head", "flat/list.csv", "--maps", "flat")
    assert np.array_equal(Image.open("flat/0.png"), part(0))


def test_the_command_line_on_one_column(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text_model().save_pretrained("model")
    tokenizer().save_pretrained("model")
    for name, topic in {"good": "food", "odd": "space"}.items():
        pd.DataFrame({"text": sentences(60, (topic,))[0]}).to_csv(f"{name}.csv", index=False)
    assert not run("fit", "model", "good.csv", "--task", "anomaly", "--out", "head")
    assert not run("predict", "head", "odd.csv", "--out", "out.csv")
    assert list(pd.read_csv("out.csv")) == ["text", "familiarity", "decision", "log_evidence"]
    assert run("predict", "head", "odd.csv", "--maps", "maps")
    assert "fitted on pictures" in capsys.readouterr().err
    assert not run("audit", "head", "good.csv", "--out", "audit.csv")
    assert not run("review", "head", "odd.csv", "--out", "sheet.csv")
    pd.read_csv("sheet.csv").assign(label="spam").to_csv("sheet.csv", index=False)
    assert run("update", "head", "sheet.csv")
    assert 'Type "good"' in capsys.readouterr().err
    pd.read_csv("sheet.csv").assign(label="Good").to_csv("sheet.csv", index=False)
    assert not run("update", "head", "sheet.csv")
    assert share(natpn.load("head").predict(sentences(40, ("space",), 1)[0]), "accept") > 0.7


def test_the_whole_picture_leads_where_good_pictures_are_varied(monkeypatch):
    def onset(spread):
        """Of a head whose latents and patches both scatter so much around one pattern."""

        class Given(natpn.Adapter):
            accepts = classmethod(lambda cls, backbone: False)

            def encode(self, items, per_position):
                return [natpn.Encoded({"input": item}) for item in items]

            def read(self, batch, per_position, statistics):
                return natpn.Reading(
                    latent=batch["input"][:, 0], patches=batch["input"].view(-1, 4, 4, 128)
                )

        rows = torch.randn(16, 128) + spread * torch.randn(30, 16, 128)
        model = natpn.NatPNModel(Given(torch.nn.Identity(), task="anomaly"), "anomaly", None)
        assert model.fit(rows, **QUIET).predict(rows[:1]).anomaly_map[0].shape == (4, 4)
        return onsets[-1]

    onsets, led_by_patches = [], good_examples._led_by_patches
    monkeypatch.setattr(
        good_examples,
        "_led_by_patches",
        lambda *given: onsets.append(given[2]) or led_by_patches(*given),
    )
    assert onset(2.0) < 0 < onset(0.2)
