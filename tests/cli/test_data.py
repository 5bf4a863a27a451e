"""Files as people save them give the clean file's rows."""

import gzip
import io
import json
from functools import partial
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest
from samples import pictures

from natpn_head.cli.data import Data
from natpn_head.cli.flags import Flags

pytestmark = pytest.mark.filterwarnings("ignore:.*(not UTF-8|left out)")
TEXTS = ["Un café, s’il vous plaît; merci", 'She said "no"\nand left', "NA", "It costs 5 €"]
LABELS = ["None", "b", "NA", "b"]
TABLE = pd.DataFrame({"id": range(4), "Text": TEXTS, "LABEL": LABELS})


def read(tmp_path, contents, name="data.csv", task="classification", known=(), **flags):
    (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return Data(tmp_path / name, Flags(**flags), images=False).labelled(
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
    data = Data(tmp_path, Flags(), images=True)
    assert data.labelled("classification", [], required=True)[1] == ["cat", "cat", "dog"]
    (tmp_path / "dog/cut.png").write_bytes((tmp_path / "cat/deep/2.png").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"cut\.png"):
        Data(tmp_path, Flags(), images=True).inputs()


def rows_of(tmp_path, contents, name="data.csv"):
    (tmp_path / name).write_text(contents)
    return [item for _, item in Data(tmp_path / name, Flags(), images=False)]


@pytest.mark.parametrize(
    "codes",
    [
        [f"{i % 30 + 1:03d}" for i in range(200)],
        [f"{250 + i % 12}.{i % 12 % 9 + 1}" for i in range(100)],
        ["250", "250.0", "250.00", "250.01", "401.9"],
        ["1.0", "1.1", "1.10", "2.0"],
    ],
)
@pytest.mark.filterwarnings("ignore:.*read as 12 codes")
def test_codes_stay_as_typed(codes, tmp_path):
    contents = "text,label\n" + "".join(f"t,{code}\n" for code in codes)
    assert read(tmp_path, contents)[1] == codes
    assert read(tmp_path, f"text,label\nt,{codes[0]}\n", known=sorted({*codes}))[1] == codes[:1]


def test_measurements_are_not_taken_for_codes(tmp_path):
    with pytest.raises(ValueError, match="--task regression"):
        read(tmp_path, "text,label\n" + "".join(f"t,{i / 7}\n" for i in range(40)))


def test_no_row_vanishes_in_silence(tmp_path):
    stray = 'text\tlabel\n"Great film\tpos\nboring\tneg\nit is 5"\tneg\nok\tpos\n'
    assert rows_of(tmp_path, stray, "data.tsv") == ['"Great film', "boring", 'it is 5"', "ok"]
    assert rows_of(tmp_path, 'text\na\n""\n\ntext\nb\n\n') == ["a", "", "", "text", "b"]
    with pytest.raises(ValueError, match="'id', 'message', 'channel'"):
        rows_of(tmp_path, "id,message,channel\n1,hi,email\n2,yo,text\n3,hey,phone\n")
    for contents, message in [
        (stray.replace("\t", ","), "line 2: a quote joins"),
        ("message,channel\nhi,email\nyo,text\nhey,phone\n", "2 row.*above the header"),
        ("text,label\na,x\n,\ntext,label\nb,y\n", "2 blank or repeated.*line 3"),
    ]:
        with pytest.warns(UserWarning, match=message):
            rows_of(tmp_path, contents)


@pytest.mark.parametrize("good", ["It’s my card — please", "un café"])
def test_one_bad_byte_does_not_garble_the_other_rows(good, tmp_path):
    with pytest.raises(ValueError, match="line 202 is not UTF-8"):
        read(tmp_path, ("text,label\n" + f"{good},a\n" * 200).encode() + b"cut \xe2\x80,a\n")


@pytest.mark.parametrize("plain_rows", [0, 100])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("I was charged £1 extra at the café", "cp1252"),
        ("Why is there a €1 fee on my statement?", "cp1252"),
        ("It’s not working and I don’t know why", "cp1252"),
        *((cell, "cp1252") for cell in ("£5", "5 €", "naïve")),
        ("Zażółć gęślą jaźń proszę o pomoc", "cp1250"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy", "cp1250"),
        ("Kartım dünden beri çalışmıyor", "cp1254"),
        *(("Моя карта не работает со вчерашнего дня", x) for x in ("cp1251", "koi8-r", "cp866")),
        ("Η κάρτα μου δεν λειτουργεί από χθες", "cp1253"),
        *(("昨日からカードが使えません", x) for x in ("cp932", "euc-jp")),
        ("我的卡从昨天开始就不能用了", "gbk"),
        *((f"我的信用卡從昨天開始就不能用了，請問{x}", "cp950") for x in ("費用", "€5", "這裏")),
        ("어제부터 카드가 작동하지 않습니다", "cp949"),
        *(("plain", x) for x in ("utf-16-le", "utf-16-be", "utf-32")),
    ],
)
def test_one_line_tells_the_code_page(text, encoding, plain_rows, tmp_path):
    table = "text,label\n" + "my card has not arrived yet,a\n" * plain_rows + f"{text},b\n"
    assert read(tmp_path, table.encode(encoding))[0][-1] == text


def test_a_missing_text_is_not_the_word_nan(tmp_path):
    with pytest.raises(ValueError, match="line 1 has no text"):
        read(tmp_path, '{"text": NaN, "label": "x"}\n', "data.jsonl")


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet", "xlsx"])
def test_gzip_and_standard_input(ending, tmp_path, monkeypatch):
    write = {
        "csv": TABLE.to_csv,
        "jsonl": partial(TABLE.to_json, orient="records", lines=True),
        "parquet": TABLE.to_parquet,
        "xlsx": TABLE.to_excel,
    }
    write[ending](tmp_path / f"plain.{ending}")
    plain = (tmp_path / f"plain.{ending}").read_bytes()
    assert read(tmp_path, gzip.compress(plain), f"data.{ending}.GZ") == (TEXTS, LABELS)
    with pytest.raises(ValueError, match=r"cut or damaged|cannot be read"):
        read(tmp_path, gzip.compress(plain)[:-30], f"data.{ending}.gz")
    for piped in (plain, gzip.compress(plain)):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        assert Data(Path("-"), Flags(), images=False).inputs() == TEXTS


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Rows")
    for row in ([], [None, "Text", "Label"], [None, "one", 1], [None, 2, 250.1], [None, "x", "b"]):
        sheet.append(row)
    sheet["C3"].number_format, sheet["C4"].number_format = "000", "0.00"
    book.save(file := io.BytesIO())
    assert read(tmp_path, file.getvalue(), "a.xlsx") == (["one", "2", "x"], ["001", "250.10", "b"])
    sheet["C5"] = "#N/A"
    book.save(file := io.BytesIO())
    with pytest.raises(ValueError, match="sheet Rows, row 5 has the error #N/A"):
        read(tmp_path, file.getvalue(), "a.xlsx")


def test_columns_of_pairs_groups_and_ids(tmp_path):
    (tmp_path / "a.csv").write_text("key,user,A,B\n007,u,one,two\n8,v,three,four\n")
    flags = {"text_column": "a", "pair_column": "b", "group_column": "user", "id_column": "key"}
    data = Data(tmp_path / "a.csv", Flags(**flags), images=False)
    assert data.inputs()[0] == {"text": "one", "text_pair": "two"}
    assert (data.ids(), data.groups()) == (["007", "8"], ["u", "v"])
    with pytest.raises(ValueError, match=r"no column 'c'.*--pair-column"):
        Data(tmp_path / "a.csv", Flags("a", pair_column="c"), images=False).inputs()


def test_a_data_sets_class_names_are_read_from_parquet(tmp_path):
    def labels(numbers, known):
        rows = datasets.Dataset.from_dict({"text": TEXTS[:3], "label": numbers})
        rows.cast_column("label", datasets.ClassLabel(names=["dog", "cat"])).to_parquet(
            file := io.BytesIO()
        )
        return read(tmp_path, file.getvalue(), "a.parquet", known=known)[1]

    assert labels([0, 1, 0], []) == labels([0, 1, 0], ["cat", "dog"]) == ["dog", "cat", "dog"]
    assert labels([0, 1, 0], [0, 1]) == [0, 1, 0]
    with pytest.raises(ValueError, match="row 3 has no label"):
        labels([0, 1, -1], [])


def test_a_folder_of_splits(tmp_path):
    for name in ("Train/cat/1.png", "Train/train/2.png", "test/dog/3.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        pictures(1)[0][0].save(tmp_path / name)

    def labels(folder, split):
        return Data(folder, Flags(), True, split).labelled("classification", [], True)[1]

    with pytest.warns(UserWarning, match="only 'Train' is read"):
        assert labels(tmp_path, "train") == labels(tmp_path / "Train", "train") == ["cat", "train"]
    assert labels(tmp_path, None) == ["cat", "train", "dog"]
    with pytest.raises(ValueError, match="Name the one to use"):
        labels(tmp_path, "validation")


@pytest.mark.parametrize("masks", ["ground_truth/cut", "Masks"])
def test_masks_beside_the_splits_are_not_inputs(masks, tmp_path):
    for name in ("train/good", "test/good", "test/masks", masks):
        (tmp_path / name).mkdir(parents=True)
        pictures(1)[0][0].save(tmp_path / name / "0.png")
    with pytest.warns(UserWarning, match="taken to hold masks"):
        found = Data(tmp_path, Flags(), images=True).inputs()
    assert [Path(path).parent.name for path in found] == ["good", "masks", "good"]


def test_unused_columns_get_one_warning(tmp_path):
    with pytest.warns(UserWarning, match="does not use") as warned:
        read(tmp_path, "key,title,text,text_pair,label,user\n1,a,b,c,d,e\n", id_column="Key")
    assert [str(x.message).rpartition(": ")[2] for x in warned] == ["'title', 'user'."]


def test_invisible_differences_between_texts_are_dropped(tmp_path):
    assert read(tmp_path, "text,label\nun\xa0cafe\u0301,a\n")[0] == ["un café"]
