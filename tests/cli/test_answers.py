import json

import numpy as np
import pandas as pd
import pytest
import soundfile
from answerers import ANSWERERS, inputs_of, made, references_for, texts
from PIL import ImageOps

import natpn_head as natpn
from natpn_head.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code or 0


def fit(name, table, folder):
    for part in made(name):
        part.save_pretrained(folder / "model")
    flags = ["--task", "answers", "--generation", json.dumps(ANSWERERS[name][2])]
    return run("fit", folder / "model", table, "--out", folder / "head", *flags)


def frame_of(name, inputs, folder):
    if name == "spans":
        return pd.DataFrame(inputs)
    if isinstance(inputs[0], str):
        return pd.DataFrame({"Text": inputs})
    files = [f"{row}.{'wav' if name == 'ctc' else 'png'}" for row in range(len(inputs))]
    for item, file in zip(inputs, files, strict=True):
        if name == "ctc":
            soundfile.write(folder / file, item, 16000, "FLOAT")
        else:
            item.save(folder / file)
    return pd.DataFrame({"audio" if name == "ctc" else "image": files})


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize("name", ["gpt2", "spans", "entities", "ctc", "detr"])
def test_each_kind_from_a_file_to_a_report(name, suffix, tmp_path, capsys):
    inputs, table = inputs_of(name, 45), tmp_path / f"rows.{suffix}"
    references = references_for(name, inputs, np.arange(45) % 3 > 0)
    frame = frame_of(name, inputs, tmp_path).assign(label=references)
    if suffix == "csv":
        frame.to_csv(table, index=False)
    else:
        frame.to_json(table, orient="records", lines=True)
    assert fit(name, table, tmp_path) == 0
    head, out = tmp_path / "head", tmp_path / "out.jsonl"
    assert run("report", head, table, "--out", tmp_path / "report.html") == 0
    assert "right on 66.7% of 45 answers" in capsys.readouterr().out
    assert run("predict", head, table, "--out", out) == 0
    found, truth = pd.read_json(out, lines=True), natpn.load(head).predict(inputs)
    assert found["confidence"].tolist() == pytest.approx(truth.confidence.tolist(), abs=1e-3)
    if "items" in truth.to_pandas():
        assert sum(map(len, found["items"])) == len(truth.items)
    assert run("predict", head, table, "--out", tmp_path / "out.csv", "--explain") == 0
    assert len(pd.read_csv(tmp_path / "out.csv")) == 45
    assert run("calibrate", head, table) == 0
    (sheet := tmp_path / "review" / "sheet.csv").parent.mkdir()
    fresh = [ImageOps.invert(x) if name == "detr" else x for x in inputs_of(name, 9, 5)]
    frame_of(name, fresh, tmp_path).to_csv(new := tmp_path / "new.csv", index=False)
    assert run("review", head, new, "--out", sheet, "--rows", 2) == 0
    pd.read_csv(sheet)[:1].assign(label="junk").to_csv(sheet, index=False)
    assert run("update", head, sheet) == 0
    assert "1 rows of junk" in capsys.readouterr().err


def test_a_log_of_thumbs(tmp_path, capsys):
    log = {"prompt": texts(60, 0), "answer": ["moon", "bank"] * 30, "label": ["Up.", "ｄown"] * 30}
    pd.DataFrame(log).to_csv(table := tmp_path / "log.csv", sep=";", index=False)
    assert fit("llama", table, tmp_path) == 0
    assert run("report", tmp_path / "head", table, "--out", tmp_path / "report.html") == 0
    assert "right on 50.0% of 60 answers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("answers", "labels", "said"),
    [
        (["1", "7", "12"], ["1", "7", "12"], "right on 100.0%"),
        (["7", "7", "12"], ["1", "7", "12"], "right on 66.7%"),
        (["yes", "no", "no"], ['["yes"]', '["no"]', '["yes"]'], "right on 66.7%"),
        (["moon", "bank", "tea"], ["up", "dwon", "down"], "line 3 has the label 'dwon'"),
        (["Yes.", "No.", "No."], ["yes", "no", "no"], "both words such as 'yes'"),
    ],
)
def test_references_are_not_taken_for_thumbs(answers, labels, said, tmp_path, capsys):
    log = {"prompt": texts(30, 0), "answer": answers * 10, "label": labels * 10}
    pd.DataFrame(log).to_csv(table := tmp_path / "log.csv", index=False)
    if fit("llama", table, tmp_path) == 0:
        run("report", tmp_path / "head", table, "--out", tmp_path / "report.html")
    assert said in "".join(capsys.readouterr())


def test_settings_that_are_not_json_are_named(tmp_path, capsys):
    (table := tmp_path / "rows.csv").write_text("prompt\ntea\n")
    assert run("fit", "model", table, "--out", tmp_path / "head", "--generation", "beams=2")
    assert "--generation is not JSON" in capsys.readouterr().err


def test_a_review_table_takes_references_and_an_audit_takes_verdicts(tmp_path):
    prompts = texts(60, 0)
    references = references_for("gpt2", prompts, np.arange(60) % 3 > 0)
    references[1] = "nothing"
    pd.DataFrame({"prompt": prompts, "label": references}).to_csv(tmp_path / "a.csv", index=False)
    pd.DataFrame({"prompt": texts(30, 1)}).to_csv(tmp_path / "new.csv", index=False)
    assert fit("gpt2", tmp_path / "a.csv", tmp_path) == 0
    head, sheet = tmp_path / "head", tmp_path / "sheet.csv"

    def verdicts():
        return {x["id"]: x["label"] for x in natpn.load(head).audit().to_records()}

    assert run("audit", head, tmp_path / "a.csv", "--out", sheet) == 0
    pd.read_csv(sheet).reindex([0]).assign(id=1, label="Right").to_csv(sheet, index=False)
    assert run("update", head, sheet) == 0
    assert sum(verdicts().values()) == 40
    assert run("review", head, tmp_path / "new.csv", "--out", tmp_path / "b.csv", "--rows", 5) == 0
    filled = pd.read_csv(tmp_path / "b.csv")[:5]
    filled.assign(label=[*filled["value"][:3], "nothing", None]).to_csv(sheet, index=False)
    assert run("update", head, sheet) == 0
    assert (len(verdicts()), sum(verdicts().values())) == (64, 43)
