"""How well a head tells a model's right answers from its wrong ones, beside the peers.

python benchmarks/answers.py DATA [--only PART ...] [--write]

The answers come from the cache of answer_tasks.py. `choices` reads training rows alone.
"""

from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

import answer_peers as peers
import numpy as np
import pandas as pd
import torch
from answer_tasks import TASKS, live, replayed, rows_of
from answer_trials import KEPT, QUIET, Judged, Trial, fitted, trial
from PIL import Image
from tables import arguments, markdown, publish

from natpn_head.calibration.error_bound import confidence_floor
from natpn_head.evaluation.metrics import auroc, ece
from natpn_head.fitting.estimating import verifier as fitting
from natpn_head.fitting.splitting.folds import Folds
from natpn_head.network import verifier

MANY, FEW, DRAWS, SPLITS = 1000, 200, 3, 100
NAMES = [*TASKS, *KEPT]
WRITERS = ["flan-t5-small:reddit", "flan-t5-base:cities", "smollm2:webquestions"]


def separation(score: np.ndarray, right: np.ndarray) -> float:
    score = np.asarray(score)
    return 100 * auroc(score[right], score[~right])


def shown(name: str) -> str:
    return name.replace(":", ", ") + " †" * (name in TASKS and TASKS[name].set_aside)


def with_mean(rows: dict[str, dict[str, float]], first: str = "Task") -> str:
    table = pd.DataFrame(rows).T
    table.loc["Mean"] = table.mean().where(table.notna().all())
    cells = [[name, *("" if x != x else f"{x:.1f}" for x in row)] for name, row in table.iterrows()]
    return markdown([first, *table.columns], cells)


def one_draw(own: Trial, seed: int, others: dict[str, dict[int, float]]) -> dict[str, float]:
    rows, test = own.drawn(MANY, seed), own.items.of(own.rows("test"))
    train, right = own.items.of(rows), test.right
    head, few = (
        own.predicted(x, own.rows("test")).items.confidence.numpy()
        for x in (rows, own.drawn(FEW, seed))
    )
    columns = peers.OWN.values() if own.table.get("input") is not None else [(0, 1)]
    scores = [separation(sign * test.scores[:, place], right) for place, sign in columns]
    found = {
        "Right, %": 100 * right.mean(),
        "Own probability": scores[0],
        "Best own score": max(scores),
        "Calibrator": separation(peers.calibrator(train.scores, train.right, test.scores), right),
        "Probe": separation(peers.probe(train.views, train.right, test.views), right),
    }
    leads = [separation(head, right) - x for x in list(found.values())[1:]]
    for name, theirs in others.items():
        some = np.isin(test.rows, list(theirs))
        found[name] = separation([theirs[row] for row in test.rows[some]], right[some])
        leads.append(separation(head[some], right[some]) - found[name])
    found |= {"**Head**": separation(head, right), "Lead on the best peer": min(leads)}
    return found | {"Head, 200 items": separation(few, right), "ECE, %": 100 * ece(head, right)}


def errors(data: Path) -> str:
    rows = {}
    for name in NAMES:
        sampled = {"RAUQ": peers.rauq, "Semantic entropy": peers.semantic_entropy}
        others = {what: run(data, name) for what, run in sampled.items() if name in WRITERS}
        draws = [one_draw(trial(data, name), seed, others) for seed in range(DRAWS)]
        rows[shown(name)] = pd.DataFrame(draws).mean().to_dict()
        print(name, {k: round(x, 1) for k, x in rows[shown(name)].items()}, flush=True)
    return with_mean(rows)


def bounded(score: np.ndarray, passed: np.ndarray, test: Judged, groups: np.ndarray, most: float):
    """Over random halves of the groups: the share of the rest accepted, and how often `most` broke.

    It counts as broken among all test rows, from which the half was drawn, and among the rest alone.
    """
    found, wrong = [], ~test.right
    for seed in range(SPLITS):
        half = np.random.default_rng(seed).permutation(np.unique(groups))[::2]
        used, floor = np.isin(groups, half), np.inf
        with suppress(ValueError):
            own = used & passed
            floor = confidence_floor(score[own], wrong[own].astype(int), most, groups[own])
        accepted = passed & (score > floor)
        broken = [wrong[x].sum() > most * x.sum() for x in (accepted, accepted & ~used)]
        found.append([accepted[~used].mean(), *broken])
    return 100 * np.mean(found, 0)


def bounds(data: Path) -> str:
    rows = {}
    for name in NAMES:
        own = trial(data, name)
        train = own.drawn(MANY, 0)
        p = own.predicted(train, own.rows("test"))
        levels = {"inputs": (own.wholes, p)}
        if own.items is not own.wholes:
            levels["items"] = (own.items, p.items)
        for level, (judged, said) in levels.items():
            test, most = judged.of(own.rows("test")), (1 - judged.of(train).right.mean()) / 2
            given = (test, own.table["group"].factorize()[0][test.rows], most)
            passed = np.array(said.decision) == "accept"
            ours = bounded(said.confidence.numpy(), passed, *given)
            theirs = bounded(
                1 / (1 + np.exp(-test.scores[:, 0].astype(float))), passed | True, *given
            )
            rows[f"{shown(name)}: {level}"] = {
                "`max_error`": 100 * most,
                "Broken": ours[1],
                "In the other half alone": ours[2],
                "Accepted": ours[0],
                "By own probability": theirs[0],
            }
    return with_mean(rows, "In percent")


