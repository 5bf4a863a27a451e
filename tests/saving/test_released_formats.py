"""What earlier releases saved opens whole. Never rewrite these fixtures."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from parts import part
from released_kinds import KINDS, SINCE_FORMAT_3, answers_of_kind
from safetensors.torch import load_file
from samples import QUIET, answers_of, sentences, text_model, tokenizer

import natpn_head as natpn
from natpn_head.basics.choices import TASKS
from natpn_head.saving.schema import FORMAT_VERSION

ROOT = Path(__file__).parents[1] / "fixtures"
FIXTURES = sorted(ROOT.glob("format-*/*.json"))
every_fixture = pytest.mark.parametrize(
    "fixture", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.stem}"
)


def words_and_scores(encoded):
    """What a head said, without the scores of its entities, and those scores as numbers."""
    pieces = re.split(r"(?<='score': )([\d.e-]+)", bytes(encoded.tolist()).decode())
    return pieces[::2], [float(score) for score in pieces[1::2]]


def test_every_task_has_a_fixture_in_the_present_format():
    manifests = ROOT.glob(f"format-{FORMAT_VERSION}/*/natpn_config.json")
    assert {json.loads(x.read_text())["task"] for x in manifests} == set(TASKS)


@pytest.mark.parametrize(
    ("version", "name"),
    [*((2, name) for name in KINDS if name not in SINCE_FORMAT_3), *((3, name) for name in KINDS)],
)
def test_every_released_kind_of_head_answers_as_it_did_and_can_learn(version, name, tmp_path):
    model = natpn.load(ROOT / f"format-{version}" / name)
    found = answers_of_kind(model, name)
    recorded = load_file(ROOT / f"format-{version}" / f"{name}.answers.safetensors")
    # Processors round sums differently, and a log density is a difference of large ones.
    for own in {"log_evidence", "anomaly_map"} & set(recorded):
        torch.testing.assert_close(found[own], recorded.pop(own), rtol=0.02, atol=0.1)
    words, scores = words_and_scores(recorded.pop("words"))
    assert words_and_scores(found["words"]) == (words, pytest.approx(scores, abs=1e-5))
    torch.testing.assert_close({n: found[n] for n in recorded}, recorded, rtol=2e-3, atol=2e-3)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(answers_of_kind(natpn.load(tmp_path), name), found, rtol=0, atol=0)
    inputs, labels = KINDS[name].rows(6, 9)
    if not model.guarantees:
        model.calibrate(*KINDS[name].rows(20, 8), **QUIET)
    assert 0 < model.drift(inputs, **QUIET).p_value <= 1
    if hasattr(model, "update"):
        model.update(inputs, labels, **QUIET)
        assert not torch.equal(answers_of_kind(model, name)["log_evidence"], found["log_evidence"])


@every_fixture
def test_a_released_head_gives_its_recorded_answers_also_once_saved_again(fixture, tmp_path):
    inputs, model = json.loads(fixture.read_text())["inputs"], natpn.load(fixture.with_suffix(""))
    recorded = load_file(fixture.with_suffix(".answers.safetensors"))
    found = answers_of(model, inputs)
    # Processors round sums differently, and a log density is a difference of large ones.
    for name in {"log_evidence", "epistemic", "aleatoric"}:
        torch.testing.assert_close(found[name], recorded.pop(name), rtol=1e-4, atol=5e-3)
    torch.testing.assert_close({n: found[n] for n in recorded}, recorded, rtol=1e-5, atol=1e-5)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(answers_of(natpn.load(tmp_path), inputs), found, rtol=0, atol=0)


@every_fixture
def test_a_released_head_predicts_as_it_did_and_can_learn(fixture):
    expected, model = json.loads(fixture.read_text()), natpn.load(fixture.with_suffix(""))
    p = model.predict(expected["inputs"])
    for ours, theirs in zip(p.to_records(), expected["records"], strict=True):
        assert ours["decision"] == theirs.pop("decision")
        if p.classes:
            assert ours.pop("value") == theirs.pop("value")
        for name, value in theirs.items():
            assert ours[name] == pytest.approx(value, rel=2e-3, abs=2e-3)
    if p.classes:
        assert p.label_sets(0.8) == expected["bounds"]
    else:
        np.testing.assert_allclose(
            np.stack(p.interval(0.8)), expected["bounds"], rtol=1e-3, atol=1e-3
        )
    if fixture.stem not in ("ensemble", "positions"):
        assert 0 < model.drift(expected["inputs"]).p_value <= 1
    if fixture.stem != "ensemble":
        model.update(expected["inputs"], expected["labels"], **QUIET)
        assert model.predict(expected["inputs"]).to_records() != p.to_records()


@pytest.mark.parametrize("folder", ["format-2", "format-3"])
def test_a_released_anomaly_head_gives_its_recorded_maps_and_can_learn(folder):
    model, pictures = (
        natpn.load(ROOT / folder / "anomaly"),
        [part(50, (24, 16), x) for x in (None, (0.7, 0.3))],
    )
    p, recorded = (
        model.predict(pictures),
        load_file(ROOT / folder / "anomaly.answers.safetensors"),
    )
    torch.testing.assert_close(p.log_evidence, recorded["log_evidence"], rtol=0.02, atol=0.1)
    torch.testing.assert_close(
        torch.stack(p.anomaly_map), recorded["anomaly_map"], rtol=0.05, atol=0
    )
    assert model.update(pictures, **QUIET).predict(pictures).log_evidence[1] > p.log_evidence[1]


@pytest.mark.parametrize(
    ("version", "fitted_again"), [(1, False), (1, True), (2, False), (2, True), (3, False)]
)
def test_a_released_state_dict_loads(version, fitted_again):
    model = natpn.load(ROOT / f"format-{version}" / "text")
    if fitted_again:
        backbone = text_model(hidden_size=8, num_hidden_layers=1)
        model = natpn.attach(backbone, processor=tokenizer()).fit(*sentences(60), **QUIET)
    saved = load_file(ROOT / f"format-{version}" / "state-dict.safetensors")
    model.unfreeze().load_state_dict(saved)
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or torch.equal(parameter, saved[name])
    assert len(model.refresh(*sentences(60, seed=1), **QUIET).predict("tea")) == 1
