"""From the cells of a label column to labels. In a CSV file every cell is text."""

import ast
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from natpn_head.basics.notices import listed, warn
from natpn_head.cli.cells import folded, is_blank
from natpn_head.families import families_for
from natpn_head.labels import Grades, LabelSets
from natpn_head.labels.names import Numbered

Cell = tuple[str, Any]  # (place, value)

INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
FRACTION = re.compile(r"-?\d+[.,]\d+")
# Reads as a thousand and more, or as one and a bit.
AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
NUMBER = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
PLAIN_SIGNS = {0xFF00 + i: chr(0x20 + i) for i in range(1, 95)} | {0x2212: "-", 0x2019: "'"}
# Quotes count only around a whole label, so that "women's" and "men's" stay two.
QUOTED = re.compile(
    r"""(?<![^\s,;|])(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(?![^\s,;|])""", re.DOTALL
)
BRACKETED = re.compile(
    r"""\[(.*)\]|\{(.*)\}|(?:c|list)?\(([^()]*|\s*["'].*)\)|(?:set\(\)|character\(0\))()""",
    re.DOTALL,
)
# As in [1, 0, 0], c(1, 0, 0) or array([1, 0, 0], dtype=float32).
VECTOR = re.compile(r"(?:\w+\(?)?[\[({]([^\[\](){}]*)[\])}](?:[^()]*\))?", re.DOTALL)


def parse_labels(cells: list[Cell], task: str, known: list[Any], decimal: str | None) -> list[Any]:
    """Reads a column of cells as the task's labels. A cell that spells a `known` class becomes it."""
    kind = families_for(task)[0].labels
    if issubclass(kind, LabelSets):
        lists = [[(place, label) for label in _split(value)] for place, value in cells]
        flat = iter(_classes([cell for row in lists for cell in row], known))
        return [[next(flat) for _ in row] for row in lists]
    for place, value in cells:
        if is_blank(value):
            raise ValueError(f"{place} has no label. Label that row or remove it.")
    if kind.is_vector:
        cells = [(place, _components(value)) for place, value in cells]
        decimal = decimal or _decimal_mark_of_components(cells)
    labels = _classes(cells, known) if kind.has_classes else _numbers(cells, decimal)
    if issubclass(kind, Grades):
        return _grades(cells, labels, known, decimal)
    try:
        kind().learn(labels)
    except ValueError as error:  # name the line, not the row's index
        raise ValueError(
            re.sub(r"\brow (\d+)", lambda m: cells[int(m[1])][0], str(error), count=1)
        ) from error
    return labels


def named_labels(
    cells: list[Cell], names: list[str], task: str, known: list[Any], required: bool
) -> list[Any] | None:
    """Reads a column of numbers that stand for `names`, with −1 for no label."""
    if not families_for(task)[0].labels.has_classes:
        return parse_labels([(place, None if x == -1 else x) for place, x in cells], task, [], None)
    if not required and all(value in (None, -1) for _, value in cells):
        return None

    def name(number: Any) -> Any:
        if isinstance(number, list):
            return [name(inner) for inner in number]
        return names[number] if number is not None and 0 <= number < len(names) else None

    named = parse_labels([(place, name(value)) for place, value in cells], task, names, None)
    # A kept classifier, or a head whose classes are numbers, may know other names or none.
    is_by_name = bool({*known} & {*names}) if known else required
    return named if is_by_name else Numbered([value for _, value in cells], names)


def label_columns(column: str, present: Iterable[str]) -> list[str]:
    """The columns that --label-column names: several with commas, unless that is one's own name."""
    names = [name.strip() for name in column.split(",")]
    return [column] if folded(column) in map(folded, present) or not all(names) else names


