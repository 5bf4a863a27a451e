"""A term, a family, a recipe and an adapter are each added from outside the package."""

import pytest
import torch
from samples import QUIET, accuracy, assert_same, blobs, share, task_data

import natpn_head as natpn
from natpn_head import evidence, families
from natpn_head.families.normal import NormalFamily
from natpn_head.fitting.closed_form import ClosedForm
from natpn_head.fitting.recipes import RECIPES


class Fractions(evidence.Term):
    """Knows that the first feature is a whole number, which no density here can see."""

    name = "fractions"

    def __init__(self, penalty: float):
        super().__init__()
        self.penalty = penalty

    @classmethod
    def fit(cls, training):
        return cls(1000.0)

    def forward(self, views):
        return -self.penalty * views.latent[..., 0].frac().abs()


class Heights(NormalFamily):
    name = task = "heights"


class TwoFolds(ClosedForm):
    def folds(self):
        folds = super().folds()
        return type(folds)(folds.assignment, 2)


ADAPTER = """
import natpn_head as natpn, torch

class Recurrent(natpn.Adapter):
    accepts = classmethod(lambda cls, backbone: isinstance(backbone, torch.nn.GRU))

    def encode(self, items, per_position):
        return [natpn.Encoded({"input": torch.as_tensor(item)}) for item in items]

    def read(self, batch, per_position, statistics):
        return natpn.Reading(latent=self.backbone(batch["input"])[1][-1])
"""


def reloaded(model, folder, *backbone):
    model.save_pretrained(folder)
    return natpn.load(folder, *backbone)


@pytest.fixture
def with_fractions():
    evidence.TERMS.append(Fractions)
    yield
    evidence.TERMS.remove(Fractions)


def test_a_term(request, tmp_path):
    x, y = blobs(600)
    x = x.round()
    assert share(natpn.NatPNHead().fit(x[:300], y[:300]).predict(x[300:] + 0.2), "accept") > 0.8
    request.getfixturevalue("with_fractions")
    head = reloaded(natpn.NatPNHead().fit(x[:300], y[:300], **QUIET), tmp_path)
    assert share(head.predict(x[300:] + 0.2), "accept") == 0
    assert share(head.predict(x[300:]), "accept") > 0.9


def test_a_family(monkeypatch, tmp_path):
    monkeypatch.setitem(families.FAMILIES, Heights.name, Heights)
    x, y = task_data("regression")
    head = reloaded(natpn.NatPNHead("heights").fit(x, y, **QUIET), tmp_path)
    assert head.family == "heights"
    assert_same(head.predict(x), natpn.NatPNHead("regression").fit(x, y, **QUIET).predict(x))


def test_a_recipe(monkeypatch, tmp_path):
    monkeypatch.setitem(RECIPES, "two folds", TwoFolds)
    x, y = blobs(300)
    head = natpn.NatPNHead(config=natpn.HeadConfig(recipe="two folds")).fit(x, y, **QUIET)
    assert reloaded(head, tmp_path).predict(99 * x[:1]).familiarity == pytest.approx(1 / 121)


def test_an_adapter(monkeypatch, tmp_path):
    (tmp_path / "recurrent.py").write_text(ADAPTER)
    (info := tmp_path / "recurrent-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: recurrent\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[natpn_head.adapters]\ngru = recurrent:Recurrent\n")
    monkeypatch.syspath_prepend(tmp_path)
    (x, y), backbone = blobs(90), torch.nn.GRU(8, 12, batch_first=True)
    x = x[:, None].repeat(1, 3, 1)
    model = reloaded(natpn.attach(backbone).fit(x, y, **QUIET), tmp_path / "head", backbone)
    assert type(model._adapter).__name__ == "Recurrent"
    assert accuracy(model.predict(x), y) > 0.9
