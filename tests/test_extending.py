"""A term, a family, a recipe, a layout and an adapter are each added from outside the package."""

from dataclasses import replace

import pytest
import torch
from samples import (
    QUIET,
    accuracy,
    assert_same,
    blobs,
    sentences,
    share,
    task_data,
    text_model,
    tokenizer,
)

import natpn_head as natpn
from natpn_head import evidence, families
from natpn_head.data.rows import Batch, Items
from natpn_head.density.moments import group_means
from natpn_head.families.normal import NormalFamily
from natpn_head.fitting.recipes import RECIPES
from natpn_head.fitting.recipes.closed_form import ClosedForm
from natpn_head.layouts import LAYOUTS, Layout
from natpn_head.layouts.grid import split_positions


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


class Sentences(Layout):
    """One item per sentence: the mean of its words' latents."""

    name = "sentences"

    def notes_on(self, adapter, text):
        """The number of each word's sentence."""
        return torch.tensor([0] + [word.endswith(".") for word in text.split()[:-1]]).cumsum(0)

    def split(self, reading, rows, inputs):
        words = split_positions(reading, rows, inputs).items
        numbers = torch.cat([row.notes for row in rows])
        places, members = torch.stack([words.owners, numbers], 1).unique(dim=0, return_inverse=True)
        latent = group_means(words.latent, members, len(places))
        items = Items(latent=latent, owners=places[:, 0], locations=places[:, 1:])
        extents = torch.stack([row.notes[-1:] + 1 for row in rows])
        return Batch(replace(inputs, extents=extents), [], items)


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


def paragraphs(count, seed):
    """Texts of one to three sentences, and the topic of each sentence."""
    texts, topics = map(iter, sentences(3 * count, seed=seed))
    sizes = [1 + row % 3 for row in range(count)]
    made = [" ".join(f"{next(texts)}." for _ in range(size)) for size in sizes]
    return made, [[next(topics) for _ in range(size)] for size in sizes]


def test_a_layout(monkeypatch, tmp_path):
    monkeypatch.setitem(LAYOUTS, Sentences.name, Sentences())
    backbone, config = text_model(), natpn.HeadConfig(layout="sentences")
    model = natpn.attach(backbone, processor=tokenizer(), config=config)
    model.fit(*paragraphs(90, 0), **QUIET).calibrate(*paragraphs(60, 1), max_error=0.2, **QUIET)
    texts, topics = paragraphs(30, 2)
    p = model.predict(texts)
    assert [len(row) for row in p.value] == [len(row) for row in topics]
    assert sum(ours == truth for ours, truth in zip(p.value, topics, strict=True)) >= 27
    model = reloaded(model, tmp_path, backbone)
    assert_same(model.predict(texts), p)
    assert model.guarantees == {"false_alarm": 0.05, "max_error": 0.2}
    found = model.explain(["soup salt rice tea. moon star mars sun orbit."], **QUIET)
    assert [(x.location, x.decision) for x in found] == [(0, "accept"), (1, "unfamiliar")]
    assert found[0].neighbours[0].label == "food"
    with pytest.raises(ValueError, match="2 labels for 1 positions"):
        model.update(["soup salt."], [["food", "food"]], **QUIET)
    with pytest.raises(ValueError, match="forward and export_onnx do not apply"):
        model(input_ids=torch.tensor([[5, 6]]))
    monkeypatch.delitem(LAYOUTS, Sentences.name)
    with pytest.raises(ValueError, match="'sentences'"):
        natpn.load(tmp_path, backbone)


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
