"""How much each term counts in the evidence. benchmarks/weights.py fits these on training splits."""

import math

SHARES = {
    "few classes": {"closeness": 0.32, "alarm": 0.42, "cosine": 0.0, "vote": 0.23, "subspace": 0.0},
    "many classes": {
        "closeness": 0.0,
        "alarm": 0.24,
        "cosine": 0.15,
        "vote": 0.35,
        "subspace": 0.23,
    },
    "no classes": {"closeness": 0.36, "alarm": 0.41, "cosine": 0.14, "logits": 0.09},
    "table": {
        "latent": 0.2,
        "closeness": 0.44,
        "alarm": 0.0,
        "cosine": 0.4,
        "vote": 0.16,
        "subspace": 0.4,
    },
    "table, no classes": {"latent": 0.3, "closeness": 0.7, "alarm": 0.0, "cosine": 0.0},
}
MANY_FROM = 50


def blend_of(classes: int, is_embedding: bool) -> dict[str, float]:
    """How much of each set of `SHARES` applies. `classes` is 0 where there are no votes."""
    if not is_embedding:
        return {"table" if classes else "table, no classes": 1.0}
    if not classes:
        return {"no classes": 1.0}
    many = min(math.log(classes / 2, MANY_FROM / 2), 1.0)
    return {"few classes": 1 - many, "many classes": many}


def shares_of(classes: int, is_embedding: bool) -> dict[str, float]:
    blend = blend_of(classes, is_embedding).items()
    names = SHARES[next(iter(blend))[0]]
    return {name: sum(part * SHARES[kind][name] for kind, part in blend) for name in names}
