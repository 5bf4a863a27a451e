"""Ids, relabel, rename_labels and forget."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from samples import (
    QUIET,
    TASKS,
    accuracy,
    assert_same,
    blobs,
    count_calls,
    mlp,
    share,
    task_data,
)

import natpn_head as natpn
from natpn_head import NatPNHead
from natpn_head.fitting.gathering import sample

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
QUICK = natpn.HeadConfig(flow_layers=0)


def fitted(x, y, task="classification", **options):
    return NatPNHead(task, QUICK).fit(x, y, **options, **QUIET)


def ids_of(head, x):
    return [why.neighbours[0].id for why in head.explain(x, k=1, **QUIET)]


def labels_by_id(head):
    return {row.id: row.label for row in head.audit()}


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_ids_come_back_as_given_after_saving(tmp_path):
    x, y = blobs(60)
    ids = ["007", 7000, "é/😀", -1, *np.arange(10, 66)]
    fitted(x, y, ids=ids).save_pretrained(tmp_path)
    assert ids_of(natpn.load(tmp_path), x) == ids


def test_ids_default_to_the_index_or_to_numbers_that_are_never_used_twice(tmp_path):
    x, y = blobs(90)
    frame = pd.DataFrame(x.numpy(), index=[f"t{row}" for row in range(90)])
    assert ids_of(fitted(frame, y), frame) == list(frame.index)
    fitted(x[:60], y[:60]).forget(ids=59).save_pretrained(tmp_path)
    head = natpn.load(tmp_path).update(x[60:], y[60:], **QUIET)
    assert ids_of(head, x[60:]) == list(range(60, 90))
    head = fitted(x[:60], y[:60], ids=range(50, 110)).update(x[60:], y[60:], **QUIET)
    assert ids_of(head, x) == list(range(50, 140))


def test_an_index_that_is_shared_by_accident_replaces_nothing():
    x, y = blobs(90)
    head = fitted(pd.DataFrame(x[:60].numpy()), y[:60])
    head.update(pd.DataFrame(x[60:80].numpy()), y[60:80], **QUIET)
    with pytest.warns(UserWarning, match="another row's id"):
        head.update(pd.DataFrame(x[80:].numpy(), index=range(5, 15)), y[80:], **QUIET)
    assert ids_of(head, x) == list(range(90))


def test_a_row_is_replaced_by_its_id_or_its_input_and_keeps_its_group():
    x, y = blobs(61)
    head = fitted(x[:60], y[:60], groups=[f"user {row // 2}" for row in range(60)])
    head.update(x[60:], [2], ids=["0"], **QUIET).update(x[3:4], [1], **QUIET)
    found = labels_by_id(head)
    assert (len(found), found["0"], found[3]) == (60, 2, 1)
    assert set(labels_by_id(head.forget(groups=["user 0", "user 1"]))) == set(range(4, 60))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 2], "30 inputs but 2 ids"),
        ([*range(29), "3"], "Rows 3 and 29"),
        ([*range(29), None], "row 29 is missing"),
        ([*range(29), 0.5], "strings or integers"),
        ([*range(29), "x" * 501], "longer than"),
    ],
)
def test_bad_ids_are_refused(ids, message):
    with pytest.raises(ValueError, match=message):
        fitted(*blobs(30), ids=ids)


@pytest.mark.parametrize("task", TASKS)
def test_corrections_equal_a_fresh_fit(task):
    (x, y), fresh = task_data(task, 120), task_data(task, 40, seed=1)[0]
    wrong = torch.cat([y[60:80], y[20:]])
    head = fitted(x, wrong, task).relabel(dict(enumerate(y[:20])))
    assert_same(head.predict(fresh), fitted(x, y, task).predict(fresh))
    assert_same(head.forget(range(30)).predict(fresh), fitted(x[30:], y[30:], task).predict(fresh))


def test_merging_equals_a_fresh_fit_and_no_verb_runs_the_backbone():
    x, y = blobs(120, 6, classes=4)
    backbone = mlp()
    model = natpn.attach(backbone, config=QUICK).fit(x, y, **QUIET)
    calls = count_calls(backbone[0])
    model.rename_labels({3: 2}).relabel({0: 0}).forget(119).audit()
    assert not calls
    fresh = natpn.attach(backbone, config=QUICK).fit(x[:119], y[:119].clamp(max=2), **QUIET)
    assert_same(model.predict(x), fresh.predict(x))


def test_labels_of_a_set_are_merged():
    x, y = task_data("multilabel", 120)
    merged = torch.stack([y[:, 0] | y[:, 2], y[:, 1]], 1)
    head = fitted(x, y, "multilabel").rename_labels({2: 0})
    assert_same(head.predict(x), fitted(x, merged, "multilabel").predict(x))


def test_renaming_keeps_the_guarantees_and_needs_no_memory(tmp_path):
    x, y = blobs(200)
    fitted(x[:100], y[:100]).calibrate(x[100:], **QUIET).save_pretrained(tmp_path)
    next(tmp_path.glob("memory-*")).unlink()
    head = natpn.load(tmp_path).rename_labels({0: 1, 1: 0}).rename_labels(dict(enumerate("abc")))
    assert head.guarantees is not None
    assert accuracy(head.predict(x), ["bac"[label] for label in y]) > 0.95
    for verb in (head.audit, lambda: head.forget(0), lambda: head.rename_labels({"a": "b"})):
        with pytest.raises(FileNotFoundError, match="memory-"):
            verb()


def test_the_folder_is_as_if_the_forgotten_rows_had_been_any_others(tmp_path):
    x, y = blobs(90)
    for name, secret in {"a": "ann@example.org", "b": "bo"}.items():
        x[:6] += 1
        ids = [f"{secret}/{row}" if row < 6 else row for row in range(90)]
        head = fitted(x, y, ids=ids, groups=[secret if row < 6 else row for row in range(90)])
        head.calibrate(blobs(60, seed=1)[0], **QUIET).save_pretrained(tmp_path / name)
        assert x[0].numpy().tobytes() in contents(tmp_path / name)
        with pytest.warns(UserWarning, match="voids"):
            head.forget(groups=secret).save_pretrained(tmp_path / name)
    files = [{p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in "ab"]
    assert files[0] == files[1]


def test_rows_outside_a_sampled_memory_are_forgotten_and_merged_too(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MEMORY_CAPACITY", (90, 2**30))
    x, y = blobs(300)
    with pytest.warns(UserWarning, match="Only 90 of the 300"):
        outside = min(set(range(300)) - set(labels_by_id(fitted(x, y))))
    for name in "ab":
        x[outside] += 1
        head = fitted(x, y)
        with pytest.raises(ValueError, match="Only a sample"):
            head.relabel({outside: 0})
        with pytest.warns(UserWarning, match="cannot be checked"):
            head.forget(outside).save_pretrained(tmp_path / name)
    assert len({next((tmp_path / name).glob("memory-*")).name for name in "ab"}) == 1
    assert len({next((tmp_path / name).glob("head-*")).name for name in "ab"}) == 1
    p = fitted(x, y).rename_labels({2: 0}).predict(x)
    assert min(accuracy(p, y % 2), share(p, "accept")) > 0.85


def test_a_trained_backbone_cannot_promise_to_forget():
    model = natpn.attach(mlp(), config=natpn.HeadConfig(epochs=1, flow_layers=0))
    model.fit(*blobs(240, 6), train_backbone=True, **QUIET)
    with pytest.warns(UserWarning, match="cannot forget"):
        model.forget(0)
    with pytest.warns(UserWarning, match="wrong ones may look right"):
        assert len(model.audit()) == 239


@pytest.mark.parametrize(
    ("verb", "argument", "message"),
    [
        ("relabel", {0: 1, 99: 1}, "the id 99"),
        ("relabel", {0: "text"}, "another type"),
        ("relabel", [0, 1], "takes a dict"),
        ("rename_labels", {7: 1}, "7"),
        ("rename_labels", {0: "text"}, "another type"),
        ("rename_labels", {0: 2, 1: 2}, "two classes"),
        ("forget", None, "needs the rows"),
        ("forget", [0, "typo"], "'typo'"),
        ("forget", range(30), "every row"),
        ("forget", [row for row in range(30) if row % 3], "two classes"),
    ],
)
def test_a_refused_correction_changes_nothing(verb, argument, message):
    x, y = blobs(30)
    head = fitted(x, y)
    before = head.predict(x).to_records(), labels_by_id(head)
    with pytest.raises(ValueError, match=message):
        getattr(head, verb)(argument)
    assert (head.predict(x).to_records(), labels_by_id(head)) == before


def test_kept_classifiers_positions_and_ensembles():
    x, y = blobs(90, 6)
    kept = natpn.attach(mlp(), keep_classifier=True, config=QUICK).fit(x, **QUIET)
    assert set(labels_by_id(kept.relabel({0: 2}).forget(1)).values()) == {2, None}
    assert kept.rename_labels(dict(enumerate("abc"))).classes == ["a", "b", "c"]
    with pytest.raises(ValueError, match="cannot be merged"):
        kept.rename_labels({"a": "b"})
    tokens = fitted(x.view(30, 3, 6), y.view(30, 3)).forget(range(10))
    rest = fitted(x.view(30, 3, 6)[10:], y.view(30, 3)[10:])
    assert_same(tokens.predict(x.view(30, 3, 6)), rest.predict(x.view(30, 3, 6)))
    with pytest.raises(ValueError, match="per token or pixel"):
        tokens.relabel({11: [0, 0, 0]})
    with pytest.raises(AttributeError, match="on each member"):
        natpn.ensemble([kept, kept]).forget(0)


def test_the_rows_of_a_released_head_have_their_numbers(tmp_path):
    head = natpn.load(shutil.copytree(FORMAT_1 / "classification", tmp_path / "head"))
    count = len(head.audit())
    row = torch.zeros(1, head._head.network.width)
    assert head.drift(row).accuracy is None
    head.forget(0).update(row, head.classes[:1], **QUIET)
    assert set(labels_by_id(head)) == set(range(1, count + 1))
