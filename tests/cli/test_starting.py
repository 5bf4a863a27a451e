"""`natpn fit` from names, on ordered labels and up to a guarantee; and `natpn compare`."""

import json

import numpy as np
import pandas as pd
import pytest
from samples import accuracy, sentences, text_model, tokenizer, topic_model

import natpn_head as natpn
from natpn_head.cli import main
from natpn_head.cli.names import read_names

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = {"food": "bread soup", "sport": "ball goal", "money": "bank loan"}


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code or 0


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in (("model", topic_model()), ("random", text_model())):
        model.save_pretrained(name)
        tokenizer().save_pretrained(name)
    rows = pd.DataFrame(dict(zip(("text", "label"), sentences(240), strict=True)))
    rows.assign(user=rows.index // 6).to_csv("rows.csv", index=False)
    rows[["text"]].to_csv("traffic.csv", index=False)
    pd.Series(NAMES).rename_axis("label").rename("description").to_csv("names.csv")


@pytest.mark.parametrize("data", [[], ["traffic.csv"], ["rows.csv"]])
def test_fit_and_update_take_names_from_a_file(data, tmp_path):
    assert run("fit", "model", *data, "--names", "names.csv", "--out", "head") == 0
    (tmp_path / "more.txt").write_text("moon_star\n")
    assert run("update", "head", "--names", "more.txt") == 0
    model, (texts, labels) = natpn.load("head"), sentences(60, seed=1)
    assert accuracy(model.predict(texts), labels) > 0.9
    assert model.predict("mars sun comet moon").value == ["moon_star"]
    assert run("review", "head", "traffic.csv", "--out", "sheet.csv", "--rows", 5) == 0


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufefflost_card\r\n\r\n fees, and more \r\n"),
        ("a.csv", 'Topics\n\nName\nlost_card\n\n"fees, and more"\n'),
        ("a.csv", "Label;Description\nlost_card;\n;\nfees, and more;fees, and more\n"),
        ("a.json", json.dumps(["lost_card", "fees, and more"])),
        ("a.json", json.dumps({"lost_card": "lost card", "fees, and more": None}, indent=1)),
    ],
)
def test_names_are_read_however_they_were_saved(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    expected = {"lost_card": ["lost card"], "fees, and more": ["fees, and more"]}
    assert read_names(tmp_path / name, None, []) == expected


def test_one_command_fits_calibrates_by_group_and_reports(tmp_path, capsys):
    flags = ["--set-aside", 0.4, "--max-error", 0.2, "--group-column", "user", "--report", "r.html"]
    assert run("fit", "model", "rows.csv", "--out", "head", *flags) == 0
    model = natpn.load("head")
    assert model.guarantees == {"false_alarm": 0.05, "max_error": 0.2}
    fitted = np.array([row.id for row in model.audit()])
    assert len(fitted) == 144
    assert set(np.bincount(fitted // 6)) == {0, 6}
    assert "right on 100.0% of 96 rows" in capsys.readouterr().out
    assert "same rows" in (tmp_path / "r.html").read_text()


def test_a_bound_that_cannot_be_proved_leaves_a_working_head(capsys):
    assert run("fit", "model", "rows.csv", "--out", "head", "--max-error", 0.001) == 1
    assert "has no guarantees" in capsys.readouterr().err
    assert natpn.load("head").guarantees is None


def test_grades_are_read_in_their_order():
    rows = pd.read_csv("rows.csv")
    rows.assign(label=rows["label"].str.title()).to_csv("rows.csv", index=False)
    assert (
        run(
            "fit",
            "model",
            "rows.csv",
            "--out",
            "a",
            "--task",
            "ordinal",
            "--order",
            "sport, food,money",
        )
        == 0
    )
    assert natpn.load("a").classes == ["sport", "food", "money"]
    stars = rows["label"].map({"food": "1,5", "sport": "10", "money": "2"})
    rows.assign(label=stars).to_csv("stars.csv", index=False, sep=";")
    assert run("fit", "model", "stars.csv", "--out", "b", "--task", "ordinal") == 0
    assert natpn.load("b").classes == [1.5, 2, 10]


def test_compare_prints_a_table_and_saves_the_best(capsys):
    blind = text_model()
    blind.embeddings.word_embeddings.weight.data[13:] = 0
    blind.save_pretrained("random")
    assert run("compare", "rows.csv", "random", "absent/", "model", "--out", "head") == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:4]] == [
        "model",
        "random",
        "absent/",
    ]
    assert natpn.load("head").predict("tea egg").value == ["food"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "DATA is missing"),
        (["--names", "absent.csv"], "absent.csv"),
        (["--names", "traffic.csv"], 'column "label"'),
        (["traffic.csv", "--names", "names.csv", "--set-aside", 0.3], "no labels"),
        (["rows.csv", "--set-aside", 0.02], "Calibrating takes 19"),
        (["rows.csv", "--set-aside", 30], "--set-aside"),
        (["rows.csv", "--task", "ordinal"], "--order lowest"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(flags, message, tmp_path, capsys):
    assert run("fit", "model", *flags, "--out", "head") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "head").exists()
