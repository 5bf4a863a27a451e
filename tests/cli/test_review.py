"""The round trip through a spreadsheet."""

import json
import shutil

import openpyxl
import pandas as pd
import pytest
from samples import COLOURS, pictures, sentences, text_model, tokenizer, vision_model
from timm.models import save_for_hf

import natpn_head as natpn
from natpn_head.cli import main
from natpn_head.cli.data import Data
from natpn_head.cli.flags import Flags

FORMULA = "=moon+star"


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code or 0


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def rows_of(head):
    return {row.id: row.label for row in natpn.load(head).audit()}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Ticket 000 has the wrong label."""
    home = tmp_path_factory.mktemp("home")
    text_model().save_pretrained(home / "model")
    tokenizer().save_pretrained(home / "model")
    texts, labels = sentences(150)
    tickets = [f"{row:03}" for row in range(150)]
    train = pd.DataFrame({"id": tickets, "text": texts, "label": ["sport", *labels[1:]]})
    train.to_csv(home / "train.csv", index=False)
    flags = ("--out", home / "head", "--id-column", "id")
    assert run("fit", home / "model", home / "train.csv", *flags) == 0
    return home


@pytest.fixture
def head(fitted, tmp_path):
    return shutil.copytree(fitted / "head", tmp_path / "head")


def test_review_fill_in_and_update(head, tmp_path, capsys):
    (old, labels), new = sentences(60, seed=1), sentences(40, ["space"])[0]
    traffic = pd.DataFrame({"text": [*old, *new, FORMULA, ""], "Label": [*labels, *["space"] * 42]})
    traffic.to_csv(tmp_path / "traffic.csv", index=False)
    todo = tmp_path / "todo.csv"
    assert run("review", head, tmp_path / "traffic.csv", "--out", todo) == 0
    sheet = read(todo)
    assert {"group", "reason", "neighbours", "input_Label"} <= set(sheet)
    assert set(sheet["label"]) == {""}
    assert set(sheet["input_Label"][sheet["group"] == "0"]) == {"space"}
    assert run("update", head, todo) != 0
    assert "filled in" in capsys.readouterr().err
    sheet.loc[sheet["group"] == "0", "label"] = "space"
    sheet.loc[sheet["text"] == f"'{FORMULA}", "label"] = "Junk"
    sheet.to_csv(todo, index=False, sep=";", encoding="utf-8-sig")  # as a spreadsheet saves it
    assert run("update", head, todo) == 0
    model = natpn.load(head)
    assert model.classes == ["food", "money", "sport", "space"]
    assert len(model.audit()) == 150 + sheet["text"][sheet["label"] == "space"].nunique()
    assert "known stray" in model.explain(FORMULA)[0].reason


@pytest.mark.parametrize("has_data", [True, False])
def test_audit_fill_in_and_update(fitted, head, tmp_path, has_data):
    out = tmp_path / "suspects.csv"
    assert run("audit", head, *[fitted / "train.csv"] * has_data, "--out", out) == 0
    sheet = read(out)
    assert sheet.loc[0, ["id", "old_label", "suggestion"]].tolist() == ["000", "sport", "food"]
    assert not has_data or sheet.loc[0, "text"] == sentences(1)[0][0]
    more = pd.DataFrame({"id": ["001", "002", "003"], "label": ["junk", "drop", ""]})
    pd.concat([sheet[:1].assign(label="food"), more]).to_csv(out, index=False)
    assert run("update", head, out) == 0
    rows = rows_of(head)
    assert (rows["000"], rows["003"], len(rows)) == ("food", "food", 148)


def test_a_table_to_fill_in_says_that_it_is_utf8_and_predictions_stay_plain(fitted, tmp_path):
    for verb, start in [("review", b"\xef\xbb\xbf"), ("predict", b"id,text,")]:
        assert run(verb, fitted / "head", fitted / "train.csv", "--out", tmp_path / "a.csv") == 0
        assert (tmp_path / "a.csv").read_bytes().startswith(start)


def test_a_workbook_goes_round_with_its_ids_and_texts(fitted, head, tmp_path):
    out = tmp_path / "todo.xlsx"
    assert run("audit", head, "--out", out) == 0
    book = openpyxl.load_workbook(out)
    book.active.cell(2, book.active.max_column, "food")
    book.save(out)
    assert run("update", head, out) == 0
    assert rows_of(head)["000"] == "food"
    texts = [FORMULA, "{=moon}", "#N/A", "007", "café\x0bmoon _x000A_", "<r>star</r>"]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "odd.csv", index=False)
    assert run("predict", head, tmp_path / "odd.csv", "--out", out) == 0
    assert {cell.data_type for cell in openpyxl.load_workbook(out).active["A"]} == {"s"}
    assert Data(out, Flags(), images=False).inputs() == texts


def test_an_id_that_a_spreadsheet_changed_changes_nothing(head, tmp_path, capsys):
    out, before = tmp_path / "suspects.csv", rows_of(head)
    assert run("audit", head, "--out", out) == 0
    pd.read_csv(out).assign(label="food").to_csv(out, index=False)  # 000 becomes 0
    assert run("update", head, out) != 0
    assert "No remembered row has the id" in capsys.readouterr().err
    assert rows_of(head) == before


def test_predict_explains(fitted, head, capsys):
    capsys.readouterr()
    assert run("predict", head, fitted / "train.csv", "--explain") == 0
    row = json.loads(capsys.readouterr().out.splitlines()[5])
    assert row["neighbours"].startswith("005: money (1.00); ")
    assert row["reason"] == natpn.load(head).explain(row["text"])[0].reason


def test_a_folder_of_pictures_goes_round(tmp_path):
    save_for_hf(vision_model(), tmp_path / "model", safe_serialization=True)
    for row, (picture, label) in enumerate(zip(*pictures(90), strict=True)):
        folder = tmp_path / ("traffic" if label == "blue" else "train") / label
        folder.mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{row}.png")
    head, todo = tmp_path / "head", tmp_path / "sheets" / "todo.csv"
    assert run("fit", tmp_path / "model", tmp_path / "train", "--out", head) == 0
    assert run("review", head, tmp_path / "traffic", "--out", todo, "--rows", 12) == 0
    sheet = read(todo)
    assert len(sheet) == 12
    sheet.assign(label=sheet["input_label"]).to_csv(todo, index=False)
    assert run("update", head, todo) == 0
    assert set(natpn.load(head).classes) == set(COLOURS)
