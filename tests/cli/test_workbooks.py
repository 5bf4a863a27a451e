"""Workbooks read as a spreadsheet shows them, or the message names the cause."""

import io
import re
import zipfile

import openpyxl
import pytest

from natpn_head.cli.data import Data
from natpn_head.cli.flags import Flags

ROWS = [("one", "a"), ("two", "b")]


def workbook(rows, edit=lambda xml: xml, merged=()):
    book = openpyxl.Workbook()
    for row in [("text", "label"), *rows]:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as parts:
        return zipped({name: edit(parts.read(name).decode()) for name in parts.namelist()})


def zipped(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return file.getvalue()


def strict(xml):
    usual = r"schemas.openxmlformats.org/(\w+)/2006/(main|relationships)"
    return re.sub(
        usual, lambda x: x[0] if x[1] == "package" else f"purl.oclc.org/ooxml/{x[1]}/{x[2]}", xml
    )


@pytest.fixture
def read(tmp_path):
    def rows(contents, name="a.xlsx"):
        (tmp_path / name).write_bytes(contents)
        found = Data(tmp_path / name, Flags(), False).labelled("classification", [], True)
        return list(zip(*found, strict=True))

    return rows


@pytest.mark.parametrize("edit", [strict, lambda xml: re.sub("<fill>.*?</fill>", "<fill/>", xml)])
def test_workbooks_of_other_programs(edit, read):
    assert read(workbook([("one", 1), ("two", 2)], edit)) == [("one", 1), ("two", 2)]
    with (
        pytest.warns(UserWarning, match="uncomputed formulas"),
        pytest.raises(ValueError, match="row 2"),
    ):
        read(workbook([("=B2", "a")], edit))


def test_an_open_document_spreadsheet(read):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    row = f"<table:table-row>{cell * 2}</table:table-row>"
    rows = "".join(row.format(*cells) for cells in [("text", "label"), *ROWS])
    parts = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<table:table table:name="Rows">{rows}</table:table>',
    }
    assert read(zipped(parts), "a.ods") == ROWS


def test_merged_labels_and_escapes(read):
    contents = workbook([("a_x000A_b_x000B_c", "x"), ("d", None)], merged=["B2:B3"])
    assert read(contents) == [("a\nb\vc", "x"), ("d", "x")]


@pytest.mark.parametrize("last", [("=A2", "b"), ("two", "=B2"), ("=A2", "=B2")])
def test_a_formula_without_a_value_is_refused(last, read):
    with pytest.raises(ValueError, match=r"row 3 .*FORMULA WITHOUT A STORED VALUE"):
        read(workbook([ROWS[0], last]))


def test_a_formula_gives_its_stored_value_even_an_empty_one(read):
    def computed(xml):
        xml = re.sub(r'><f>"(\w*)"</f><v ?(/>|></v>)', r' t="str"><f>"\1"</f><v>\1</v>', xml)
        return xml

    assert read(workbook([ROWS[0], ('="two"', "b"), ('=""', '=""')], computed)) == ROWS


@pytest.mark.parametrize(
    "contents",
    [
        workbook(ROWS, lambda xml: xml.partition('<row r="3"')[0]),
        workbook(ROWS).replace(b">two<", b">twa<"),
        workbook(ROWS)[:-200],
        b"<html></html>",
    ],
    ids=["cut sheet", "changed byte", "cut file", "web page"],
)
def test_damage_is_named(contents, read):
    with pytest.raises(ValueError, match=r"a\.xlsx cannot be read as a workbook"):
        read(contents)
