"""explain, audit, discover, select and the estimates of drift, on data whose truth is known."""

import json

import numpy as np
import pytest
import torch
from PIL import ImageOps
from samples import (
    QUIET,
    TASKS,
    TOPICS,
    accuracy,
    blobs,
    pictures,
    sentences,
    task_data,
    text_model,
    tokenizer,
    vision_model,
)
from sklearn.metrics import adjusted_rand_score

import natpn_head as natpn

# As a table, and as an embedding.
SHAPES = pytest.mark.parametrize(("width", "gap"), [(12, 9.0), (128, 12.0)])


def fitted(x, y, task="classification", **options):
    head = natpn.NatPNHead(task, natpn.HeadConfig(flow_layers=0))
    return head.fit(x, y, **options, **QUIET)


def junk(rows, width):
    return 12 * torch.randn(rows, width, generator=torch.Generator().manual_seed(7))


def test_explain_names_the_cause_and_the_nearest_rows():
    x, y = blobs(600, 4, gap=2)
    names = np.array(["a", "b", "c"])[y]
    head = fitted(x[:300], names[:300], ids=[f"r{row}" for row in range(300)])
    head.calibrate(x[300:], names[300:], max_error=0.08, **QUIET)
    inputs = torch.cat([x[:100], torch.full((1, 4), 50.0), torch.full((1, 4), torch.nan)])
    found, p = head.explain(inputs, k=2, **QUIET), head.predict(inputs)
    assert [why.decision for why in found] == list(p.decision)
    assert [why.signals["evidence"] for why in found] == p.familiarity.tolist()
    for row, why in enumerate(found[:100]):
        own, other = why.neighbours
        assert (own.id, own.label) == (f"r{row}", names[row])
        assert own.similarity == pytest.approx(1, abs=1e-4)
        assert other.similarity < own.similarity
    between = next(why for why in found if why.decision == "ambiguous")
    assert f"between {between.value} (" in between.reason
    assert "unlike the training rows" in found[100].reason
    assert ("NaN" in found[101].reason, found[101].neighbours) == (True, [])
    assert (
        "known stray" in head.update([], [], unfamiliar=junk(30, 4)).explain(junk(1, 4))[0].reason
    )


def test_explain_names_the_signal_of_a_shift():
    model = natpn.attach(vision_model()).fit(*pictures(90), **QUIET)
    flat = [ImageOps.posterize(picture, 1) for picture in pictures(6, seed=1)[0]]
    for why in model.explain(flat, **QUIET):
        assert {"evidence", "input", "early layer", "confidence"} <= why.signals.keys()
        assert why.signals["input"] < 0.05
        assert (why.decision == "shifted") == ("is unusual" in why.reason)


@SHAPES
def test_audit_finds_flips_strays_and_conflicting_copies(width, gap):
    x, truth = blobs(400, width, classes=4, gap=gap)
    y = truth.clone()
    y[:20] = (y[:20] + 1 + torch.arange(20) % 3) % 4
    x[20], x[21] = junk(1, width), x[22]
    found = fitted(x, y).audit()
    problems = {row.id: row.problem for row in found if row.problem}
    expected = dict.fromkeys(range(20), "mislabelled")
    assert problems == expected | {20: "stray", 21: "duplicate", 22: "duplicate"}
    assert all(row.suggestion == truth[row.id] for row in found if row.id < 20)
    assert [row.id for row in found[:23]] == list(problems)
    assert not found.overlaps


def test_the_rows_of_a_small_class_are_not_strays():
    x, y = blobs(120, gap=9)
    found = fitted(torch.cat([x, x[:9:3] + 30]), [*y.tolist(), 3, 3, 3]).audit()
    assert not [row for row in found if row.id >= 120 and row.problem]


def test_audit_judges_every_row_of_a_large_head_and_names_overlaps():
    x, y = blobs(3000, gap=9)
    y = torch.where((y == 0) & (torch.arange(3000) % 2 == 0), 3, y)
    flipped = (y == 1).nonzero()[::50, 0]
    y[flipped] = 2
    found = fitted(x, y).audit()
    suggested = {row.id for row in found if row.suggestion == 1}
    assert len(suggested & set(flipped.tolist())) >= 0.9 * len(flipped)
    assert [overlap[:2] for overlap in found.overlaps] == [(0, 3)]
    assert "0 and 3 overlap" in repr(found)


@pytest.mark.parametrize("task", TASKS)
def test_every_verb_on_every_task(task):
    x, y = task_data(task)
    worst = int(x[:, 0].argmax())
    y[worst] = y[(x[:, 0] - 0.3 * x[:, 1:3].amax(1)).argmin()]
    head, fresh = fitted(x, y, task), task_data(task, 60, seed=1)[0]
    assert head.audit()[0].id == worst
    traffic = torch.cat([fresh, fresh[:20] + 9])
    assert list(head.discover(traffic, **QUIET).groups[:60]) == [-1] * 60
    assert np.mean(head.discover(traffic, **QUIET).groups[60:]) > -0.3
    drift = head.drift(traffic, **QUIET)
    assert drift.unfamiliar_share.low < 0.25 < drift.unfamiliar_share.high
    assert (drift.accuracy is None) == (head.classes is None)
    results = [head.explain(traffic), head.audit(), head.discover(traffic), head.select(traffic, 5)]
    for result in [*results, drift]:
        assert len(json.loads(json.dumps(result.to_records()))) == len(result.to_pandas()) > 0
        assert str(result)


