"""The review verbs, strays and guarantees, where an input has many items."""

from pathlib import Path

import numpy as np
import pytest
import torch
from released_kinds import KINDS, words
from samples import QUIET, TOPICS, blobs, text_model, tokenizer

import natpn_head as natpn

SPACE = [list(np.random.default_rng(seed).choice(TOPICS["space"], 5)) for seed in range(12)]


@pytest.fixture
def tagger():
    return natpn.attach(text_model(), processor=tokenizer()).fit(*words(80, 0), **QUIET)


def grids(count, seed, shape=(3, 4)):
    x, y = blobs(count * int(np.prod(shape)), seed=seed, gap=9.0)
    return x.view(count, *shape, -1), y.view(count, *shape)


def test_explain_has_an_entry_for_each_word_with_its_place(tagger):
    texts = [["soup", "goal", "bank"], ["tea"]]
    found, p = tagger.explain(texts, k=1, **QUIET), tagger.predict(texts)
    assert [(x.owner, x.location) for x in found] == [(0, 0), (0, 1), (0, 2), (1, 0)]
    assert [x.value for x in found] == [*p.value[0], *p.value[1]]
    assert [x.decision for x in found] == [*p.decision[0], *p.decision[1]]
    inputs, tags = words(80, 0)
    for entry in found:
        (near,) = entry.neighbours
        assert inputs[near.id][near.location] == texts[entry.owner][entry.location]
        assert tags[near.id][near.location] == near.label
    assert list(found.to_pandas())[-2:] == ["owner", "location"]
    assert repr(found).split()[:3] == ["owner", "location", "value"]


def test_a_cells_location_indexes_the_prediction_and_finds_its_copy():
    x, y = grids(20, 0)
    head = natpn.NatPNHead().fit(x, y, **QUIET)
    found, p = head.explain(x[3:5], k=1, **QUIET), head.predict(x[3:5])
    assert len(found) == 24
    for entry in found:
        assert entry.signals["evidence"] == p.familiarity[entry.owner][entry.location]
        near = entry.neighbours[0]
        assert (near.id, near.location) == (entry.owner + 3, entry.location)


def test_audit_finds_a_wrong_tag_and_relabel_mends_it(tmp_path):
    inputs, tags = words(80, 0)
    right, tags[7][2] = tags[7][2], next(x for x in ("food", "sport") if x != tags[7][2])
    ids = [f"s{row}" for row in range(80)]
    backbone = text_model()
    natpn.attach(backbone, processor=tokenizer()).fit(
        inputs, tags, ids=ids, **QUIET
    ).save_pretrained(tmp_path)
    model = natpn.load(tmp_path, backbone)
    first = model.audit()[0]
    assert (first.id, first.location, first.problem) == ("s7", 2, "mislabelled")
    assert (first.label, first.suggestion) == (tags[7][2], right)
    with pytest.raises(ValueError, match=r"\(id, location\)"):
        model.relabel({"s7": right})
    with pytest.raises(ValueError, match="No remembered row"):
        model.relabel({("s7", 99): right})
    mended = model.relabel({("s7", 2): right}).audit()
    assert next(x for x in mended if (x.id, x.location) == ("s7", 2)).label == right
    assert not [x for x in mended if x.problem in ("mislabelled", "duplicate")]


def test_audit_finds_a_wrong_cell_and_calls_only_a_real_copy_a_duplicate():
    x, y = grids(20, 0)
    y[4, 2, 1] = (y[4, 2, 1] + 1) % 3
    first = natpn.NatPNHead().fit(x, y, **QUIET).audit()[0]
    assert (first.id, first.location, first.problem) == (4, (2, 1), "mislabelled")
    twice = natpn.NatPNHead().fit(
        torch.cat([x, x[4:5]]), torch.cat([y, grids(20, 0)[1][4:5]]), **QUIET
    )
    copies = {(row.id, row.location) for row in twice.audit() if row.problem == "duplicate"}
    assert copies == {(4, (2, 1)), (20, (2, 1))}


def test_a_released_head_knows_no_locations_and_keeps_its_rows_beside_those_that_do():
    model = natpn.load(Path(__file__).parents[1] / "fixtures" / "format-2" / "grid")
    before = model.audit()
    assert {row.location for row in before} == {None}
    assert "duplicate" not in {row.problem for row in before}
    x, y = KINDS["grid"].rows(2, 9)
    after = model.update(x, y, **QUIET).audit()
    assert sum(row.location is None for row in after) == len(before)
    assert sum(row.location is not None for row in after) == y.numel()


