"""What earlier releases saved opens whole. Never rewrite these fixtures."""

import json
from pathlib import Path

import numpy as np
import pytest

import natpn_head as natpn

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("format-*/*.json"))


def test_every_task_has_a_fixture():
    assert {"classification", "multilabel", "regression", "count", "angle"} < {
        f.stem for f in FIXTURES
    }


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_head_predicts_as_it_did_and_can_learn(fixture):
    expected, model = json.loads(fixture.read_text()), natpn.load(fixture.with_suffix(""))
    p = model.predict(expected["inputs"])
    for ours, theirs in zip(p.to_records(), expected["records"], strict=True):
        assert ours["decision"] == theirs.pop("decision")
        if p.classes:
            assert ours.pop("value") == theirs.pop("value")
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=2e-3, abs=2e-3)
    if p.classes:
        assert p.label_sets(0.8) == expected["bounds"]
    else:
        np.testing.assert_allclose(
            np.stack(p.interval(0.8)), expected["bounds"], rtol=1e-3, atol=1e-3
        )
    if fixture.stem != "ensemble":
        assert 0 < model.drift(expected["inputs"]).p_value <= 1
        model.update(expected["inputs"], expected["labels"], progress=False)
        assert model.predict(expected["inputs"]).to_records() != p.to_records()
