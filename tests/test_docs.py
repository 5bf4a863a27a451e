"""The manual's examples run on real models, and print what it shows.

With NATPN_WRITE_OUTPUTS set, the shown outputs are replaced and not checked.
"""

import os
import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from natpn_head.cli import main

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
NOTEBOOK = ROOT / "examples" / "ticket_router.ipynb"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
WRITES = bool(os.environ.get("NATPN_WRITE_OUTPUTS"))
BLOCK = re.compile(
    r"```(?P<language>python|sh)\n(?P<code>.*?)```(?:\s*```text\n(?P<shown>.*?)```)?", re.DOTALL
)
DECIMAL = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?%?)")


def assert_same_up_to_rounding(printed, shown):
    """Words and whole numbers are equal. Decimals may differ as they do between processors."""
    ours, theirs = (DECIMAL.split(" ".join(text.split())) for text in (printed, shown))
    message = f"It prints\n{printed}\nbut the page shows\n{shown}"
    assert ours[::2] == theirs[::2], message
    for pair in zip(ours[1::2], theirs[1::2], strict=True):
        found, wanted = (float(x[:-1]) / 100 if x[-1] == "%" else float(x) for x in pair)
        assert found == pytest.approx(wanted, rel=0.01, abs=0.015), message


@pytest.mark.parametrize("printed", ["fee 0.901 7 12.5%", "card 0.85 7 12.5%", "card 0.9 7 15.0%"])
def test_an_output_may_differ_only_by_rounding(printed):
    assert_same_up_to_rounding("card  0.899  7\n12.6%", "card 0.901 7 12.5%")
    with pytest.raises(AssertionError):
        assert_same_up_to_rounding(printed, "card 0.901 7 12.5%")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working folder with the tickets, where the tutorial and the command line look for them."""
    monkeypatch.chdir(tmp_path)
    for place in (".", "examples/tickets"):
        shutil.copytree(ROOT / "examples" / "tickets", place, dirs_exist_ok=True)


def run(block, names):
    if block["language"] == "python":
        exec(block["code"], names)
    for command in re.findall(r"^natpn (.*)", block["code"], re.MULTILINE):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        assert not stop.value.code, command


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name == "answers.md"))
        for page in PAGES
        if re.search("```(python|sh\nnatpn)", page.read_text("utf-8"))
    ],
    ids=lambda p: p.name,
)
@pytest.mark.usefixtures("folder")
def test_code_blocks_run_and_print_what_is_shown(page, capsys):
    names, text = {}, page.read_text("utf-8")
    run(BLOCK.search((DOCS / "tutorial.md").read_text("utf-8")), names)  # reads the tickets
    outputs = []
    for block in BLOCK.finditer(text):
        capsys.readouterr()
        run(block, {} if page == README else names)  # each of the README's stands alone
        if block["shown"] is not None:
            outputs.append((block, capsys.readouterr().out))
    for block, printed in reversed(outputs):
        if WRITES:
            text = text[: block.start("shown")] + printed + text[block.end("shown") :]
            page.write_text(text, "utf-8")
        else:
            assert_same_up_to_rounding(printed, block["shown"])


def test_the_notebook_runs_and_prints_what_is_stored(tmp_path):
    shutil.copytree(NOTEBOOK.with_name("tickets"), tmp_path / "tickets")
    stored, ran = (nbformat.read(NOTEBOOK, as_version=4) for _ in range(2))
    NotebookClient(ran, timeout=300, record_timing=False).execute(cwd=tmp_path)
    for cell, earlier in zip(ran.cells, stored.cells, strict=True):
        if cell.cell_type != "code":
            continue
        # Progress bars and warnings differ from run to run.
        cell.outputs = [x for x in cell.outputs if x.get("name") != "stderr"]
        cell.outputs = [x for x in cell.outputs if "text" in x or "image/png" in x.data]
        if not WRITES:
            assert_same_up_to_rounding(text_of(cell), text_of(earlier))
    if WRITES:
        ran.metadata = stored.metadata
        nbformat.write(ran, NOTEBOOK)


def text_of(cell):
    return "".join(output.get("text", "(a plot)\n") for output in cell.outputs)


def test_the_readme_shows_four_uses_with_their_output():
    blocks = [x for x in BLOCK.finditer(README.read_text("utf-8")) if x["language"] == "python"]
    assert [bool(block["shown"]) for block in blocks] == [True] * 4


def detection_figures(page):
    table = re.search(r"^\| Mean AUROC .*?\n(?!\|)", page.read_text("utf-8"), re.M | re.S)[0]
    header, _, *rows = (line.split("|")[1:-1] for line in table.splitlines())
    return {(row[0], *cell) for row in rows for cell in zip(header, row, strict=True)}


def test_the_readmes_figures_are_the_benchmarks():
    assert set() < detection_figures(README) <= detection_figures(DOCS / "benchmarks.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_tables_are_filled(page):
    text = page.read_text("utf-8")
    assert "-->\n<!-- end" not in text
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