def _split(value: Any) -> list[Any]:
    """Splits a cell into labels. It may be a list as JSON, Python, NumPy, R or PostgreSQL writes it."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [] if is_blank(value) else [value]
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
    return unicodedata.normalize("NFC", str(value)).strip()


def _whole(spelling: str) -> str:
    """3 for 3.0, as a column of integers is saved once it has had a gap."""
    whole = re.fullmatch(rf"({INTEGER.pattern})[.,]0{{1,2}}", spelling)
    return whole[1] if whole else spelling


def _classes(cells: list[Cell], known: list[Any]) -> list[Any]:
    for place, value in cells:
        if isinstance(value, list | dict):
            raise ValueError(f"{place} has several labels; use --task multilabel.")
        if is_blank(value):
            raise ValueError(f"{place} has an empty label in its list. Remove it.")
    spellings = [_spelling(value) for _, value in cells]
    distinct, own = set(spellings), {_spelling(label): label for label in known}
    # Beside 250.01, both 250 and 250.0 are codes of their own.
    are_codes = any(FRACTION.fullmatch(_whole(spelling)) for spelling in distinct | own.keys())
    plain = {spelling: spelling if are_codes else _whole(spelling) for spelling in distinct}
    meanings: dict[str, Any] = dict(plain)
    if not any(isinstance(label, str) for label in known):
        if all(INTEGER.fullmatch(spelling) for spelling in plain.values()):
            meanings = {typed: int(spelling) for typed, spelling in plain.items()}
        elif {spelling.lower() for spelling in distinct} <= {"true", "false"}:
            meanings = {spelling: spelling.lower() == "true" for spelling in distinct}
        elif are_codes and all(FRACTION.fullmatch(s) or INTEGER.fullmatch(s) for s in distinct):
            _check_not_measurements(len(distinct), len(cells))
    own = {_whole(spelling): label for spelling, label in own.items() if not are_codes} | own
    meanings = {typed: own.get(typed, own.get(plain[typed], x)) for typed, x in meanings.items()}
    alike = defaultdict(list)
    for label in sorted({x for x in (*meanings.values(), *known) if isinstance(x, str)}):
        alike[unicodedata.normalize("NFKC", label).casefold().rstrip(".")].append(label)
    if clashes := [labels for labels in alike.values() if len(labels) > 1]:
        warn(f"These labels look alike, but are separate classes: {listed(clashes, 3)}.")
    return [meanings[spelling] for spelling in spellings]


def _grades(
    cells: list[Cell], labels: list[Any], known: list[Any], decimal: str | None
) -> list[Any]:
    """Words in the `known` order's spelling, or else numbers, which may be such as 3.5."""
    if any(isinstance(label, str) for label in known):
        spellings = {folded(str(label)): label for label in known}
        return [x if x in known else spellings.get(folded(str(x)), x) for x in labels]
    if not all(FRACTION.fullmatch(str(x)) or INTEGER.fullmatch(str(x)) for x in labels):
        return labels
    return [int(x) if x % 1 == 0 else x for x in _numbers(cells, decimal)]


def _check_not_measurements(distinct: int, rows: int) -> None:
    """Codes repeat, and measurements seldom do."""
    if distinct > max(10, rows / 2):
        raise ValueError("The labels look like real numbers, not classes; use --task regression.")
    if distinct > 10:
        warn(f"The labels are read as {distinct} codes. For real numbers, use --task regression.")


def _numbers(cells: list[Cell], decimal: str | None) -> list[Any]:
    """A cell may be a list, as from several columns; all share one decimal mark."""
    mark = decimal or decimal_mark(cells)
    return [parse_number(place, value, mark) for place, value in cells]


def _components(value: Any) -> Any:
    """The numbers of a vector's cell, in brackets or not, with any usual separator."""
    if not isinstance(value, str):
        return value
    text = _typed_plainly(value)
    if text.startswith("["):
        with suppress(ValueError):  # as our own tables write it, whatever the decimal mark
            return json.loads(text)
    inner = (wrapped[1] if (wrapped := VECTOR.fullmatch(text)) else text).strip()
    # Beside any other separator, a comma within a number is its decimal mark.
    separator = next((x for x in (r"[;|]", r",\s", r"\s+") if re.search(x, inner)), ",")
    if separator == r",\s" and "." in inner:
        separator = ","
    return re.split(separator, inner)


def _decimal_mark_of_components(cells: list[Cell]) -> str:
    """A unit vector has no thousands, so 1.000 is one."""
    parts = (x for _, value in cells if isinstance(value, list) for x in value)
    return "," if any(isinstance(x, str) and "," in x for x in parts) else "."


def parse_number(place: str, value: Any, mark: str) -> Any:
    """The number in a cell, or the numbers in a list of cells. `mark` is the decimal mark."""
    if isinstance(value, list):
        return [parse_number(place, inner, mark) for inner in value]
    if is_blank(value):
        raise ValueError(f"{place} lacks one of its numbers. Fill it in.")
    if not isinstance(value, str):
        return float(value) if isinstance(value, float) else value
    text = _typed_plainly(value)
    with suppress(ValueError):
        if text.startswith("["):
            return json.loads(text)
        if NUMBER[mark].fullmatch(text):
            return float(re.sub(rf"[^\deE+{mark}-]", "", text).replace(",", "."))
    raise ValueError(
        f"{place}: {text[:40]!r} is not a plain number with the decimal mark {mark!r}. Correct it, "
        "or pass --decimal."
    )


def _typed_plainly(number: str) -> str:
    """Without odd spaces, typographic signs, or the full-width digits of an East Asian keyboard."""
    return " ".join(number.translate(PLAIN_SIGNS).split())


def decimal_mark(cells: Iterable[Cell]) -> str:
    """The decimal mark of the first number that can be read in only one way."""
    unclear = None
    for place, value in cells:
        parts = value if isinstance(value, list) else [value]
        for text in (_typed_plainly(part) for part in parts if isinstance(part, str)):
            if len(marks := [x for x, pattern in NUMBER.items() if pattern.fullmatch(text)]) == 1:
                return marks[0]
            unclear = unclear or (AMBIGUOUS.fullmatch(text) and f"{place}: {text!r}")
    if unclear:
        raise ValueError(
            f"{unclear} could have a decimal or a thousands mark, and no other number tells. Pass "
            "--decimal . or --decimal ,"
        )
    return "."
