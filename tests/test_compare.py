import json

import numpy as np
import pandas as pd
import pytest
import torch
from samples import QUIET, blobs, count_calls, pictures, vision_model
from torch import nn

import natpn_head as natpn
from natpn_head import comparing
from natpn_head.data.kinds import kind_of_input
from natpn_head.evaluation.backbones import Mean

X, Y = blobs(200, classes=4, gap=4.0)


def reading(*columns):
    """A backbone that sees only these columns."""
    layer = nn.Linear(8, len(columns), bias=False)
    layer.weight.data = torch.eye(8)[list(columns)]
    return nn.Sequential(layer, nn.Identity())


def test_the_better_backbone_comes_first_and_a_broken_one_stops_nothing(tmp_path):
    whole, twin, poor = reading(*range(8)), reading(*range(7, -1, -1)), reading(0, 1)
    calls = count_calls(whole)
    with pytest.warns(UserWarning, match="absent is left out"):
        found = natpn.compare([poor, tmp_path / "absent", whole, twin], X, Y, **QUIET)
    assert len(X) <= sum(calls) < len(X) + 10
    assert [x["verdict"] for x in found] == [
        "first",
        "within noise",
        "lower accuracy, lower auroc",
        "failed",
    ]
    assert found.best.backbone in (whole, twin)
    fresh, truth = blobs(4000, classes=4, seed=1, gap=4.0)
    own = found.best.evaluate(fresh, truth, **QUIET)
    for name in ("accuracy", "auroc"):
        assert found[0][name] == pytest.approx(own[name], abs=2 * found[0][f"{name}_margin"])
    assert found[0]["megabytes"] == 64 * 4 / 1e6
    assert json.loads(json.dumps(found.to_records())) == list(found)
    assert list(found.to_pandas()["error"].isna()) == [True, True, True, False]
    assert "absent" in repr(found)


def test_margins_are_those_of_a_mean_and_allow_for_groups():
    values = np.random.default_rng(0).normal(size=400)
    alone = Mean.of(values, np.arange(400))
    assert alone.margin == pytest.approx(1.645 * values.std() / 20)
    assert Mean.of(values.repeat(4), np.arange(1600) // 4).margin == pytest.approx(alone.margin)
    assert Mean.of(values + 0.01, np.arange(400)).differs_from(alone)


def test_numbers_are_compared_by_their_error():
    found = natpn.compare([reading(1, 2), reading(0, 1)], X, X[:, 0], task="regression", **QUIET)
    assert [x["backbone"] for x in found] == ["Sequential (1)", "Sequential (0)"]
    assert found[1]["verdict"] == "higher mae"


def test_without_names_it_takes_the_usual_backbones_for_the_inputs(monkeypatch):
    monkeypatch.setitem(comparing.USUAL_BACKBONES, "pictures", [vision_model()])
    assert natpn.compare(None, *pictures(30), **QUIET)[0]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("inputs", "kind"),
    [
        (["one", "two"], "texts"),
        (pd.DataFrame({"Text": ["one"], "label": [1]}), "texts"),
        (["a.JPG"], "pictures"),
        (["a.wav"], "sounds"),
        ([{"array": np.zeros(9), "sampling_rate": 8000}], "sounds"),
    ],
)
def test_the_kind_of_input_is_found(inputs, kind):
    assert kind_of_input(inputs) == kind


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, X, Y), {}, "Name the backbones"),
        (([reading(0)], X, Y[:5]), {}, "5 labels"),
        (([reading(0)], X), {"task": "anomaly"}, "call evaluate"),
        ((X, None), {}, "needs inputs and labels"),
    ],
)
def test_what_cannot_be_compared_is_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        natpn.compare(*arguments, **options, **QUIET)
