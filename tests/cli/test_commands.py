import csv
import json
import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest
import timm
import torch
from samples import pictures, sentences, slow, text_model, tokenizer, vision_model

import natpn_head as natpn
from natpn_head.cli import main

COMMAND = [sys.executable, "-c", "from natpn_head.cli import main; main()"]


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code or 0


def table(path, rows, **options):
    pd.DataFrame(zip(*sentences(rows, **options), strict=True), columns=["text", "label"]).to_csv(
        path, index=False
    )
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    torch.manual_seed(0)
    text_model().save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    assert (
        run("fit", folder / "model", table(folder / "train.csv", 90), "--out", folder / "head") == 0
    )
    return folder


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_cut_texts_are_marked_on_request(home, tmp_path):
    (data := tmp_path / "in.csv").write_text(f"text,truncated\ntea,x\n{'moon ' * 600},y\n")
    command = ["predict", home / "head", data, "--out", out := tmp_path / "out.csv"]
    assert run(*command) == 0
    assert list(pd.read_csv(out)["truncated"]) == ["x", "y"]
    assert run(*command, "--mark-truncated") == 0
    assert list(pd.read_csv(out)["truncated"]) == [False, True]


def test_from_a_table_to_a_report_and_a_graph(home, tmp_path, capsys):
    head, topics = (
        shutil.copytree(home / "head", tmp_path / "head"),
        ("food", "sport", "money", "space"),
    )
    assert run("update", head, table(tmp_path / "new.csv", 30, topics=["space"])) == 0
    assert (
        run(
            "calibrate",
            head,
            table(tmp_path / "fresh.csv", 120, topics=topics, seed=1),
            "--max-error",
            0.2,
        )
        == 0
    )
    assert natpn.load(head).guarantees["max_error"] == 0.2
    test = table(tmp_path / "test.csv", 20, topics=topics, seed=2)
    capsys.readouterr()
    assert run("predict", head, test) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    expected = natpn.load(head).predict([row["text"] for row in rows])
    assert list(rows[0]) == ["text", "label", "value", "confidence", "familiarity", "decision"]
    assert [row["text"] for row in rows] == list(pd.read_csv(test)["text"])
    assert [[row["value"] for row in rows], [row["decision"] for row in rows]] == [
        expected.value,
        expected.decision,
    ]
    assert (
        run("report", head, test, "--unfamiliar", home / "train.csv", "--out", tmp_path / "r.html")
        == 0
    )
    assert "Abstentions per class" in (tmp_path / "r.html").read_text()
    assert run("export", head, "--out", tmp_path / "head.onnx") == 0


def test_csv_output_holds_no_formulas_and_loses_no_column(home, tmp_path):
    (tmp_path / "in.jsonl").write_text(
        '{"text": "=1+1", "value": "-5"}\n{"text": "tea egg rice soup salt", "@x": " +cmd"}\n'
    )
    assert run("predict", home / "head", tmp_path / "in.jsonl", "--out", tmp_path / "out.csv") == 0
    first, second = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (first["text"], first["input_value"], second["'@x"], second["value"]) == (
        "'=1+1",
        "-5",
        "' +cmd",
        "food",
    )


def test_real_targets_get_an_interval(home, tmp_path, capsys):
    texts, labels = sentences()
    pd.DataFrame({"text": texts, "label": [len(x) + i / 500 for i, x in enumerate(labels)]}).to_csv(
        tmp_path / "d.csv", sep=";", decimal=","
    )
    assert (
        run(
            "fit",
            home / "model",
            tmp_path / "d.csv",
            "--task",
            "regression",
            "--out",
            tmp_path / "head",
        )
        == 0
    )
    assert run("predict", tmp_path / "head", tmp_path / "d.csv") == 0
    row = json.loads(capsys.readouterr().out.splitlines()[0])
    assert 3 < row["low_90"] < row["value"] < row["high_90"] < 5