def transfer(data: Path) -> str:
    rows, pair = [], ["distilbert:squad", "distilbert:reddit"]
    for name, other in (pair, pair[::-1]):
        model = fitted(
            replayed(data, name, other), rows_of(data, name).query("split == 'train'")[:MANY]
        )
        test = rows_of(data, other).query("split == 'test'")
        found = model.evaluate(list(test["input"]), list(test["reference"]), **QUIET)
        fired = []
        for own in (test, rows_of(data, name).query("split == 'test'")):
            drift = model.drift(list(own["input"]), groups=list(own["group"]), **QUIET)
            fired.append("fires" if drift.drifted else "quiet")
        figures = (f"{100 * found[x]:.1f}" for x in ("auroc_errors", "auroc_errors_own", "ece"))
        rows.append([name.split(":")[1], other.split(":")[1], *figures, *fired])
    header = ["Fitted on", "Tested on", "Head", "Own probability", "ECE, %", "`drift`"]
    return markdown([*header, "`drift` at home"], rows)


def strange_inputs(like: object, count: int = 20) -> dict[str, list]:
    """Inputs of this one's form that mean nothing."""
    random = np.random.default_rng(0)

    def letters(words: int) -> str:
        each = (random.integers(97, 123, random.integers(2, 9)) for _ in range(words))
        return " ".join("".join(map(chr, word)) for word in each)

    if isinstance(like, bytes) and like[:2] == b"\xff\xd8":  # a JPEG
        pixels = random.integers(0, 256, (count, 240, 320, 3), np.uint8)
        return {"noise": list(map(Image.fromarray, pixels))}
    if isinstance(like, bytes):
        lengths = random.integers(32_000, 80_000, count)
        noise = [
            random.normal(0, 10 ** random.uniform(-3, -1), n).astype("float32") for n in lengths
        ]
        return {"silence": [0 * x for x in noise], "noise": noise}
    if isinstance(like, dict):
        return {
            "gibberish": [{"question": letters(8), "context": letters(60)} for _ in range(count)]
        }
    texts = [letters(10) for _ in range(count)]
    is_chat = isinstance(like, list) and isinstance(like[0], dict)
    return {"gibberish": [[{"role": "user", "content": x}] for x in texts] if is_chat else texts}


def strange(data: Path) -> str:
    rows = []
    for name in (x for x in NAMES if x in TASKS):
        table = rows_of(data, name)
        model = fitted(replayed(data, name), table.query("split == 'train'")[:MANY])
        usual = model.predict(list(table.query("split == 'test'")["input"]), **QUIET)
        each = strange_inputs(table["input"][0])
        live(model)
        found = [model.predict(x, batch_size=4, progress=False) for x in each.values()]
        shares = [f"{np.mean(np.array(p.decision) == 'unfamiliar'):.0%}" for p in (usual, *found)]
        named = ", ".join(f"{what} {x}" for what, x in zip(each, shares[1:], strict=True))
        rows.append([shown(name), shares[0], named])
        print(rows[-1], flush=True)
    return markdown(["Called unfamiliar", "Test rows", "Strange inputs"], rows)


def cross_validated(judged: Judged, groups: np.ndarray, scores: np.ndarray) -> float:
    """The AUROC of verifiers of at most 1,000 training items, each on a third of the groups."""
    found, layers = np.zeros(len(scores)), torch.tensor(judged.layers).transpose(0, 1)
    folds = Folds(torch.tensor(groups // 3 % 5), 5)
    for third in range(3):
        used = torch.tensor((groups % 3 != third) & ((groups % 3 != third).cumsum() <= MANY))
        given = (torch.tensor(scores), torch.tensor(judged.right), used, folds)
        own = fitting.fit_verifier(lambda rows: layers[:, rows], *given, torch.Generator())[0]
        held = groups % 3 == third
        found[held] = own.forward(layers[:, held], torch.tensor(scores[held]))[:, 0]
    return separation(found, judged.right)


def with_attention(data: Path, name: str, judged: Judged) -> np.ndarray:
    """The scores, and per layer the mean attention to the previous token of its most attentive head."""
    by_row = peers.attention(data, name)
    each = (by_row[row][1].float() for row in judged.rows)
    most = [x.diagonal(dim1=2, dim2=3).mean(-1).amax(1).numpy() for x in each]
    return np.hstack([judged.scores, most])


def choices(data: Path) -> str:
    changes = {"As it is": nullcontext()}
    for module, name in [(verifier, x) for x in ("SHARPNESS", "SURROUNDINGS", "INTERACTION")] + [
        (fitting, "SLOPE")
    ]:
        for word, factor in {"halved": 0.5, "doubled": 2}.items():
            changes[f"`{name}` {word}"] = mock.patch.object(
                module, name, factor * getattr(module, name)
            )
    changes["No layers"] = mock.patch.object(fitting, "AMPLITUDES", (1e-3,))
    changes["One amplitude"] = mock.patch.object(fitting, "AMPLITUDES", fitting.AMPLITUDES[:1])
    columns = {}
    for name in (x for x in NAMES if x in TASKS and not TASKS[x].set_aside):
        own, found = trial(data, name), columns.setdefault(name.split(":")[0], {})
        judged = own.items.of(own.drawn(2 * MANY, 0))
        groups = own.table["group"].factorize()[0][judged.rows]
        for what, change in changes.items():
            with change:
                found[what] = cross_validated(judged, groups, judged.scores)
        if name in WRITERS:
            scores = with_attention(data, name, judged)
            found["With attention to the previous token"] = cross_validated(judged, groups, scores)
        print(name, {what: round(x, 1) for what, x in found.items()}, flush=True)
    table = pd.DataFrame(columns).map(lambda x: "" if x != x else f"{x:.1f}")
    return markdown(["AUROC on training rows", *table.columns], table.itertuples())


PARTS = {x.__name__: x for x in (errors, bounds, transfer, strange, choices)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    for part in options.only:
        publish(f"answers_{part}", PARTS[part](options.data), options.write)
