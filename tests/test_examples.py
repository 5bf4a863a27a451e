"""The examples, on real pretrained models from the Hub."""

import runpy
import sys
from pathlib import Path

import pytest
import timm
from samples import slow

import natpn_head as natpn

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.parametrize("side", [64, *slow(None)])
def test_demo_flags_the_digits_that_it_never_saw(run, side, monkeypatch):
    def on_small_pictures(name, attach=natpn.attach):
        size = {"input_size": (3, side, side), "test_input_size": (3, side, side)}
        backbone = timm.create_model(f"hf-hub:{name}", pretrained=True)
        backbone.pretrained_cfg |= size
        return attach(backbone)

    if side:
        monkeypatch.setattr(natpn, "attach", on_small_pictures)
    found = run("demo")
    is_taught = found["labels"][found["test"]] < 6
    assert found["flagged"][is_taught].mean() < 0.1 < 0.5 < found["flagged"][~is_taught].mean()
    assert Path("demo.png").stat().st_size > 5000


@pytest.mark.parametrize("name", ["wrap_text", *slow("wrap_vision")])
def test_the_odd_input_is_flagged(name, run, capsys):
    run(name)
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1].endswith("unfamiliar")
    assert any(line.endswith("accept") for line in lines)


def test_new_labels(run, capsys):
    run("new_labels")
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].endswith("unfamiliar")
    assert lines[-1].startswith("travel")


def test_regression(run):
    assert run("regression")["p"].decision == ["accept", "unfamiliar"]


def test_counts(run):
    found = run("counts")
    assert found["model"].family == "negative_binomial"
    assert found["p"].value.tolist() == pytest.approx([1, 8, 60], rel=0.5)


@pytest.mark.slow
def test_pixel_map(run):
    familiarity = run("pixel_map")["p"].familiarity[0]
    assert familiarity.shape == (224, 224)
    assert familiarity[136:168, 104:136].max() < 0.05 < familiarity[:48].median()


@pytest.mark.slow
def test_find_defects(run):
    p = run("find_defects")["p"]
    assert p.decision == ["accept", "unfamiliar", "unfamiliar"]
    assert divmod(int(p.anomaly_map[2].argmax()), 240) == pytest.approx((118, 4), abs=14)
