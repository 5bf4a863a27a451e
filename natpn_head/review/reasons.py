"""Why an input got its decision, in numbers and in words."""

from typing import Any

import torch
from torch import Tensor

from natpn_head.basics.text_table import format_value
from natpn_head.data.ids import unpacked
from natpn_head.data.rows import STATISTICS, statistics_of
from natpn_head.fitting.sample import Sample
from natpn_head.network import ShiftSignal
from natpn_head.prediction import Prediction
from natpn_head.review.junk import is_like_a_stray
from natpn_head.review.results import Explanation, Explanations, Neighbour
from natpn_head.review.space import Space, nearest
from natpn_head.review.traffic import Traffic, plain_values

SHIFTS = {
    "input": "Its form, such as length, colour or loudness, is unusual",
    "early layer": "Its texture or style, as the first layers see it, is unusual",
    "detail": "Its sharpness or fine detail is unusual",
}


def explanations(
    traffic: Traffic, sample: Sample | None, shift: ShiftSignal | None, k: int
) -> Explanations:
    p, rows = traffic.prediction, range(len(traffic))
    signals = {name: values.tolist() for name, values in _signals(traffic, shift).items()}
    neighbours: list[list[Neighbour]] = [[] for _ in rows]
    like_strays = [False for _ in rows]
    if sample is not None:
        neighbours = _neighbours(traffic, sample, k) if k else neighbours
        like_strays = is_like_a_stray(sample, traffic.latent).tolist()
    values, readable, found = plain_values(p._labels, p._scores.value), traffic.readable, []
    for row in rows:
        own = {name: column[row] for name, column in signals.items()}
        reason = "Its features are NaN or infinite."
        if readable[row]:
            reason = _reason(traffic, row, own, like_strays[row])
        found.append(Explanation(values[row], p.decision[row], reason, own, neighbours[row]))
    return Explanations(found)


@torch.no_grad()
def _signals(traffic: Traffic, shift: ShiftSignal | None) -> dict[str, Tensor]:
    p = traffic.prediction
    signals, calibration = {"evidence": p.familiarity}, p._calibration
    reference = calibration.reference_signals().blocks if calibration.signal_widths else {}
    if shift is not None and all(name in reference for name in shift.names):
        own = shift.terms(statistics_of(p._scores))
        for name, usual, terms in zip(shift.names, shift.terms(reference).T, own.T, strict=True):
            signals[name] = _share_as_low(usual, terms.nan_to_num(-torch.inf))
    if p.confidence is not None and calibration.outcomes is not None:
        signals["confidence"] = _share_as_low(calibration.outcomes[:, 0], p.confidence)
    return signals


def _share_as_low(usual: Tensor, values: Tensor) -> Tensor:
    below = torch.searchsorted(usual.sort().values.contiguous(), values.contiguous(), right=True)
    return (1 + below) / (len(usual) + 1)


def _neighbours(traffic: Traffic, sample: Sample, k: int) -> list[list[Neighbour]]:
    space, table = Space.of(sample), sample.table
    distances, places = nearest(space.points(traffic.latent), space.known, k)
    found = places.flatten()
    labels = plain_values(traffic.prediction._labels, table.targets[found])
    labels = [x if known else None for x, known in zip(labels, table.labelled[found], strict=True)]
    similarities = space.similarity(distances).flatten().tolist()
    flat = list(map(Neighbour, unpacked(table.row_ids()[found]), labels, similarities))
    k = places.shape[1]
    return [flat[k * row : k * (row + 1)] if ok else [] for row, ok in enumerate(traffic.readable)]


def _reason(traffic: Traffic, row: int, signals: dict[str, float], is_like_stray: bool) -> str:
    p = traffic.prediction
    if p.decision[row] == "unfamiliar":
        what = "It is like a known stray" if is_like_stray else "It is unlike the training rows"
        if not is_like_stray and (spot := _worst_spot(p[row])):
            what = (
                f"The part at x = {spot[0]}, y = {spot[1]} is unlike any in the training pictures"
            )
        return f"{what}: {_few(signals['evidence'])} have so little evidence."
    if p.decision[row] == "shifted":
        if not (names := [name for name in signals if name in STATISTICS]):
            return "Its content is familiar, but its form, texture or style is unusual."
        name = min(names, key=lambda name: signals[name])
        return f"{SHIFTS.get(name, 'Its form is unusual')}: {_few(signals[name])} are so far out."
    if p.probs is None or p.confidence is None:
        return "It is like the training rows."
    if p.decision[row] == "accept":
        return f"It is like the training rows, and the head is {p.confidence[row]:.0%} sure."
    probs = p.probs[row]

    def chance(index: Any) -> str:
        return f"{format_value(p._labels.classes[index])} ({probs[index]:.0%})"

    if not p._family.strata:
        return f"It is familiar, but may or may not be {chance((probs - 0.5).abs().argmin())}."
    return f"It is familiar, but lies between {' and '.join(map(chance, probs.topk(2).indices))}."


def _worst_spot(one: Prediction) -> tuple[int, int] | None:
    """In the picture's own pixels; None unless its map has a spot that good pictures seldom have."""
    cells = one._scores.patch_map
    if cells is None or cells.max() <= 1 or one.anomaly_map is None:
        return None
    y, x = divmod(int(one.anomaly_map[0].argmax()), one.anomaly_map[0].shape[1])
    return x, y


def _few(share: float) -> str:
    return f"{'under 0.1%' if share < 1e-3 else f'at most {share:.1%}'} of familiar inputs"
