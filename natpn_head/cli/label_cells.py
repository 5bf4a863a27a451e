"""From the cells of a label column to labels. In a CSV file every cell is text."""

import ast
import json
import re
import unicodedata
from collections import defaultdict
from typing import Any

from natpn_head.families import families_for
from natpn_head.labels import LabelSets
from natpn_head.notices import listed, warn

Cell = tuple[str, Any]  # (place, value)

INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
# Reads as a thousand and more, or as one and a bit.
AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
NUMBER = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
# Quotes count only around a whole label, so that "women's" and "men's" stay two.
QUOTED = re.compile(
    r"""(?<![^\s,;|])(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(?![^\s,;|])""", re.DOTALL
)
BRACKETED = re.compile(
    r"""\[(.*)\]|\{(.*)\}|(?:c|list)?\(([^()]*|\s*["'].*)\)|(?:set\(\)|character\(0\))()""",
    re.DOTALL,
)


def parse_labels(cells: list[Cell], task: str, known: list[Any], decimal: str | None) -> list[Any]:
    """`known` are a head's classes so far; cells that spell one of them become it."""
    kind = families_for(task)[0].labels
    if issubclass(kind, LabelSets):
        lists = [[(place, label) for label in _split(value)] for place, value in cells]
        flat = iter(_classes([cell for row in lists for cell in row], known))
        return [[next(flat) for _ in row] for row in lists]
    for place, value in cells:
        if value is None or value != value or (isinstance(value, str) and not value.strip()):
            raise ValueError(f"{place} has no label. Label that row or remove it.")
    labels = _classes(cells, known) if kind.has_classes else _numbers(cells, decimal)
    try:
        kind().learn(labels)
    except ValueError as error:  # name the line, not the row's index
        raise ValueError(
            re.sub(r"\brow (\d+)", lambda m: cells[int(m[1])][0], str(error), count=1)
        ) from error
    return labels


def _split(value: Any) -> list[Any]:
    """A list as JSON, Python, NumPy, R or PostgreSQL writes it, or labels with a separator."""
    if not isinstance(value, str):
        return (
            value if isinstance(value, list) else [] if value is None or value != value else [value]
        )
    text = value.strip()
    bracketed = BRACKETED.fullmatch(text)
    inner = next(part for part in bracketed.groups() if part is not None) if bracketed else text
    bare = QUOTED.sub("", inner)
    spaced = bracketed and (bare != inner or re.fullmatch(r"[-\d.\s]*", inner))
    separator = ";|" if re.search("[;|]", bare) else "," if "," in bare or not spaced else r"\s"
    items = re.findall(rf"\s*({QUOTED.pattern}|[^{separator}]+)", inner)
    return [label for item in items if (label := _unquoted(item.strip()).strip())]


def _unquoted(item: str) -> str:
    if not QUOTED.fullmatch(item):
        return item
    try:
        return str(json.loads(item) if item[0] == '"' else ast.literal_eval(item))
    except (ValueError, SyntaxError):  # a backslash that escapes nothing
        return item[1:-1]


def _spelling(value: Any) -> str:
    """So that 3, 3.0, "3" and " 3.0 " are one label."""
    text = unicodedata.normalize("NFC", str(value)).strip()
    whole = re.fullmatch(rf"({INTEGER.pattern})[.,]0{{1,2}}", text)
    return whole[1] if whole else text


def _classes(cells: list[Cell], known: list[Any]) -> list[Any]:
    for place, value in cells:
        if isinstance(value, list | dict):
            raise ValueError(f"{place} has several labels; use --task multilabel.")
    spellings = [_spelling(value) for _, value in cells]
    distinct = set(spellings)
    meanings: dict[str, Any] = {spelling: spelling for spelling in distinct}
    if not any(isinstance(label, str) for label in known):
        if all(INTEGER.fullmatch(spelling) for spelling in distinct):
            meanings = {spelling: int(spelling) for spelling in distinct}
        elif {spelling.lower() for spelling in distinct} <= {"true", "false"}:
            meanings = {spelling: spelling.lower() == "true" for spelling in distinct}
        elif len(distinct) > max(10, len(cells) / 10) and all(
            re.fullmatch(r"-?\d+([.,]\d+)?", s) for s in distinct
        ):
            raise ValueError(
                "The labels look like real numbers, not classes; use --task regression."
            )
    meanings |= {_spelling(label): label for label in known}
    alike = defaultdict(list)
    for label in sorted({label for label in meanings.values() if isinstance(label, str)}):
        alike[unicodedata.normalize("NFKC", label).casefold().rstrip(".")].append(label)
    if clashes := [labels for labels in alike.values() if len(labels) > 1]:
        warn(f"These labels look alike, but are separate classes: {listed(clashes, 3)}.")
    return [meanings[spelling] for spelling in spellings]


def _numbers(cells: list[Cell], decimal: str | None) -> list[Any]:
    texts = {
        index: " ".join(value.replace("−", "-").replace("’", "'").split())
        for index, (_, value) in enumerate(cells)
        if isinstance(value, str)
    }
    mark = decimal or _decimal_mark(texts, cells)
    numbers = [value for _, value in cells]
    for index, text in texts.items():
        try:
            if text.startswith("["):
                numbers[index] = json.loads(text)
            elif NUMBER[mark].fullmatch(text):
                numbers[index] = float(re.sub(rf"[^\deE+{mark}-]", "", text).replace(",", "."))
            else:
                raise ValueError
        except ValueError:
            raise ValueError(
                f"{cells[index][0]}: the target {text[:40]!r} is not a plain number with the decimal "
                f"mark {mark!r}. Correct it, or pass --decimal."
            ) from None
    return numbers


def _decimal_mark(texts: dict[int, str], cells: list[Cell]) -> str:
    for text in texts.values():
        marks = [mark for mark, pattern in NUMBER.items() if pattern.fullmatch(text)]
        if len(marks) == 1:
            return marks[0]
    unclear = next((index for index, text in texts.items() if AMBIGUOUS.fullmatch(text)), None)
    if unclear is not None:
        raise ValueError(
            f"{cells[unclear][0]}: {texts[unclear]!r} could have a decimal or a thousands mark, and "
            "no other target tells. Pass --decimal . or --decimal ,"
        )
    return "."
