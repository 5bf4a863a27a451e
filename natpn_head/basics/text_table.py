"""Values as users see them: in small tables for the terminal, and in JSON."""

import math
from collections.abc import Sequence
from typing import Any

MAX_CELL = 40


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[Any]], most: int | None = MAX_CELL
) -> str:
    """Aligned columns, whose cells are cut to `most` characters."""
    lines = [
        list(header),
        *([_shortened(format_value(value), most) for value in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value[:MAX_CELL]))}]"
    if isinstance(value, dict):
        shown = {
            name: repr(x) if isinstance(x, str) else format_value(x) for name, x in value.items()
        }
        return "{" + ", ".join(f"{name!r}: {text}" for name, text in shown.items()) + "}"
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or 1e-3 <= abs(value) < 1e9 else f"{value:.3g}"
    return str(value)


def _shortened(text: str, most: int | None) -> str:
    """A cell's text on one line, so that a line break in it cannot break the table."""
    text = " ".join(text.split())
    return text if most is None or len(text) <= most else f"{text[: most - 1]}…"


def json_ready(value: Any) -> Any:
    """The value in the types that strict JSON has: NaN and the infinities become None."""
    if isinstance(value, dict):
        return {str(name): json_ready(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_ready, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return f"({len(value)} bytes)"
    return value if value is None or isinstance(value, str | int) else str(value)
