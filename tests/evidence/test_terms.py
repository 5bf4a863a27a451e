"""Each term finds a kind of stranger that the head finds less well without it."""

import re
from pathlib import Path

import pytest
import torch
from replay import Replay, flat
from samples import QUIET, accuracy, blobs, share
from sklearn.metrics import roc_auc_score

import natpn_head as natpn
from natpn_head import Reading, evidence
from natpn_head.fitting.estimating import cross_fitting
from natpn_head.fitting.estimating.shares import SHARES, TERM_NAMES
from natpn_head.fitting.recipes import closed_form
from natpn_head.fitting.splitting.folds import Folds

WIDTH = 128


def fitted(rows, labels, task="classification", **options):
    model = natpn.NatPNModel(Replay(rows, task), task, None)
    return model.fit(flat(rows), labels, batch_size=512, **QUIET, **options)


def separation(model, familiar, strangers):
    scores = [
        model.predict(flat(rows), batch_size=512).log_evidence for rows in (familiar, strangers)
    ]
    return roc_auc_score([1] * len(familiar) + [0] * len(strangers), torch.cat(scores))


def layered(rows, classes, seed, gap=6.0):
    """The classes show in the latent only. Earlier layers hold a constant and noise."""
    x, y = blobs(rows, WIDTH, classes, seed, gap)
    return Reading(latent=x, layers=1 + torch.randn(rows, 3, WIDTH)), y


def of_classes(classes, strange, rows=400, gap=6.0, task="classification"):
    (train, y), (test, _) = layered(rows, classes, 0, gap), layered(300, classes, 1, gap)
    return train, y if task == "classification" else y.float(), task, test, strange(test)


def one_odd_layer(test):
    return Reading(
        latent=test.latent,
        layers=test.layers + torch.tensor([[0.0], [1.0], [0.0]]) * torch.randn(300, 3, WIDTH),
    )


def between_classes(test):
    return Reading(latent=(test.latent + test.latent.roll(1, 0)) / 2**0.5, layers=test.layers)


def longer(test):
    return Reading(latent=5 * test.latent, layers=test.layers)


def a_new_direction():
    """A wide table, whose rows differ so much in length that distance says little."""

    def rows(count, classes, seed):
        x, y = blobs(count, 60, classes, seed, gap=9)
        return Reading(latent=x * (0.1 + torch.rand(count, 1)) * torch.randn(count, 1).sign()), y

    (train, y), strangers = (
        rows(400, 3, 0),
        Reading(latent=torch.randn(300, 60) * torch.rand(300, 1)),
    )
    return train, y.float(), "regression", rows(300, 3, 1)[0], strangers


def amid_many_classes():
    """Like the known classes in every other direction, where most of the noise is."""

    def rows(count, mixed):
        y = torch.arange(count) % 60
        x = 0.25 * torch.randn(count, WIDTH)
        x[:, 8:] *= 1 + 3 * torch.rand(count, 1)
        x[:, :8] += means[y] if not mixed else 2 * torch.randn(count, 8)
        return Reading(latent=x), y

    means = 2 * torch.randn(60, 8)
    return *rows(600, False), "classification", rows(300, False)[0], rows(300, True)[0]


def a_hole_in_a_table():
    def rows(count, radius):
        angles = 7 * torch.rand(count)
        return Reading(
            latent=radius * torch.stack([angles.cos(), angles.sin()], 1)
            + 0.01 * torch.randn(count, 2)
        )

    train = rows(150, 1.0)
    return train, train.latent[:, 0], "regression", rows(300, 1.0), rows(300, 0.8)


def weak_logits():
    def rows(count, top):
        return Reading(latent=torch.randn(count, WIDTH), logits=torch.randn(count, 900) + top)

    return rows(200, 2.0), None, "classification", rows(300, 2.0), rows(300, 1.9)


def beside_a_tight_class():
    """As far from a tight class as the rows of a loose one are from each other."""

    def rows(count, tight):
        y = torch.arange(count) % 2
        x = torch.randn(count, 60) * torch.where(y == 0, tight, 1.0)[:, None]
        return Reading(latent=x + 6 * torch.eye(60)[0] * y[:, None]), y

    (train, y), (strangers, theirs) = rows(400, 0.4), rows(600, 0.7)
    return train, y.float(), "regression", rows(300, 0.4)[0], strangers.take(theirs == 0)


def between_topics():
    """No classes are given, so whitening shrinks the very directions that part the topics."""
    train, _, task, test, strangers = of_classes(12, between_classes, gap=8.0, task="regression")
    return train, train.latent[:, 0], task, test, strangers


