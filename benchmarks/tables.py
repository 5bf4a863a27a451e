"""Prints a benchmark's table, and puts it between its markers in the docs."""

import argparse
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"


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
    for page in DOCS.glob("*.md") if write else ():
        if marked.search(before := page.read_text("utf-8")):
            page.write_text(marked.sub(lambda _: f"{text}\n", before, count=1), "utf-8")
