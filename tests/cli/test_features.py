"""The commands on a head that was fitted on a table of numbers."""

import numpy as np
import pandas as pd
import pytest

import natpn_head as natpn
from natpn_head.cli import main

# "score" and "value" are also columns that the commands add.
COLUMNS = ["width", "score", "value"]


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code or 0


def table(seed, centres=(0, 6)):
    centre = np.resize(centres, 90)
    numbers = np.random.default_rng(seed).normal(size=(90, 3)) + centre[:, None] * [1, 2, -1]
    return pd.DataFrame(numbers, columns=COLUMNS).assign(label=[f"at {x}" for x in centre])


@pytest.fixture(params=["frame", "array"])
def head(request, tmp_path, monkeypatch):
    """Its first row has the wrong label."""
    monkeypatch.chdir(tmp_path)
    inputs, labels = table(0)[COLUMNS], ["at 6", *table(0)["label"][1:]]
    fitted = natpn.NatPNHead().fit(inputs if request.param == "frame" else inputs.values, labels)
    fitted.save_pretrained("head")
    return fitted


def test_predictions_are_those_of_python(head, capsys):
    rows = table(1, (0, 6, 40))
    rows.loc[1, "score"] = np.nan
    expected = head.predict(rows[COLUMNS].values)
    saved = rows.iloc[:, ::-1].assign(age=1) if head._state().columns else rows
    saved.to_csv("a.csv", sep=";", decimal=",", index=False)
    saved.to_excel("a.xlsx", index=False)
    for name in ("a.csv", "a.xlsx"):
        assert run("predict", "head", name, "--out", "out.csv") == 0
        found = pd.read_csv("out.csv")
        assert list(found["decision"]) == expected.decision
        assert list(found["confidence"]) == pytest.approx(expected.confidence.tolist(), abs=1e-4)
        printed = capsys.readouterr().err
        assert "lack a number" in printed
        assert ("'age'" if "age" in saved else "in that order") in printed


def test_an_unclear_table_names_the_cause(head, tmp_path, capsys):
    for contents, cause in [
        ("width,score,value\n1,2,tall\n", "line 2: 'tall' is not a plain number"),
        ("width,score,value\n1.234,2,3\n", "--decimal"),
        (
            "0.5,2,3\n1,2,3\n",
            "no column 'width'" if head._state().columns else "starts with numbers",
        ),
    ]:
        (tmp_path / "a.csv").write_text(contents)
        assert run("predict", "head", "a.csv") == 1
        assert cause in capsys.readouterr().err


def test_review_audit_update_calibrate_and_report(head):
    table(0).to_csv("train.csv", index=False)
    assert run("audit", "head", "train.csv", "--out", "todo.csv") == 0
    sheet = pd.read_csv("todo.csv")[:1]
    assert sheet.loc[0, "width"] == pytest.approx(table(0).loc[0, "width"])
    sheet.assign(label="junk").to_csv("todo.csv", index=False)
    assert run("update", "head", "todo.csv") == 0
    assert len(natpn.load("head").audit()) == 89
    table(1, (0, 6, 20)).to_csv("traffic.csv", index=False)
    assert run("review", "head", "traffic.csv", "--out", "todo.csv") == 0
    sheet = pd.read_csv("todo.csv")
    sheet.assign(label=sheet["input_label"]).to_csv("todo.csv", index=False)
    assert run("update", "head", "todo.csv") == 0
    assert natpn.load("head").predict([20, 40, -20]).value == ["at 20"]
    table(2, (0, 6, 20)).to_csv("fresh.csv", index=False)
    assert run("calibrate", "head", "fresh.csv", "--false-alarm", 0.1) == 0
    assert natpn.load("head").guarantees["false_alarm"] == 0.1
    assert run("report", "head", "fresh.csv", "--out", "report.html") == 0
