"""Prints a benchmark's table, and puts it between its markers in the docs."""

import argparse
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *DOCS.glob("*.md")]


def arguments(
    description: str | None,
    parts: Iterable[str] = (),
    data: bool = True,
    default: Sequence[str] = (),
) -> Any:
    """The data folder, which `parts` of a script to run, and whether to write the docs."""
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument(
            "data", type=Path, help="the folder of data sets; see docs/benchmarks.md"
        )
    if choices := list(parts):
        parser.add_argument("--only", nargs="+", choices=choices, default=default or choices)
    parser.add_argument("--write", action="store_true", help="replace the table in the docs")
    warnings.simplefilter("ignore")
    return parser.parse_args()


def markdown(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(name: str, text: str, write: bool) -> None:
    print(f"<!-- {name} -->\n{text}\n<!-- end -->", flush=True)
    marked = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    pages = [page for page in PAGES if write and marked.search(page.read_text("utf-8"))]
    for page in pages:
        page.write_text(marked.sub(lambda _: f"{text}\n", page.read_text("utf-8"), 1), "utf-8")
    if write and not pages:
        print(f"No page has the marker <!-- {name} -->, so nothing was written.", file=sys.stderr)
