"""Files as people save them give the clean file's rows."""

import json

import pandas as pd
import pytest
from samples import pictures

from natpn_head.cli.data import Data
from natpn_head.cli.layout import Layout

pytestmark = pytest.mark.filterwarnings("ignore:.*not UTF-8")
TEXTS = ["Un café, s’il vous plaît; merci", 'She said "no"\nand left', "NA", "It costs 5 €"]
LABELS = ["None", "b", "NA", "b"]
TABLE = pd.DataFrame({"id": range(4), "Text": TEXTS, "LABEL": LABELS})


def read(tmp_path, contents, name="data.csv", task="classification", known=(), **flags):
    (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return Data(tmp_path / name, Layout(**flags), images=False).labelled(
        task, list(known), required=True
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_separators_and_line_ends(encoding, separator, ending, tmp_path):
    text = TABLE.to_csv(index=False, sep=separator).replace("\n", ending)
    assert read(tmp_path, text.encode(encoding)) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    "contents",
    [
        "Exported on 1 May, by the help desk\n\ntext,label\none,a\ntwo,b\n",
        "Text\nsep=;\ntext;label\none;a\ntwo;b",
        "text,label,,\n\none,a,,\n,,,\n  \ntwo,b,,\n\n",
        ' text , label\none,  a \n"two", "b"\n',
        "text,label\none,a\ntext,label\ntwo,b\n",
    ],
)
def test_titles_blank_rows_and_spaces(contents, tmp_path):
    assert read(tmp_path, contents) == (["one", "two"], ["a", "b"])


def test_other_formats(tmp_path):
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in TABLE.to_dict("records"))
    assert read(tmp_path, lines.encode("utf-16"), "data.JSONL") == (TEXTS, LABELS)
    assert read(tmp_path, TABLE.to_json(orient="records", indent=1), "data.json") == (TEXTS, LABELS)
    assert read(tmp_path, TABLE.to_parquet(), "data.parquet") == (TEXTS, LABELS)
    assert read(tmp_path, 'text\tlabel\n"So" he said\ta\n', "data.tsv") == (['"So" he said'], ["a"])
    assert read(tmp_path, "q,kind\none,a\n", text_column="Q", label_column="kind") == (
        ["one"],
        ["a"],
    )
    russian = (
        "text,label\nПривет, как у тебя дела сегодня?;a\n".replace(",l", ";l")
        + "Мне нужна новая банковская карта;b\n"
    )
    assert read(tmp_path, russian.encode("cp1251"))[0][1] == "Мне нужна новая банковская карта"


@pytest.mark.parametrize(
    ("cells", "task", "known", "expected"),
    [
        (["1", "20.0"], "classification", [], [1, 20]),
        (["1", "20"], "classification", ["1", "x"], ["1", "20"]),
        (["007", "7"], "classification", [], ["007", "7"]),
        (["TRUE", "false"], "classification", [], [True, False]),
        (["a|b", "", "['c', 'a']"], "multilabel", [], [["a", "b"], [], ["c", "a"]]),
        (["1,5", "1.234,5", "1,234", "−2"], "regression", [], [1.5, 1234.5, 1.234, -2]),
        (["0.5", "1,234", "1e-3"], "regression", [], [0.5, 1234, 0.001]),
    ],
)
def test_labels_mean_what_they_say(cells, task, known, expected, tmp_path):
    labels = read(
        tmp_path, "text;label\n" + "".join(f"x;{cell}\n" for cell in cells), task=task, known=known
    )[1]
    assert labels == expected
    assert task == "regression" or list(map(type, labels)) == list(map(type, expected))


@pytest.mark.parametrize(
    ("contents", "task", "message"),
    [
        ("", "classification", "is empty"),
        ("text,label\n", "classification", "no rows"),
        ("sentence,label\none,a\n", "classification", "'sentence'.*--text-column"),
        ("text,kind\none,a\n", "classification", "--label-column"),
        ("text,label\none,a\nwell, two,b\n", "classification", "line 3 has 3 fields"),
        ('text,label\n"one,a\ntwo,b\n', "classification", "line 2"),
        ("text,label\none,a\ntwo,\n", "classification", "line 3 has no label"),
        ("text,label,Label\none,a,b\n", "classification", "2 columns named"),
        ("text,label\n" + "x" * 1_000_001 + ",a\n", "classification", "1,000,000"),
        ("text;label\none;1,234\ntwo;5\n", "regression", "line 2.*--decimal"),
        ("text;label\none;1,5\ntwo;2.5\n", "regression", "line 3"),
        ("text,label\none,1\ntwo,-1\n", "count", "line 3.*negative"),
    ],
    ids=lambda value: value[:30],
)
def test_an_unclear_file_names_the_cause(contents, task, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, contents, task=task)


def test_labels_that_look_alike_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"'Food', 'food', 'food\.'"):
        read(tmp_path, "text,label\na,food\nb,Food\nc,food.\n")


def test_a_folder_of_images(tmp_path):
    for name in ("cat/1.JPG", "cat/deep/2.png", "dog/3.Jpeg", ".cache/4.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pictures(1)[0][0].save(tmp_path / name)
    for litter in ("cat/.DS_Store", "cat/._1.JPG", "dog/Thumbs.db"):
        (tmp_path / litter).write_text("not a picture")
    data = Data(tmp_path, Layout(), images=True)
    assert data.labelled("classification", [], required=True)[1] == ["cat", "cat", "dog"]
    (tmp_path / "dog/cut.png").write_bytes((tmp_path / "cat/deep/2.png").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"cut\.png"):
        data.inputs()