def test_select_gives_the_inputs_that_hold_uncertain_items():
    head, (pool, _) = natpn.NatPNHead().fit(*grids(30, 0), **QUIET), grids(20, 1)
    pool[5, 1, 2] = pool[5, 0, :2].mean(0)
    first, _ = head.select(pool, 2, **QUIET).to_records()
    assert [first["position"], *first["location"]] == [5, 1, 2]
    assert head.predict(pool).confidence.argmin() == np.ravel_multi_index((5, 1, 2), pool.shape[:3])
    assert sorted(head.select(pool, 99, **QUIET)) == list(range(20))


def test_discover_groups_new_words_where_they_stand(tagger):
    known = words(30, 1)[0]
    found = tagger.discover([*known, *([*row[:2], "moon"] for row in words(30, 2)[0])], **QUIET)
    assert [len(row) for row in found.groups[:30]] == [len(row) for row in known]
    assert np.mean([row[2] >= 0 for row in found.groups[30:]]) > 0.9
    assert np.mean([group >= 0 for row in found.groups[:30] for group in row]) < 0.1
    assert set(found[0].texts) == {"moon"}
    assert min(found[0].examples) >= 30


def test_the_items_of_unfamiliar_inputs_become_strays_which_forget_reaches():
    (x, y), (fresh, _) = grids(30, 0), grids(10, 1)
    # Between two classes, where a head that has seen no stray finds little wrong.
    strays = [
        0.75 * own[:, :, :1] + 0.25 * own[:, :, 1:2] for own in (grids(10, s)[0] for s in (2, 3))
    ]
    head = natpn.NatPNHead().fit(x, y, **QUIET)
    before = head.predict(strays[1]).log_evidence.median()
    head.update([], [], unfamiliar=strays[0], groups=["spam"] * 10, **QUIET)
    assert head.predict(strays[1]).log_evidence.median() < before - 1
    assert (head.predict(fresh).familiarity > 0.05).float().mean() > 0.85
    assert head.forget(groups="spam").predict(strays[1]).log_evidence.median() == before


def test_fit_takes_unfamiliar_sentences():
    model = natpn.attach(text_model(), processor=tokenizer())
    model.fit(*words(80, 0), unfamiliar=SPACE[:8], **QUIET)
    found = model.explain(SPACE[8:], **QUIET)
    assert {x.decision for x in found} == {"unfamiliar"}
    # A word in a place where no stray had it may lie nearer to a training row.
    assert np.mean(["known stray" in x.reason for x in found]) > 0.75


def test_an_input_without_items_keeps_its_row():
    x, y = grids(30, 0, (5,))
    p = natpn.NatPNHead().fit(x, y, **QUIET).predict([x[0], x[1, :0], x[2, :2]])
    assert p.value == [y[0].tolist(), [], y[2, :2].tolist()]
    assert p.mask.sum(1).tolist() == [5, 0, 2]


def alike(count, seed, length=20):
    """Inputs whose items are nearly copies of one another, and so are worth one draw each."""
    x, y = blobs(count, seed=seed, gap=3.0)
    noise = torch.randn(count, length, x.shape[1], generator=torch.Generator().manual_seed(seed))
    return x[:, None] + 0.01 * noise, y[:, None].expand(-1, length)


def test_related_items_count_as_one_draw_in_the_rates():
    head, (x, y) = natpn.NatPNHead().fit(*alike(150, 0), **QUIET), alike(1500, 1, 1)
    alarms, misses = [], []
    for seed in range(2, 62):
        p = head.calibrate(*alike(25, seed), false_alarm=0.1, **QUIET).predict(x)
        alarms.append(np.mean(np.array(p.decision) != "accept"))
        misses.append(
            np.mean(
                [
                    own[0] not in sets[0]
                    for own, sets in zip(y.tolist(), p.label_sets(0.9), strict=True)
                ]
            )
        )
    # Taken as 500 independent items, they would flag 3 of 26, or 11.5%.
    assert 0.04 < np.mean(alarms) <= 0.1
    assert np.mean(misses) <= 0.1


def test_a_few_long_inputs_prove_no_error_rate_and_say_that_the_alarms_are_rough():
    head = natpn.NatPNHead().fit(*alike(150, 0), **QUIET)
    with pytest.raises(ValueError, match="max_error"):
        head.calibrate(*alike(9, 1, 200), max_error=0.15, **QUIET)
    with pytest.warns(UserWarning, match="worth about"):
        head.calibrate(*alike(9, 1, 200), **QUIET)


def test_the_config_can_name_a_layout():
    config = natpn.HeadConfig(layout="words")
    model = natpn.attach(text_model(), "regression", processor=tokenizer(), config=config)
    inputs = words(30, 0)[0]
    model.fit(inputs, [list(map(len, row)) for row in inputs], **QUIET)
    assert model.predict([["tea", "soup"]]).value.shape == (1, 2)
    with pytest.raises(ValueError, match="layout='boxes' is unknown"):
        natpn.HeadConfig(layout="boxes")
