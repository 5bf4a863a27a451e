"""Every Python and `natpn` code block of the docs runs, on a real model."""

import itertools
import random
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from natpn_head.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WISHES = {
    "balance": ["see my balance", "check the balance", "know my account balance"],
    "card": ["block my card", "replace a lost card", "freeze a stolen card"],
    "fee": ["dispute this fee", "ask about a charge", "get the fee back"],
    "travel": ["book a flight", "find a plane ticket", "fly to Lima"],
}


def readers_data():
    """What the pages take the reader to have."""
    words = itertools.product(
        ["I want to", "Help me", "Can I", "I must", "Let me"],
        ["", "now", "today", "please", "again"],
    )
    rows = [
        (f"{a} {wish} {b}".strip(), label)
        for a, b in words
        for label in WISHES
        for wish in WISHES[label]
    ]
    random.Random(0).shuffle(rows)
    old = [row for row in rows if row[1] != "travel"]
    parts = {
        "": old[:90],
        "fresh_": old[90:190],
        "test_": old[190:],
        "new_": [r for r in rows if r not in old][:30],
    }
    return {
        prefix + name: [row[column] for row in part]
        for prefix, part in parts.items()
        for column, name in enumerate(["texts", "labels"])
    }


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if re.search("```(python|sh\nnatpn)", p.read_text())],
    ids=lambda p: p.name,
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = readers_data()
    for file, prefix in {"train": "", "more": "new_", "fresh": "fresh_", "test": "test_"}.items():
        pd.DataFrame({"text": names[f"{prefix}texts"], "label": names[f"{prefix}labels"]}).to_csv(
            f"{file}.csv"
        )
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(block, names)
        for command in re.findall(r"^natpn (.*)", block, re.MULTILINE):
            with pytest.raises(SystemExit) as stop:
                main(shlex.split(command))
            assert not stop.value.code, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_tables_are_filled(page):
    text = page.read_text()
    assert "-->\n<!-- end" not in text
    for file, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", text):
        target = page.parent / file
        assert target.exists()
        if anchor:
            assert re.search(f"^#+ {anchor.replace('-', ' ')}$", target.read_text(), re.I | re.M), (
                anchor
            )
