import json

import numpy as np
import pandas as pd
import pytest
from samples import sentences, text_model, tokenizer

import natpn_head as natpn
from natpn_head.cli import main

AXES = {"food": [1, 0, 0], "sport": [0, 1, 0], "money": [0, 0, -1]}


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code or 0


@pytest.mark.slow
def test_directions_from_columns_or_a_cell(tmp_path, capsys):
    text_model().save_pretrained(model := tmp_path / "model")
    tokenizer().save_pretrained(model)
    texts, topics = sentences(150)
    vectors = np.array([AXES[topic] for topic in topics], float)
    rows = pd.DataFrame(vectors, columns=[*"xyz"]).assign(text=texts, label=[*map(str, vectors)])
    rows.to_csv(data := tmp_path / "rows.csv", index=False)
    fit = ["fit", model, data, "--task", "direction", "--out"]
    found = []
    for name, flags in (("cell", []), ("columns", ["--label-column", "x,y,z"])):
        assert run(*fit, tmp_path / name, *flags) == 0
        assert run("predict", tmp_path / name, data, "--out", tmp_path / "out.csv") == 0
        found.append(pd.read_csv(tmp_path / "out.csv"))
    pd.testing.assert_frame_equal(*found)
    values = np.array([*map(json.loads, found[0]["value"])])
    assert (values * vectors).sum(1).mean() > 0.8
    half_angle = natpn.load(tmp_path / "cell").predict(texts).interval(0.9)[1]
    np.testing.assert_allclose(found[0]["half_angle_90_degrees"], half_angle.rad2deg(), rtol=1e-3)
    assert run(*fit, tmp_path / "bad", "--label-column", "x,y,w") != 0
    assert "no column 'w'" in capsys.readouterr().err
