import copy
import json
import tracemalloc

import pandas as pd
import pytest
import torch
from samples import QUIET, TASKS, blobs, task_data
from scipy import stats

from natpn_head import NatPNHead
from natpn_head.basics.text_table import format_value


@pytest.fixture(scope="module")
def case():
    x, y = blobs(300, gap=3)
    head = NatPNHead().fit(x[:200], y[:200], **QUIET)
    return head, x[200:], head.predict(x[200:])


def test_fields_are_those_of_the_dirichlet(case):
    _, _, p = case
    alpha = p.posterior.concentration.double()
    torch.testing.assert_close(alpha.sum(1), 3 + p.log_evidence.double().exp(), rtol=1e-4, atol=0)
    torch.testing.assert_close(p.probs, p.posterior.mean)
    torch.testing.assert_close(p.probs, p.predictive.probs)
    assert torch.equal(p.confidence, p.probs.amax(1))
    assert p.epistemic.tolist() == pytest.approx(
        [stats.dirichlet(row).entropy() for row in alpha], abs=1e-3
    )
    assert p.aleatoric.tolist() == pytest.approx(stats.entropy(alpha - 1, axis=1), abs=1e-3)


def test_familiarity_is_a_rank_among_calibration_rows():
    x, y = blobs(400)
    head = NatPNHead().fit(x[:200], y[:200], **QUIET).calibrate(x[200:299], **QUIET)
    reference, p = head.predict(x[200:299]).log_evidence, head.predict(x[299:])
    torch.testing.assert_close(
        p.familiarity, (1 + (reference <= p.log_evidence[:, None]).sum(1)) / 100
    )
    assert [d == "unfamiliar" for d in p.decision] == (p.familiarity <= 0.05).tolist()


def test_forward_gives_the_posterior_mean_and_the_bayesian_loss(case):
    head, x, p = case
    labels = torch.arange(100) % 3
    labels[::4] = -100
    output, alpha = head(x, labels=labels), p.posterior.concentration[labels >= 0]
    expected = alpha.sum(1).digamma() - alpha.gather(1, labels[labels >= 0, None])[:, 0].digamma()
    torch.testing.assert_close(output.loss, expected.mean())
    torch.testing.assert_close(output.logits.softmax(1), p.probs)
    assert head(x, labels=torch.full((100,), -100)).loss == 0


@pytest.mark.parametrize("index", [3, -1, slice(2, 9, 3), [5, 1], torch.arange(100) > 96])
def test_indexing(case, index):
    _, _, p = case
    rows = torch.arange(100)[index].reshape(-1)
    assert p[index].value == [p.value[row] for row in rows]
    assert torch.equal(p[index].familiarity, p.familiarity[rows])


def test_prints_a_small_table(case):
    lines = repr(case[2]).splitlines()
    assert lines[0].split() == ["value", "confidence", "familiarity", "decision"]
    assert lines[11:] == ["… 100 rows"]


def test_an_entitys_numbers_print_rounded_like_any_other():
    entity = {"score": 0.911454975605011, "label": "tie", "box": {"xmin": 225}}
    assert format_value(entity) == "{'score': 0.911, 'label': 'tie', 'box': {'xmin': 225}}"


@pytest.mark.parametrize("task", TASKS)
def test_records_are_strict_json(task):
    x, y = task_data(task, 100)
    p = NatPNHead(task).fit(x, y, **QUIET).predict(torch.cat([x[:2], x[:1] / 0]))
    assert json.loads(json.dumps(p.to_records(), allow_nan=False)) == p.to_records()
    with pytest.raises(ValueError, match=r"use (interval|label_sets)"):
        (p.interval if p.classes else p.label_sets)(0.9)
    with pytest.raises(ValueError, match="level=90"):
        (p.label_sets if p.classes else p.interval)(90)


def test_comparing_labels_or_decisions_gives_a_mask_and_they_stay_lists():
    x, y = blobs(90, gap=12)
    p = NatPNHead().fit(x, ["abc"[i] for i in y], **QUIET).predict(torch.cat([x[:3], 99 * x[:1]]))
    assert (p.decision != "unfamiliar").tolist() == [True, True, True, False]
    assert p[(p.decision == "accept") & (p.value == "a")].to_records() == p[0].to_records()
    assert (p.value == ["a", "b", "c", "a"]) is True
    assert (p.value != ["a"]) is True
    assert json.loads(json.dumps(p.value)) == copy.deepcopy(p.value) == list("abca")
    with pytest.raises(TypeError, match="mask"):
        p[p.value == []]


def test_masks_of_several_labels_and_of_positions():
    x, y = task_data("multilabel", 120)
    p = NatPNHead("multilabel").fit(x, y, **QUIET).predict(x)
    assert (p.value == 1).tolist() == [1 in labels for labels in p.value]
    x = x.view(30, 4, -1)
    p = NatPNHead().fit(x, (x[..., 0] > 0).long(), **QUIET).predict([x[0], x[1, :2]])
    assert [mask.astype(int).tolist() for mask in p.value == 1] == p.value


def test_taking_one_row_allocates_nothing_for_the_others():
    x, y = blobs(90)
    p = NatPNHead().fit(x, y, **QUIET).predict(x.repeat(1000, 1))
    tracemalloc.start()
    assert next(iter(p)).value == p[-90].value
    assert tracemalloc.get_traced_memory()[1] < len(p)
    tracemalloc.stop()


def test_a_frame_keeps_the_index_of_the_inputs():
    x, y = task_data("classification", 60)
    frame = pd.DataFrame(x.numpy(), index=pd.MultiIndex.from_product([[*"ba"], range(30, 0, -1)]))
    head = NatPNHead().fit(frame, y, **QUIET)
    p = head.predict(frame)
    assert p.to_pandas().index.equals(frame.index)
    assert p.to_pandas().drop(columns="truncated").to_dict("records") == p.to_records()
    assert p[[5, 2]][1:].to_pandas().equals(p.to_pandas().iloc[[2]])
    assert list(head.predict(x)[3:5].to_pandas().index) == [3, 4]
