"""Why an input got its decision, in numbers and in words."""

from typing import Any

import torch
from torch import Tensor

from natpn_head.basics.text_table import format_value
from natpn_head.data.ids import unpacked
from natpn_head.data.rows import STATISTICS, statistics_of
from natpn_head.fitting.gathering.sample import Sample
from natpn_head.layouts.base import plain_locations
from natpn_head.network import ShiftSignal
from natpn_head.review.junk import is_like_a_stray
from natpn_head.review.results import Explanation, Explanations, Neighbour
from natpn_head.review.space import Space, nearest
from natpn_head.review.traffic import Traffic, plain_values

SHIFTS = {
    "input": "Its form, such as length, colour or loudness, is unusual",
    "early layer": "Its texture or style, as the first layers see it, is unusual",
    "detail": "Its sharpness or fine detail is unusual",
    "tone": "Its brightness, contrast or tint is unusual",
    "grain": "Its grain is unusual, as after noise, stripes or compression",
}


def explanations(
    traffic: Traffic, sample: Sample | None, shift: ShiftSignal | None, k: int, known: str
) -> Explanations:
    """Each item's decision, with its reason, its signals and its `k` nearest training rows."""
    p, rows = traffic.prediction, range(len(traffic))
    signals = {name: values.tolist() for name, values in _signals(traffic, shift).items()}
    neighbours: list[list[Neighbour]] = [[] for _ in rows]
    like_strays = [False for _ in rows]
    if sample is not None:
        neighbours = _neighbours(traffic, sample, k) if k else neighbours
        like_strays = is_like_a_stray(sample, traffic.latent).tolist()
    values, readable, found = traffic.values, traffic.readable, []
    places = list(zip(traffic.scores.owners.tolist(), traffic.locations, strict=True))
    for row in rows:
        own = {name: column[row] for name, column in signals.items()}
        reason = "Its features are NaN or infinite."
        if readable[row]:
            reason = _reason(traffic, row, own, like_strays[row], known)
        answer = (values[row], p.decision[row], reason)
        found.append(Explanation(*answer, own, neighbours[row], *places[row]))
    return Explanations(found)


@torch.no_grad()
def _signals(traffic: Traffic, shift: ShiftSignal | None) -> dict[str, Tensor]:
    """For each named signal, the share of held-out rows that score as low as each item."""
    p = traffic.prediction
    signals, calibration = {"evidence": p.familiarity}, traffic.calibration
    reference = calibration.reference_signals().blocks if calibration.signal_widths else {}
    if shift is not None and all(name in reference for name in shift.names):
        own = shift.terms(statistics_of(traffic.scores))
        for name, usual, terms in zip(shift.names, shift.terms(reference).T, own.T, strict=True):
            signals[name] = _share_as_low(usual, terms.nan_to_num(-torch.inf))
    if p.confidence is not None and calibration.outcomes is not None:
        signals["confidence"] = _share_as_low(calibration.outcomes[:, 0], p.confidence)
    return signals


def _share_as_low(usual: Tensor, values: Tensor) -> Tensor:
    below = torch.searchsorted(usual.sort().values.contiguous(), values.contiguous(), right=True)
    return (1 + below) / (len(usual) + 1)


def _neighbours(traffic: Traffic, sample: Sample, k: int) -> list[list[Neighbour]]:
    """The `k` nearest training rows of each item; none for one that is unreadable."""
    space, table = Space.of(sample), sample.table
    distances, places = nearest(space.points(traffic.latent), space.known, k)
    found = places.flatten()
    labels = plain_values(traffic.labels, table.targets[found])
    labels = [x if known else None for x, known in zip(labels, table.labelled[found], strict=True)]
    similarities = space.similarity(distances).flatten().tolist()
    own = None if table.locations is None else table.locations[found]
    locations = plain_locations(own, len(found))
    flat = list(map(Neighbour, unpacked(table.row_ids()[found]), labels, similarities, locations))
    k = places.shape[1]
    return [flat[k * row : k * (row + 1)] if ok else [] for row, ok in enumerate(traffic.readable)]


def _reason(
    traffic: Traffic, row: int, signals: dict[str, float], is_like_stray: bool, known: str
) -> str:
    """The sentence that explains one item's decision. `known` says what the head has learnt from."""
    p = traffic.prediction
    if p.decision[row] == "unfamiliar":
        what = "It is like a known stray" if is_like_stray else f"It is unlike {known}"
        if not is_like_stray and (spot := _worst_spot(traffic.take([row]))):
            what = (
                f"The part at x = {spot[0]}, y = {spot[1]} is unlike any in the training pictures"
            )
        return f"{what}: {_few(signals['evidence'])} have so little evidence."
    if p.decision[row] == "shifted":
        if not (names := [name for name in signals if name in STATISTICS]):
            return "Its content is familiar, but its form, texture or style is unusual."
        name = min(names, key=lambda name: signals[name])
        return f"{SHIFTS.get(name, 'Its form is unusual')}: {_few(signals[name])} are so far out."
    if p.confidence is None:
        return f"It is like {known}."
    if p.decision[row] == "accept":
        return f"It is like {known}, and the head is {p.confidence[row]:.0%} sure."
    if p.probs is None:
        return f"It is familiar, but its answer is only {p.confidence[row]:.0%} likely to be right."
    probs = p.probs[row]

    def chance(index: Any) -> str:
        return f"{format_value(traffic.labels.classes[index])} ({probs[index]:.0%})"

    if not traffic.family.strata:
        return f"It is familiar, but may or may not be {chance((probs - 0.5).abs().argmin())}."
    return f"It is familiar, but lies between {' and '.join(map(chance, probs.topk(2).indices))}."


def _worst_spot(one: Traffic) -> tuple[int, int] | None:
    """The (x, y) pixel where a picture's anomaly map peaks; None if the peak is as in good pictures."""
    cells = one.scores.patch_map
    if cells is None or cells.max() <= 1 or (maps := one.prediction.anomaly_map) is None:
        return None
    y, x = divmod(int(maps[0].argmax()), maps[0].shape[1])
    return x, y


def _few(share: float) -> str:
    """A share of familiar inputs, in words."""
    return f"{'under 0.1%' if share < 1e-3 else f'at most {share:.1%}'} of familiar inputs"
