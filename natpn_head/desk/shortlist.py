"""The logged inputs that are worth a person's time, and how each is shown."""

import io
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from natpn_head.desk.log import Entry, hash_of
from natpn_head.encoding.batches import Pass
from natpn_head.evaluation.alarms import overlay_of
from natpn_head.evaluation.report import data_url
from natpn_head.review.results import Explanation
from natpn_head.review.selection import worth_labelling
from natpn_head.review.traffic import Traffic
from natpn_head.verbs.review import discover_in, explain_traffic, read_traffic
from natpn_head.verbs.scorers import OneScorer

NEIGHBOURS, LIKELY, PICKS = 3, 5, 100
MOST_TOPICS, MOST_MEMBERS = 40, 60
FRESH_SECONDS, GROWTH = 300, 0.25
LARGE, SMALL, MOST_SHOWN = 448, 112, 4000


@dataclass(frozen=True)
class Case:
    """One input's scores, as a `Traffic` of one item, and why it got its decision."""

    id: str
    traffic: Traffic
    why: Explanation


@dataclass(frozen=True)
class Topic:
    """A group of `discover`, with the ids of its members."""

    keywords: list[str]
    members: list[str]


@dataclass(frozen=True)
class Shortlist:
    """The picks of `select` in order, and the new topics, from `size` inputs up to the `newest`."""

    cases: list[Case] = field(default_factory=list)
    topics: list[Topic] = field(default_factory=list)
    newest: int = 0
    size: int = 0
    made: float = field(default_factory=time.monotonic)

    def is_outdated(self, newest: int) -> bool:
        """Whether the log, whose `newest` input is now this one, has grown much or for long."""
        added, is_old = abs(newest - self.newest), time.monotonic() - self.made > FRESH_SECONDS
        return added > (0 if is_old else GROWTH * self.size)


def shortlist_of(scorer: OneScorer, entries: list[Entry], newest: int, run: Pass) -> Shortlist:
    """Runs the backbone once on these inputs, each of which counts once however often it came."""
    entries = list({hash_of(entry.item): entry for entry in entries}.values())
    if not entries:
        return Shortlist(newest=newest)
    source, traffic = read_traffic(scorer, [entry.item for entry in entries], "review", run)
    sample, topics = scorer.state.memory.sample("review"), []
    rows = worth_labelling(traffic, sample, PICKS)
    reasons = explain_traffic(scorer, traffic.take(rows), NEIGHBOURS)
    pairs = zip(rows.tolist(), reasons, strict=True)
    cases = [Case(entries[row].id, traffic.take([row]), why) for row, why in pairs]
    if not sample.rests_on_names:
        found = discover_in(scorer, source, traffic, sample)
        for group in found[:MOST_TOPICS]:
            own = dict.fromkeys(
                [*group.examples, *np.flatnonzero(found.groups == group.group).tolist()]
            )
            topics.append(Topic(group.keywords, [entries[row].id for row in own]))
    return Shortlist(cases, topics, newest, len(entries))


def case_of(scorer: OneScorer, entry: Entry, run: Pass) -> Case:
    traffic = read_traffic(scorer, [entry.item], "review", run)[1]
    return Case(entry.id, traffic, explain_traffic(scorer, traffic, NEIGHBOURS)[0])


def card_of(scorer: OneScorer, case: Case, item: Any, find: Callable[[Any], Any]) -> dict[str, Any]:
    """All that the page shows of one input. `find` gives a training row's input by its id, or None."""
    p, why = case.traffic.prediction, case.why
    likely = []
    if p.probs is not None and p.classes is not None:
        # By the estimate, which still ranks the labels where the prior has flattened `probs`.
        order = (
            case.traffic.scores.estimate[0]
            .reshape(len(p.classes), -1)[:, 0]
            .argsort(descending=True)
        )
        likely = [p.classes[index] for index in order[:LIKELY].tolist()]
    neighbours = [
        {"id": x.id, "label": x.label, **shown(scorer, find(x.id))} for x in why.neighbours
    ]
    card = {"id": case.id, **shown(scorer, item, LARGE), "value": why.value, "likely": likely}
    card |= {"decision": why.decision, "reason": why.reason, "neighbours": neighbours}
    maps, placements = case.traffic.scores.patch_map, case.traffic.inputs.placements
    if maps is not None and placements is not None:
        picture = _fitted(_displayed(scorer, item), LARGE)
        card["map"] = _picture_url(
            overlay_of(picture, maps[0], placements[case.traffic.scores.owners[0]])
        )
    return card


def shown(scorer: OneScorer, item: Any, side: int = SMALL) -> dict[str, str]:
    """An input as its "text", or as the data URL of its "picture" or "sound". None gives nothing."""
    if item is None:
        return {}
    own = _displayed(scorer, item)
    if isinstance(own, Image.Image):
        return {"picture": _picture_url(_fitted(own, side))}
    if isinstance(item, bytes):
        return {"sound": data_url("audio/*", item)}
    if not isinstance(own, str):
        own = json.dumps(
            item.tolist() if isinstance(item, np.ndarray) else item, ensure_ascii=False
        )
    return {"text": own if len(own) <= MOST_SHOWN else f"{own[:MOST_SHOWN]}…"}


def _displayed(scorer: OneScorer, item: Any) -> Any:
    return scorer.encoder.display(scorer.source([item]), [0])[0]


def _fitted(picture: Image.Image, side: int) -> Image.Image:
    """The picture with this longer side. A small one is enlarged, since its faults must be seen."""
    scale = side / max(picture.size)
    return picture.convert("RGB").resize(
        (max(round(picture.width * scale), 1), max(round(picture.height * scale), 1))
    )


def _picture_url(picture: Image.Image) -> str:
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=88)
    return data_url("image/jpeg", jpeg.getvalue())
