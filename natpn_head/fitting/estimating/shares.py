"""How much each term counts in the evidence. benchmarks/weights.py fits these on training splits."""

import math

# fmt: off
TERM_NAMES = (
    "closeness", "alarm", "isolation", "cosine", "bearing",
    "vote", "subspace", "discriminant", "logits", "size",
)
# fmt: on
SHARES = {
    "few classes": (0.23, 0.26, 0.09, 0.04, 0.00, 0.14, 0.00, 0.00, 0.15, 0.00),
    "many classes": (0.00, 0.31, 0.00, 0.10, 0.00, 0.43, 0.17, 0.00, 0.00, 0.00),
    "no classes": (0.22, 0.30, 0.14, 0.11, 0.17, 0.00, 0.00, 0.00, 0.00, 0.06),
    "kept, few classes": (0.31, 0.58, 0.11, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00),
    "kept, more classes": (0.00, 0.48, 0.21, 0.07, 0.00, 0.24, 0.00, 0.00, 0.00, 0.00),
    "kept, most unused": (0.14, 0.39, 0.12, 0.11, 0.14, 0.09, 0.00, 0.00, 0.00, 0.00),
    "kept, no votes": (0.00, 0.47, 0.27, 0.12, 0.07, 0.00, 0.00, 0.00, 0.08, 0.00),
    "narrow table": (0.32, 0.28, 0.00, 0.00, 0.00, 0.07, 0.13, 0.00, 0.20, 0.00),
    "wide table": (0.00, 0.00, 0.02, 0.11, 0.00, 0.05, 0.00, 0.13, 0.00, 0.00),
    "narrow table, no classes": (0.51, 0.49, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00),
    "wide table, no classes": (0.10, 0.00, 0.24, 0.16, 0.00, 0.00, 0.00, 0.00, 0.00, 0.00),
}
MANY_FROM, NARROW_TO, WIDE_FROM = 50, 4, 48
# A classifier whose classes are mostly unused was made for other inputs than the user's.
MORE_FROM, MOST_UNUSED = 8, 0.5


def blend_of(
    classes: int, is_embedding: bool, width: int, in_use: float | None
) -> dict[str, float]:
    """How much of each set of `SHARES` applies.

    `classes` is 0 where there are no votes. `in_use` is the share of a kept classifier's classes
    that any row has, and None for other heads.
    """
    if not is_embedding:
        wide, kind = _between(width, NARROW_TO, WIDE_FROM), "" if classes else ", no classes"
        return {f"narrow table{kind}": 1 - wide, f"wide table{kind}": wide}
    if in_use is not None:
        if not classes or in_use < MOST_UNUSED:
            return {"kept, most unused" if classes else "kept, no votes": 1.0}
        more = _between(classes, 2, MORE_FROM)
        return {"kept, few classes": 1 - more, "kept, more classes": more}
    if not classes:
        return {"no classes": 1.0}
    many = _between(classes, 2, MANY_FROM)
    return {"few classes": 1 - many, "many classes": many}


def shares_of(
    classes: int, is_embedding: bool, width: int, in_use: float | None
) -> dict[str, float]:
    """Each term's weight in the evidence, for this many classes and this kind of latent."""
    blend = blend_of(classes, is_embedding, width, in_use).items()
    return {
        name: sum(part * SHARES[kind][i] for kind, part in blend)
        for i, name in enumerate(TERM_NAMES)
    }


def _between(value: float, low: float, high: float) -> float:
    """Where `value` lies from `low` (0) to `high` (1), on a log scale."""
    return min(max(math.log(value / low, high / low), 0.0), 1.0)