def in_a_faint_mix_of_columns():
    """The classes differ only in the difference of two columns, among many noisy ones."""

    def rows(levels):
        x = torch.randn(len(levels), 48)
        x[:, 1] = x[:, 0] + 0.3 * (levels + 0.1 * torch.randn(len(levels)))
        return Reading(latent=x)

    y = torch.arange(900) % 3
    return rows(y[:600]), y[:600], "classification", rows(y[600:]), rows(y[600:] % 2 + 0.5)


def a_little_longer():
    def rows(count, factor):
        x = blobs(count, WIDTH, 1, count)[0]
        return Reading(latent=x * (0.3 * torch.randn(count, 1) + factor).exp())

    train = rows(400, 0.0)
    return train, train.latent[:, 0], "regression", rows(300, 0.0), rows(301, 0.5)


def among_several_modes():
    """Each class has many modes, so neither a linear decoder nor class means know its borders."""

    def rows(count, seed):
        x, modes = blobs(count, WIDTH, 20, seed, gap=9.0)
        return Reading(latent=x * (1 - 2 * (torch.arange(count) // 20 % 2))[:, None]), modes

    test = rows(300, 1)[0]
    return *rows(800, 0), "classification", test, between_classes(test)


CASES = {
    "isolation": beside_a_tight_class,
    "bearing": between_topics,
    "discriminant": in_a_faint_mix_of_columns,
    "size": a_little_longer,
    "closeness": a_hole_in_a_table,
    "alarm": lambda: of_classes(3, one_odd_layer),
    "cosine": a_new_direction,
    "vote": among_several_modes,
    "subspace": amid_many_classes,
    "logits": weak_logits,
    "length": lambda: of_classes(3, longer),
}


def test_every_term_has_a_case():
    assert {*CASES, "strays"} == {term.name for term in evidence.TERMS}


@pytest.mark.parametrize("name", CASES)
def test_a_term_earns_its_place(name, monkeypatch):
    train, labels, task, familiar, strangers = CASES[name]()
    whole = separation(fitted(train, labels, task), familiar, strangers)
    monkeypatch.setattr(cross_fitting, "TERMS", [t for t in evidence.TERMS if t.name != name])
    without = separation(fitted(train, labels, task), familiar, strangers)
    assert whole > without + 0.01, (whole, without)


def test_the_shares_are_those_that_the_script_gave():
    page = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text()
    header, _, *rows = page.split("<!-- weights -->\n")[1].split("\n<!--")[0].splitlines()
    cells = {row[0]: row[1:-2] for row in (re.split(r" ?\| ?", x)[1:-1] for x in (header, *rows))}
    for place, kind in enumerate(cells["Weight"]):
        assert SHARES[kind] == tuple(float(cells[name][place] or 0) for name in TERM_NAMES)


def test_classes_of_several_modes_need_the_votes(monkeypatch):
    x, modes = blobs(1200, WIDTH, classes=4, gap=8)
    x = x * (1 - 2 * (torch.arange(1200) // 4 % 2))[:, None]  # each class at two opposite points
    rows = Reading(latent=x[:600])
    # Not 0.95: whitening within classes shrinks the very line that parts a class's two modes, and
    # no density over the latent makes up for that. Over seeds it is 0.93 to 0.96.
    assert accuracy(fitted(rows, modes[:600]).predict(x[600:]), modes[600:]) > 0.9
    monkeypatch.setattr(closed_form, "VOTE_SHARES", (0.0,))
    assert accuracy(fitted(rows, modes[:600]).predict(x[600:]), modes[600:]) < 0.6


def test_thresholds_need_cross_fitting(monkeypatch):
    (train, y), (test, _) = layered(300, 3, 0), layered(600, 3, 1)
    assert 0.01 < share(fitted(train, y).predict(flat(test)), "unfamiliar") < 0.08
    monkeypatch.setattr(
        Folds, "training", lambda self: torch.ones(self.count, 300, dtype=torch.bool)
    )
    assert share(fitted(train, y).predict(flat(test)), "unfamiliar") > 0.5


def test_classes_that_show_only_in_an_earlier_layer_are_learnt_and_watched():
    def rows(seed, classes):
        x, y = blobs(400, WIDTH, classes, seed, gap=8)
        return Reading(latent=torch.randn(400, WIDTH), layers=x[:, None]), y

    model, (test, y) = fitted(*rows(0, 3)), rows(1, 4)
    assert accuracy(model.predict(flat(test.take(y < 3))), y[y < 3]) > 0.95
    assert separation(model, test.take(y < 3), test.take(y == 3)) > 0.95
