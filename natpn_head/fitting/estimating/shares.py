"""How much each term counts in the evidence. benchmarks/weights.py fits these on training splits."""

import math

TERM_NAMES = ("closeness", "alarm", "cosine", "vote", "subspace", "logits")
SHARES = {
    "few classes": (0.31, 0.37, 0.02, 0.29, 0.00, 0.00),
    "many classes": (0.00, 0.10, 0.15, 0.18, 0.20, 0.00),
    "no classes": (0.23, 0.25, 0.09, 0.00, 0.00, 0.43),
    "narrow table": (0.35, 0.27, 0.05, 0.13, 0.20, 0.00),
    "wide table": (0.23, 0.01, 0.29, 0.10, 0.00, 0.00),
    "narrow table, no classes": (0.51, 0.49, 0.00, 0.00, 0.00, 0.00),
    "wide table, no classes": (0.30, 0.00, 0.25, 0.00, 0.00, 0.00),
}
MANY_FROM, NARROW_TO, WIDE_FROM = 50, 4, 48


def blend_of(classes: int, is_embedding: bool, width: int) -> dict[str, float]:
    """How much of each set of `SHARES` applies. `classes` is 0 where there are no votes."""
    if not is_embedding:
        wide, kind = _between(width, NARROW_TO, WIDE_FROM), "" if classes else ", no classes"
        return {f"narrow table{kind}": 1 - wide, f"wide table{kind}": wide}
    if not classes:
        return {"no classes": 1.0}
    many = _between(classes, 2, MANY_FROM)
    return {"few classes": 1 - many, "many classes": many}


def shares_of(classes: int, is_embedding: bool, width: int) -> dict[str, float]:
    """Each term's weight in the evidence, for this many classes and this kind of latent."""
    blend = blend_of(classes, is_embedding, width).items()
    return {
        name: sum(part * SHARES[kind][i] for kind, part in blend)
        for i, name in enumerate(TERM_NAMES)
    }


def _between(value: float, low: float, high: float) -> float:
    """Where `value` lies from `low` (0) to `high` (1), on a log scale."""
    return min(max(math.log(value / low, high / low), 0.0), 1.0)