@SHAPES
@pytest.mark.parametrize("new", [0, 1, 3])
def test_discover_finds_the_new_classes_and_leaves_junk(width, gap, new):
    head = fitted(*blobs(400, width, classes=4, gap=gap))
    x, y = blobs(40 * (4 + new), width, classes=4 + new, seed=1, gap=gap)
    found = head.discover(torch.cat([x, junk(25, width)]), **QUIET)
    groups = np.array(found.groups)
    assert len(found) == new
    assert adjusted_rand_score(torch.where(y < 4, -1, y), groups[:-25]) > 0.9
    assert (groups[-25:] >= 0).sum() <= 1
    for number, group in enumerate(found):
        assert group.size == (found.groups == number).sum()
        assert set(groups[group.examples]) == {number}


def test_a_group_draws_in_accepted_neighbours():
    head = fitted(*blobs(600, 128, classes=4, gap=4))
    x, y = blobs(600, 128, classes=5, seed=1, gap=4)
    x[y == 4] += 0.6 * x[y == 0].mean(0)  # near a known class
    grouped = np.array(head.discover(x, **QUIET).groups) >= 0
    flagged = head.predict(x).decision == "unfamiliar"
    assert grouped[y == 4].mean() > flagged[y == 4].mean() + 0.2
    assert grouped[y < 4].mean() < 0.05


def test_groups_of_texts_have_keywords():
    model = natpn.attach(text_model(), processor=tokenizer()).fit(*sentences(150), **QUIET)
    texts = sentences(90, seed=1)[0] + sentences(40, ["space"])[0]
    group = model.discover(texts, **QUIET)[0]
    assert {*group.keywords} <= {*TOPICS["space"]}
    assert (len(group.keywords), group.texts) == (5, [texts[row] for row in group.examples])


@SHAPES
def test_select_is_varied_and_passes_over_junk_copies_and_known_rows(width, gap):
    known = blobs(40, width, classes=4, gap=gap)
    head, (x, y) = fitted(*known), blobs(240, width, classes=6, seed=1, gap=gap)
    pool = torch.cat([x, junk(60, width), x, known[0], torch.full((1, width), torch.nan)])
    picks = head.select(pool, 20, **QUIET)
    assert len(set(picks)) == 20
    assert max(picks) < 240
    assert {4, 5} <= set(y[picks].tolist())
    assert sorted(head.select(pool, 10_000, **QUIET)) == list(range(len(pool)))


@SHAPES
def test_drift_estimates_the_accuracy_without_labels(width, gap):
    head = fitted(*blobs(1200, width, classes=4, gap=0.6 * gap))
    x, y = blobs(2500, width, classes=5, seed=1, gap=0.6 * gap)
    batches = [(y < 4).nonzero()[:500, 0], torch.arange(500), (y < 2).nonzero()[:500, 0]]
    for rows in batches:
        found, right = head.drift(x[rows], **QUIET), accuracy(head.predict(x[rows]), y[rows])
        assert found.accuracy.value == pytest.approx(right, abs=0.05)
        assert found.accuracy.low <= right <= found.accuracy.high
        assert found.unfamiliar_share.value == pytest.approx(
            np.mean(y[rows].numpy() == 4), abs=0.05
        )


def test_empty_tiny_and_repeated_traffic():
    x, y = blobs(90)
    head = fitted(x, y)
    for inputs in (x[:0], x[:1], x[:1].repeat(30, 1) + 20, torch.full((9, 8), torch.nan)):
        assert len(head.explain(inputs)) == len(head.discover(inputs).groups) == len(inputs)
        assert len(head.select(inputs, 3)) == min(3, len(inputs))
        assert not len(inputs) or 0 <= head.drift(inputs).accuracy.value <= 1
    for count in (-1, 1.5, True):
        with pytest.raises(ValueError, match="whole number"):
            head.select(x, count)


def test_ensembles_and_heads_without_memory(tmp_path):
    x, y = blobs(120)
    traffic = torch.cat([blobs(60, seed=1)[0], x[:60:3] + 9])
    both = natpn.ensemble([fitted(x, y), fitted(*blobs(120, seed=2))])
    assert both.explain(x[:1])[0].neighbours[0].id == 0
    assert (len(both.discover(traffic)), len(both.select(traffic, 4))) == (1, 4)
    fitted(x, y).save_pretrained(tmp_path)
    next(tmp_path.glob("memory-*")).unlink()
    bare = natpn.load(tmp_path)
    with pytest.warns(UserWarning, match="No neighbours"):
        assert bare.explain(traffic)[-1].decision == "unfamiliar"
    assert 0.1 < bare.drift(traffic).unfamiliar_share.low < 0.25
    with pytest.raises(FileNotFoundError, match="discover needs"):
        bare.discover(traffic)
