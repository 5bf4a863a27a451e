"""The report's pictures. No user's text enters them."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from natpn_head.basics.notices import require
from natpn_head.evaluation import metrics
from natpn_head.evaluation.comparison import OURS
from natpn_head.evaluation.details import Details
from natpn_head.evaluation.findings import UNFAMILIAR

BLUE, ORANGE, GREY = "#2563a8", "#d9731a", "#8b939c"
PLOTTED_INTERVALS, MIN_MAPPED = 120, 10


def plots_of(details: Details) -> Iterator[tuple[str, str, bytes]]:
    """Yields the title, caption and SVG of each plot that applies."""
    drawings = [_reliability] if details.intervals is None else [_intervals, _coverage]
    if details.reaches is not None:
        drawings = [_reaches, _coverage]
    drawings = [*drawings, _risk_coverage] if len(details.errors) else []
    drawings += [_reliability_of_parts, _risk_coverage_of_parts] * bool(details.parts)
    drawings += [_evidence] + [_baselines] * bool(details.aurocs)
    if details.findings.latents is not None and len(details.findings.latents.points) > MIN_MAPPED:
        drawings.append(_map)
    for draw in drawings:
        figure = require("matplotlib.figure", "report").Figure((4.8, 3.3), layout="constrained")
        axes = figure.add_subplot()
        axes.spines[["top", "right"]].set_visible(False)
        title, caption = draw(axes, details)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        yield title, caption, svg.getvalue()


def _reliability(axes: Any, details: Details) -> tuple[str, str]:
    claimed, actual, counts = metrics.reliability(details.trust, 1 - details.errors, 10).T
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    axes.plot(claimed, actual, color=BLUE, linewidth=1)
    axes.scatter(claimed, actual, 12 + 150 * counts / counts.max(), color=BLUE)
    axes.set(xlabel="confidence", ylabel="share right")
    return (
        "Reliability",
        "On the dotted line, confidence means what it says. Larger dots hold more rows.",
    )


def _coverage(axes: Any, details: Details) -> tuple[str, str]:
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    axes.plot(list(details.coverage), list(details.coverage.values()), "o-", color=BLUE)
    axes.set(xlabel="level asked for", ylabel="share of targets covered")
    return (
        "Reliability of the intervals",
        "Intervals for counts are whole numbers, so they cover more than asked.",
    )


def _intervals(axes: Any, details: Details) -> tuple[str, str]:
    assert details.intervals is not None
    rising = details.intervals[details.intervals[:, 1].argsort()]
    shown = np.unique(np.linspace(0, len(rising) - 1, PLOTTED_INTERVALS).astype(int))
    target, value, low, high = rising[shown].T
    places, wraps = np.arange(len(shown)), low > high
    bars = {"color": BLUE, "alpha": 0.3, "linewidth": 2}
    axes.vlines(places, low, np.where(wraps, np.pi, high), label="90% interval", **bars)
    axes.vlines(places[wraps], -np.pi, high[wraps], **bars)
    axes.plot(places, value, color=BLUE, label="prediction")
    axes.scatter(places, target, 8, color=ORANGE, label="target", zorder=3)
    axes.set(xlabel="rows, by their prediction", xticks=[])
    axes.legend(frameon=False, fontsize="small")
    return (
        "Intervals",
        "Rows spread evenly over the predictions. About nine in ten targets should be inside.",
    )


def _reaches(axes: Any, details: Details) -> tuple[str, str]:
    assert details.reaches is not None
    order = details.reaches.argsort()
    shown = order[np.unique(np.linspace(0, len(order) - 1, PLOTTED_INTERVALS).astype(int))]
    places = np.arange(len(shown))
    axes.fill_between(places, details.reaches[shown], color=BLUE, alpha=0.3, label="90% interval")
    axes.scatter(places, details.errors[shown], 8, color=ORANGE, label="target", zorder=3)
    axes.set(xlabel="rows, by their interval", xticks=[], ylim=(0, None))
    axes.set(ylabel=f"{details.unit or 'distance'} from the prediction")
    axes.legend(frameon=False, fontsize="small")
    return (
        "Intervals",
        "Rows from the surest to the least sure. About nine in ten targets should be inside.",
    )


def _risk_coverage(axes: Any, details: Details) -> tuple[str, str]:
    risks = metrics.risks(details.trust, details.errors)
    shown = np.unique(np.linspace(len(risks) // 50, len(risks) - 1, 400).astype(int))
    axes.plot((shown + 1) / len(risks), risks[shown], color=BLUE, label="by confidence")
    if details.own_trust is not None:
        own = metrics.risks(details.own_trust, details.errors)[shown]
        axes.plot((shown + 1) / len(risks), own, color=GREY, label="by the model's own probability")
        axes.legend(frameon=False, fontsize="small")
    measure = "mean absolute error" if details.confidence is None else "error rate"
    measure += f", in {details.unit}" if details.unit else ""
    axes.set(xlabel="share of rows answered", ylabel=measure, xlim=(0, 1), ylim=(0, None))
    return "Risk against coverage", "The error that remains if only the surest rows are answered."


def _reliability_of_parts(axes: Any, details: Details) -> tuple[str, str]:
    _reliability(axes, details.parts or details)
    return "Reliability of the items", "The same for each word, entity or box."


def _risk_coverage_of_parts(axes: Any, details: Details) -> tuple[str, str]:
    _risk_coverage(axes, details.parts or details)
    return "Risk against coverage of the items", "The same for each word, entity or box."


def _evidence(axes: Any, details: Details) -> tuple[str, str]:
    groups = [("familiar", details.evidence, BLUE)]
    if details.unfamiliar_evidence is not None:
        name = "hidden classes" if details.hidden_classes else "unfamiliar"
        groups.append((name, details.unfamiliar_evidence, ORANGE))
    low, high = np.quantile(details.evidence, [0.01, 1.0])
    start = min(np.quantile(values, 0.01) for _, values, _ in groups)
    edges = np.linspace(max(start, low - 2 * (high - low)) - 0.5, high + 0.5, 45)
    for name, values, colour in groups:
        shares = np.full(len(values), 1 / len(values))
        inside = values.clip(edges[0], edges[-1])
        axes.hist(inside, edges, weights=shares, color=colour, alpha=0.6, label=name)
    if not details.hidden_classes and details.evidence_floor > edges[0]:
        axes.axvline(details.evidence_floor, color="black", linewidth=1, label="threshold")
    axes.set(xlabel="log evidence", ylabel="share of rows")
    axes.legend(frameon=False, fontsize="small")
    return (
        "Evidence",
        "Unfamiliar inputs should lie to the left. The outer bars hold all that lies beyond.",
    )


def _map(axes: Any, details: Details) -> tuple[str, str]:
    from sklearn.manifold import TSNE

    latents = details.findings.latents
    assert latents is not None
    perplexity = min(30, len(latents.points) / 4)
    # Started at random, as constant features have no principal axes.
    embedding = TSNE(perplexity=perplexity, max_iter=500, init="random", random_state=0)
    places, is_known = embedding.fit_transform(latents.points), latents.classes != UNFAMILIAR
    shades = require("matplotlib", "report").colormaps["tab20"].colors
    shades = np.array(shades[::2] + shades[1::2])[latents.classes[is_known] % len(shades)]
    axes.scatter(*places[is_known].T, 9, shades, linewidths=0)
    axes.scatter(*places[~is_known].T, 9, "black", marker="x", linewidths=0.5)
    box = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "alpha": 0.85, "linewidth": 0.5}
    for group in np.unique(latents.groups[latents.groups >= 0]):
        members = places[latents.groups == group]
        centre = members[np.abs(members - np.median(members, 0)).sum(1).argmin()]
        axes.text(*centre, str(group), ha="center", va="center", fontsize=7, bbox=box)
    axes.set_axis_off()
    return (
        "Map of the latents",
        "Near dots are alike; long distances mean little. Colours are any true classes, crosses are "
        "unfamiliar inputs, and numbers are the new groups below.",
    )


def _baselines(axes: Any, details: Details) -> tuple[str, str]:
    names = sorted(details.aurocs, key=lambda name: details.aurocs[name])
    colours = [BLUE if name == OURS else GREY for name in names]
    bars = axes.barh(names, [100 * details.aurocs[name] for name in names], 0.6, color=colours)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(xlabel="AUROC (50 is chance)", xlim=(0, 110), xticks=range(0, 101, 25))
    return (
        "Beside the baselines",
        "How well each score separates unfamiliar inputs, on the same latents.",
    )