def test_an_unreadable_image_stops_fit_and_is_marked_in_predict(tmp_path, capsys):
    timm.models._hub.save_for_hf(vision_model(), tmp_path / "model", safe_serialization=True)
    for index, (image, label) in enumerate(zip(*pictures(30), strict=True)):
        (tmp_path / "data" / label).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "data" / label / f"{index}.PNG")
    fit = ("fit", tmp_path / "model", tmp_path / "data", "--out", tmp_path / "head")
    assert run(*fit) == 0
    (tmp_path / "data/blue/0.jpg").write_text("cut")
    assert run(*fit) == 1
    assert "blue/0.jpg" in capsys.readouterr().err.splitlines()[-1]
    assert run("predict", tmp_path / "head", tmp_path / "data", "--out", tmp_path / "out.csv") == 0
    found = pd.read_csv(tmp_path / "out.csv")
    assert found["decision"][0] == "unreadable"
    assert list(found["value"][1:]) == list(found["label"][1:])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit model absent.csv --out new", "absent.csv does not exist"),
        ("fit model train.csv --out new --task guess", "'guess' is unknown"),
        ("fit model train.csv --out new --keep-classifier", "no classifier"),
        ("fit model train.csv", "--out"),
        ("fit head train.csv --out new", "not a timm or Hugging Face model"),
        ("predict model train.csv", "not a saved head"),
        ("predict head train.csv --out new.xls", ".csv, .tsv or .jsonl"),
        ("predict head train.csv --out train.csv", "overwrite"),
        ("predict head model", "does not take images"),
        ("calibrate head train.csv --false-alarm 5", "between 0 and 1"),
        ("guess", "No such command"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, home, monkeypatch, capsys):
    monkeypatch.chdir(home)
    before = sorted(home.rglob("*"))
    assert run(*arguments.split()) != 0
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert cause in line
    assert (printed.out, sorted(home.rglob("*"))) == ("", before)


def test_help_does_not_import_torch():
    without_torch = [*COMMAND[:2], f"import sys; sys.modules['torch'] = None; {COMMAND[2]}"]
    assert "--keep-classifier" in subprocess.check_output(
        [*without_torch, "fit", "--help"], text=True
    )


@pytest.mark.parametrize("verb", ["update", *slow("fit", "predict")])
def test_a_killed_command_leaves_the_earlier_result(verb, home, tmp_path):
    head, big, out = (
        shutil.copytree(home / "head", tmp_path / "head"),
        table(tmp_path / "big.csv", 30_000),
        tmp_path / "out.csv",
    )
    out.write_text("earlier")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    arguments = {
        "fit": [home / "model", big, "--out", head],
        "update": [head, big],
        "predict": [head, big, "--out", out],
    }
    with subprocess.Popen(
        [*COMMAND, verb, *arguments[verb], "--batch-size", "1"], stderr=subprocess.PIPE
    ) as process:
        printed = b""
        while b" inputs" not in printed:  # the progress bar
            printed += process.stderr.read1() or pytest.fail(printed.decode())
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert before == {path: path.read_bytes() for path in before}


def test_pairs_and_ids_with_a_backbone_that_has_moved(home, tmp_path, capsys):
    texts, labels = sentences(60)
    rows = {"key": [f"{i:03d}" for i in range(60)], "A": "tea", "B": texts, "label": labels}
    pd.DataFrame(rows | {"user": [i // 2 for i in range(60)]}).to_excel(data := tmp_path / "d.xlsx")
    flags = ("--text-column", "A", "--pair-column", "B", "--id-column", "key")
    model, head = shutil.copytree(home / "model", tmp_path / "model"), tmp_path / "head"
    assert run("fit", model, data, *flags, "--group-column", "user", "--out", head) == 0
    moved = model.rename(tmp_path / "moved")
    assert run("predict", head, data, *flags) == 1
    assert "--backbone" in capsys.readouterr().err
    assert run("predict", head, data, *flags, "--backbone", moved) == 0
    found = pd.DataFrame(map(json.loads, capsys.readouterr().out.splitlines()))
    assert list(found["key"]) == rows["key"]
    assert (found["value"] == labels).mean() > 0.9
