"""Classes from their names: alone, with unlabelled traffic, and with a few rows.

A quarter of the classes are hidden. `--only constants` uses training splits alone.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from corpora import inputs_of, read_corpus
from detection import cached
from features import MINILM, attached, read_all, readings, rows_of
from replay import Replay, flat, predicted
from tables import arguments, markdown, publish
from torch.nn.functional import normalize

import natpn_head as natpn
from natpn_head.evaluation.metrics import auroc
from natpn_head.fitting.estimating import prototypes

QUIET = {"progress": False}
SETS = [
    ("minilm", "banking77"),
    ("minilm", "clinc150"),
    ("minilm-whole", "stackoverflow"),
    ("minilm", "ag_news"),
    ("minilm", "clinc_banking_oos"),
]
OTHERS = [("e5-small", "banking77"), ("e5-small", "clinc150"), ("mpnet", "stackoverflow")]
OTHERS += [("mpnet", "banking77_oos"), ("mpnet", "clinc_banking_oos")]
DRAWS, TRAFFIC, MOST_TESTED = 3, 4000, 2000
SIGLIP = "google/siglip-base-patch16-224"


@cache
def name_readings(data: Path, backbone: str, labels: tuple[str, ...]) -> dict[str, torch.Tensor]:
    words = [label.replace("_", " ") for label in labels]
    return dict(zip(words, flat(read_all(attached(data, backbone)._adapter, words)), strict=True))


@dataclass
class Trial:
    """One choice of the known classes. `pool` and `test` are rows of `table`, of all classes."""

    table: pd.DataFrame
    x: natpn.Reading
    names: dict[str, torch.Tensor]
    known: list[str]
    pool: pd.DataFrame
    test: pd.DataFrame

    @classmethod
    def of(cls, data: Path, backbone: str, corpus: str, draw: int, tunes: bool = False) -> "Trial":
        table, random = rows_of(data, backbone, corpus), np.random.default_rng(draw)
        pool, test = (
            table[table["split"] == split].sample(frac=1, random_state=draw)
            for split in ("train", "test")
        )
        if tunes:
            test, pool = pool[: len(pool) // 3], pool[len(pool) // 3 :]
        labels = sorted(set(pool["label"]))
        known = sorted(random.permutation(labels)[round(len(labels) / 4) :].tolist())
        names = name_readings(data, backbone, tuple(labels))
        return cls(table, readings(data, backbone, corpus), names, known, pool, test[:MOST_TESTED])

    def model(self) -> natpn.NatPNModel:
        adapter = Replay(self.x, "classification")
        adapter.names = self.names
        return natpn.NatPNModel(adapter, "classification", None)

    def rows(self, each: int) -> pd.DataFrame:
        return self.pool[self.pool["label"].isin(self.known)].groupby("label").head(each)

    def inputs(self, rows: pd.DataFrame) -> torch.Tensor:
        return flat(self.x.take(torch.tensor(rows.index)))

    def fitted(self, rows: pd.DataFrame, names: Any = None) -> natpn.NatPNModel:
        return self.model().fit(self.inputs(rows), list(rows["label"]), names=names, **QUIET)

    def with_traffic(self, count: int = TRAFFIC) -> natpn.NatPNModel:
        return self.model().fit(self.inputs(self.pool[:count]), names=self.known, **QUIET)

    def predicted(self, model: natpn.NatPNModel) -> natpn.Prediction:
        return predicted(model, self.x.take(torch.tensor(self.test.index)))

    def figures(self, values: Any, scores: torch.Tensor) -> np.ndarray:
        """Accuracy on the known classes, and AUROC against the hidden ones."""
        is_known = self.test["label"].isin(self.known).to_numpy()
        right = (np.array(values) == self.test["label"].to_numpy())[is_known]
        return 100 * np.array([right.mean(), auroc(scores[is_known], scores[~is_known])])

    def measured(self, model: natpn.NatPNModel) -> np.ndarray:
        p = self.predicted(model)
        return self.figures(p.value, p.log_evidence)

    def cosine(self) -> np.ndarray:
        width = self.x.latent.shape[1]
        names = torch.stack([self.names[x.replace("_", " ")][:width] for x in self.known])
        best = (normalize(self.x.latent[self.test.index.tolist()]) @ normalize(names).T).max(1)
        return self.figures(np.array(self.known)[best.indices], best.values)

    def methods(self, sizes: tuple[int, ...]) -> Iterator[tuple[str, np.ndarray]]:
        yield "Cosine to the names", self.cosine()
        yield "Names alone", self.measured(self.model().fit(names=self.known))
        yield "Names and 300 unlabelled inputs", self.measured(self.with_traffic(300))
        yield f"Names and up to {TRAFFIC:,}", self.measured(self.with_traffic())
        for each in sizes:
            rows = self.rows(each)
            yield f"{each} rows a class", self.measured(self.fitted(rows))
            yield f"{each} rows and names", self.measured(self.fitted(rows, True))


def shown(figures: Any) -> str:
    return " / ".join(f"{x:.1f}" for x in figures)


def texts(data: Path) -> str:
    def means(pair: tuple[str, str], draws: int) -> pd.Series:
        runs = [dict(Trial.of(data, *pair, draw).methods((2, 8, 50))) for draw in range(draws)]
        return pd.DataFrame(runs).sum() / draws

    columns = {corpus: means((backbone, corpus), DRAWS) for backbone, corpus in SETS}
    columns["Mean"] = sum(columns.values()) / len(SETS)
    columns["E5 and MPNet"] = sum(means(pair, 1) for pair in OTHERS) / len(OTHERS)
    return markdown(["Accuracy / AUROC", *columns], pd.DataFrame(columns).map(shown).itertuples())


def _at_most_20_classes(trial: Trial) -> Trial:
    """SetFit trains for long on more."""
    return replace(trial, known=trial.known[:: math.ceil(len(trial.known) / 20)])


def setfit_run(trial: Trial) -> list[dict]:
    """Both methods from raw texts, with 8 rows a class, in processor time."""
    import datasets
    import setfit

    rows, test = trial.rows(8), trial.test[trial.test["label"].isin(trial.known)]
    ours, theirs = natpn.attach(MINILM), setfit.SetFitModel.from_pretrained(MINILM)
    settings = setfit.TrainingArguments(num_iterations=20, report_to="none", save_strategy="no")
    examples = datasets.Dataset.from_pandas(rows[["text", "label"]])
    times = [time.process_time()]
    ours.fit(inputs_of(rows), list(rows["label"]), names=True, **QUIET)
    times.append(time.process_time())
    setfit.Trainer(model=theirs, args=settings, train_dataset=examples).train()
    times.append(time.process_time())
    values = ours.predict(inputs_of(test), **QUIET).value, theirs.predict(inputs_of(test))
    return [
        {"accuracy": 100 * float(np.mean(np.array(own) == test["label"])), "seconds": seconds}
        for own, seconds in zip(values, np.diff(times).tolist(), strict=True)
    ]


def setfit(data: Path) -> str:
    rows = {}
    for pair in SETS:
        trial = _at_most_20_classes(Trial.of(data, *pair, 0))
        # SetFit takes long, so its run is kept, with our time in that same run.
        ours, theirs = cached("setfit", pair[1], partial(setfit_run, trial))
        accuracy = trial.measured(trial.fitted(trial.rows(8), True))[0]
        rows[pair[1]] = accuracy, theirs["accuracy"], ours["seconds"], theirs["seconds"]
    rows["Mean"] = tuple(np.mean(list(rows.values()), 0))
    lines = [[name, f"{a:.1f}", f"{b:.1f}", f"{d / c:.0f}×"] for name, (a, b, c, d) in rows.items()]
    return markdown(["8 rows a class", "Names and rows", "SetFit", "SetFit's time to fit"], lines)


def refusals(data: Path) -> str:
    """Half of the on-topic test questions measure the false alarms; 100 others calibrate."""
    lines = []
    for backbone in ("minilm", "mpnet"):
        trial, found = Trial.of(data, backbone, "clinc_banking_oos", 0), []
        trial.known = sorted(set(trial.pool["label"]))
        far = trial.inputs(trial.table[trial.table["split"] == "out_of_domain_oos"])
        model = trial.model().fit(names=trial.known)
        for draw in range(50):
            fresh, others = trial.inputs(trial.test.sample(frac=1, random_state=draw)).tensor_split(
                [100]
            )
            model.calibrate(fresh, **QUIET)
            found.append(
                [
                    (model.predict(x, batch_size=512, **QUIET).decision != "accept").mean()
                    for x in (others, far)
                ]
            )
        lines.append([backbone, *(f"{x:.1%}" for x in np.mean(found, 0))])
    return markdown(["Refused, at a budget of 5%", "On topic", "Out of domain"], lines)


def new_class(trial: Trial) -> np.ndarray:
    """Adds one hidden class by its name to a head of 30 rows a class."""
    model, labels = trial.fitted(trial.rows(30)), trial.test["label"].to_numpy()
    new, is_old = min(set(labels) - set(trial.known)), np.isin(labels, trial.known)
    before, p = trial.predicted(model), trial.predicted(model.update(names=[new]))
    right, accepted = p.value == labels, p.decision == "accept"
    lost = (before.value == labels)[is_old].mean() - right[is_old].mean()
    gone = (accepted & (before.decision != "accept"))[~is_old & (labels != new)].mean()
    gone = 0 if np.isnan(gone) else gone
    return 100 * np.array(
        [right[labels == new].mean(), (right & accepted)[labels == new].mean(), lost, gone]
    )


def added(data: Path) -> str:
    header = ["A class added by name", "Its inputs classed rightly", "And accepted"]
    header += ["Accuracy lost on the others", "More strays accepted"]
    means = (
        np.mean([new_class(Trial.of(data, *x, draw)) for draw in range(DRAWS)], 0) for x in SETS
    )
    return markdown(
        header, ([x[1], *(f"{y:.1f}" for y in own)] for x, own in zip(SETS, means, strict=True))
    )


def first_rows(data: Path) -> str:
    """One label a class on average, for a head on names and traffic. Off-topic picks are wasted."""
    found: dict[str, list[float]] = {"Before": [], "Random": [], "`select`": []}
    for trial in (Trial.of(data, *pair, draw) for pair in SETS for draw in range(DRAWS)):
        pool, count = trial.pool[:TRAFFIC], max(20, len(trial.known))
        picks = list(
            trial.with_traffic().select(trial.inputs(pool), count, batch_size=512, **QUIET)
        )
        for own, rows in zip(
            found.values(), (pool[:0], pool[:count], pool.iloc[picks]), strict=True
        ):
            model, useful = trial.with_traffic(), rows[rows["label"].isin(trial.known)]
            if len(useful):
                model.update(trial.inputs(useful), list(useful["label"]), **QUIET)
            own.append(trial.measured(model)[0])
    return markdown(["", *found], [["Accuracy", *(f"{np.mean(x):.1f}" for x in found.values())]])


def pictures(data: Path) -> str:
    """SigLIP on 400 unlabelled and 300 test pictures of each set."""
    model, columns = natpn.attach(SIGLIP), {}
    for corpus in ("caltech20", "eurosat"):
        table = read_corpus(data, corpus).sample(frac=1, random_state=0)
        parts = [table[table["split"] == x][:count] for x, count in (("train", 400), ("test", 300))]
        table, labels = pd.concat(parts, ignore_index=True), sorted(set(table["label"]))
        words = [
            f"a photo of {'satellite imagery of ' * (corpus == 'eurosat')}{_spelt(x)}"
            for x in labels
        ]
        x = natpn.Reading(latent=model.embed(inputs_of(table), **QUIET))
        latents, scale = model._adapter.second_tower(words)
        names = dict(zip((x.replace("_", " ") for x in labels), latents, strict=True))
        runs = []
        for draw in range(DRAWS):
            known = sorted(
                np.random.default_rng(draw).permutation(labels)[round(len(labels) / 4) :].tolist()
            )
            pool = table[:400].sample(frac=1, random_state=draw)
            trial = Trial(table, x, names, known, pool, table[400:])

            def tower(_: Any, texts: list[str], names: Any = names, scale: float = scale) -> Any:
                return torch.stack([names[text] for text in texts]), scale

            knows = {"second_tower": tower, "embeds_sentences": lambda _: True}
            with mock.patch.multiple(Replay, create=True, **knows):
                runs.append(dict(trial.methods((2, 8))))
        columns[corpus] = pd.DataFrame(runs).sum() / DRAWS
    found = pd.DataFrame(columns).drop(f"Names and up to {TRAFFIC:,}")
    return markdown(["Accuracy / AUROC", *columns], found.map(shown).itertuples())


def _spelt(label: str) -> str:
    """ "AnnualCrop" as "annual crop"."""
    return "".join(f" {x}" if x.isupper() else x for x in label.replace("_", " ")).strip().lower()


def constants(data: Path) -> str:
    trials = [Trial.of(data, *pair, 0, tunes=True) for pair in SETS + OTHERS[::2]]

    def mean() -> np.ndarray:
        fits = (
            (x, model)
            for x in trials
            for model in (x.with_traffic(2000), x.fitted(x.rows(2), True))
        )
        return np.reshape([x.measured(model) for x, model in fits], (len(trials), 4)).mean(0)

    usual = mean()
    lines = [["As they are", shown(usual[:2]), shown(usual[2:])]]
    for name in ("NAME_ROWS", "UNLABELLED_ROWS", "SMOOTHING", "SHARPNESS"):
        value = getattr(prototypes, name)
        for other in (1 - (1 - value) * x if value < 1 else value * x for x in (0.5, 2)):
            with mock.patch.object(prototypes, name, other):
                found = mean()
            lines.append([f"`{name}` {other:g}, not {value:g}", shown(found[:2]), shown(found[2:])])
    return markdown(["On training splits", "Names and traffic", "Names and 2 rows"], lines)


# Pictures come last: once `Replay` has passed for a two-tower model, Python remembers that.
PARTS = {x.__name__: x for x in (texts, setfit, refusals, added, first_rows, constants, pictures)}

if __name__ == "__main__":
    options = arguments(__doc__, PARTS)
    for part in options.only:
        publish(f"names {part}", PARTS[part](options.data), options.write)
