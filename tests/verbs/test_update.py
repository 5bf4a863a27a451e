import pytest
import torch
from samples import QUIET, TASKS, accuracy, assert_same, blobs, count_calls, mlp, share, task_data

import natpn_head as natpn
from natpn_head import NatPNHead
from natpn_head.fitting.gathering import sample


@pytest.mark.parametrize("task", TASKS)
def test_update_equals_a_fresh_fit(task, tmp_path):
    x, y = task_data(task)
    NatPNHead(task).fit(x[:150], y[:150], **QUIET).save_pretrained(tmp_path)
    updated = natpn.load(tmp_path).update(x[150:], y[150:], **QUIET)
    assert_same(updated.predict(x), NatPNHead(task).fit(x, y, **QUIET).predict(x))


@pytest.mark.parametrize("capacity", [None, (200, 2**30)])
def test_classes_can_be_added_and_removed(capacity, monkeypatch, tmp_path):
    if capacity:
        monkeypatch.setattr(sample, "MEMORY_CAPACITY", capacity)
    x, y = blobs(1600, 160, classes=4, gap=10)
    names = ["d", "c", "b", "a"]
    old, new, test = [i for i in range(1200) if y[i] < 3], range(3, 1200, 4), slice(1200, None)
    NatPNHead().fit(x[old], [names[i] for i in y[old]], **QUIET).save_pretrained(tmp_path)
    head = natpn.load(tmp_path).update(x[new], ["a"] * 300, **QUIET)
    assert head.classes == ["b", "c", "d", "a"]
    assert accuracy(head.predict(x[test]), [names[i] for i in y[test]]) > 0.99
    assert share(head.predict(x[test]), "unfamiliar") < 0.1
    p = head.remove_labels("c").predict(x[test])
    assert p.classes == ["b", "d", "a"]
    assert share(p[y[test] == 1], "unfamiliar") > 0.9 > 0.1 > share(p[y[test] != 1], "unfamiliar")


def test_update_runs_the_backbone_on_the_new_rows_only():
    backbone, (x, y) = mlp(8), blobs(130)
    model = natpn.attach(backbone).fit(x[:100], y[:100], **QUIET)
    calls = count_calls(backbone)
    model.update(x[100:], y[100:], **QUIET)
    assert sum(calls) == 30


def test_multilabel_gains_and_loses_labels():
    x, _ = blobs(300, gap=10)
    head = NatPNHead("multilabel").fit(
        x[torch.arange(300) % 3 < 2], [["a"], ["a", "b"]] * 100, **QUIET
    )
    assert head.update(x[2::3], [["c"]] * 100, **QUIET).predict(x[:3]).value == [
        ["a"],
        ["a", "b"],
        ["c"],
    ]
    assert head.remove_labels(["a"]).predict(x[:3]).value == [[], ["b"], ["c"]]


def test_impossible_changes_are_refused():
    x, y = blobs(90)
    head = NatPNHead().fit(x, y, **QUIET)
    with pytest.raises(ValueError, match="not in"):
        head.remove_labels([9])
    with pytest.raises(ValueError, match="at least two"):
        head.remove_labels([0, 1])
    kept = natpn.attach(mlp(8), keep_classifier=True).fit(x, **QUIET).update(x + 0.1, **QUIET)
    with pytest.raises(ValueError, match="cannot add classes"):
        kept.update(x, y + 1)


def test_a_large_fit_samples_rows_but_keeps_the_class_shares(monkeypatch):
    monkeypatch.setattr(sample, "FIT_CAPACITY", (1500, 2**30))
    y = (torch.rand(30_000) < 0.05).long()
    x = torch.randn(30_000, 4) + y[:, None] * torch.tensor([1.0, 0, 0, 0])
    head = NatPNHead().fit(x[:25_000], y[:25_000], **QUIET)
    kept = head._head.memory.kept
    assert len(kept.table) <= 1500
    assert kept.totals().tolist() == y[:25_000].bincount().tolist()
    p = head.predict(x[25_000:])
    assert float(p.probs[:, 1].median()) == pytest.approx(0.033, abs=0.015)
    assert 0.025 < share(p, "unfamiliar") < 0.08
