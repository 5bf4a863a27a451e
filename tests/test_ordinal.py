import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import QUIET, accuracy, mlp
from sklearn.metrics import cohen_kappa_score, mean_absolute_error

import natpn_head as natpn
from natpn_head.families.ordinal import OrdinalFamily

ORDER = ["low", "medium", "high", "top"]


def graded(rows, seed=0, noise=0.6, grades=5):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 20, generator=random)
    score = x[:, :4].sum(1) / 2 + noise * torch.randn(rows, generator=random)
    return x, torch.bucketize(score, torch.linspace(-1.2, 1.2, grades - 1))


def worded(rows, seed=0):
    x, y = graded(rows, seed, noise=0.1, grades=4)
    return x, np.array(ORDER)[y]


@pytest.fixture(scope="module")
def head():
    x, y = graded(200)
    return natpn.NatPNHead("ordinal").fit(x, y + 1, **QUIET)


def test_the_value_is_the_median_and_errs_less_than_plain_classes(head):
    x, y = graded(3000, seed=1)
    p = head.predict(x)
    assert p.value == ((p.probs.cumsum(1) < 0.5).sum(1) + 1).tolist()
    plain = natpn.NatPNHead().fit(*graded(200), **QUIET).predict(x)
    assert mean_absolute_error(y + 1, p.value) < 0.95 * mean_absolute_error(y, plain.value)


def test_the_report_has_the_error_and_kappa_of_scikit_learn(head, tmp_path):
    x, y = graded(400, seed=1)
    found, said = head.evaluate(x, y + 1), head.predict(x).value
    assert found["mae"] == pytest.approx(mean_absolute_error(y + 1, said))
    assert found["weighted_kappa"] == pytest.approx(
        cohen_kappa_score(y + 1, said, weights="quadratic")
    )
    found.save_html(tmp_path / "report.html")
    assert "Kappa" in (tmp_path / "report.html").read_text()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(-8, 8), min_size=2, max_size=8), st.floats(-3, 9), st.floats(0, 9))
def test_any_bound_gives_a_range_around_the_median(logits, log_evidence, bound):
    family = OrdinalFamily(classes=len(logits))
    own = torch.tensor(logits).log_softmax(0), torch.tensor(log_evidence)
    inside = (family.label_scores(*own) <= bound).nonzero()[:, 0].tolist()
    assert inside == list(range(inside[0], inside[-1] + 1))
    assert family.value(*own) in inside


def test_sets_have_no_holes_and_keep_their_coverage_where_the_ends_are_confused():
    def ends(rows, seed):
        x, y = graded(rows, seed, noise=0.2)
        return x, torch.where(torch.arange(rows) % 4 == 0, 4 - y, y)

    head, (x, y) = natpn.NatPNHead("ordinal").fit(*ends(600, 0), **QUIET), ends(3000, 2)
    sets = head.calibrate(*ends(2000, 1)).predict(x).label_sets(0.9)
    assert all(max(own) - min(own) + 1 == len(own) for own in sets)
    assert (
        0.88 < np.mean([truth in own for truth, own in zip(y.tolist(), sets, strict=True)]) < 0.93
    )


def test_max_error_holds():
    head, (x, y) = natpn.NatPNHead("ordinal").fit(*graded(500, noise=0.2)), graded(3000, 2, 0.2)
    p = head.calibrate(*graded(2000, 1, 0.2), max_error=0.1).predict(x)
    accepted = p.decision == "accept"
    assert accepted.mean() > 0.3
    assert accuracy(p[accepted], y[accepted]) > 0.89


def test_an_ordered_categorical_is_its_own_order():
    x, y = worded(200)
    labels = pd.Series(pd.Categorical(y, ORDER, ordered=True))
    head = natpn.NatPNHead("ordinal").fit(x, labels)
    assert head.classes == head.order == ORDER
    assert (
        head.predict(x).to_records()
        == natpn.NatPNHead("ordinal", order=ORDER).fit(x, y).predict(x).to_records()
    )
    with pytest.raises(ValueError, match="labels' own"):
        natpn.NatPNHead("ordinal", order=ORDER[::-1]).fit(x, labels)


@pytest.mark.parametrize("how", ["given first", "set later", "categorical", "number"])
def test_a_new_grade_goes_to_its_place(how, tmp_path):
    (x, y), (fresh, truth) = worded(300), worded(300, seed=1)
    grades, is_new = ORDER, y == "medium"
    order = {"given first": ORDER, "number": None}.get(how, ["low", "high", "top"])
    if how == "number":
        grades = [1, 1.5, 2, 3]
        y, truth = (np.array([grades[ORDER.index(label)] for label in own]) for own in (y, truth))
    natpn.NatPNHead("ordinal", order=order).fit(x[~is_new], y[~is_new]).save_pretrained(tmp_path)
    head, added = natpn.load(tmp_path), y[is_new]
    if how == "set later":
        with pytest.raises(ValueError, match="'medium' in row 0 is not in the order"):
            head.update(x[is_new], added)
        head.order = ORDER
    head.update(
        x[is_new], pd.Categorical(added, ORDER, ordered=True) if how == "categorical" else added
    )
    assert head.classes == grades
    assert accuracy(head.predict(fresh), truth) > 0.8


def test_corrections_keep_the_order():
    x, y = worded(200)
    head = natpn.NatPNHead("ordinal", order=ORDER).fit(x, y)
    with pytest.raises(ValueError, match="neighbouring"):
        head.rename_labels({"low": "high"})
    head.rename_labels({"top": "high", "low": "zero"}).remove_labels("medium")
    assert head.classes == ["zero", "high"]
    assert head.relabel({0: "medium", 1: "medium"}).classes == ["zero", "medium", "high"]


def test_a_kept_classifier_keeps_its_own_grade():
    backbone, x = mlp(20, 5), graded(100)[0]
    model = natpn.attach(backbone, "ordinal", keep_classifier=True).fit(x, **QUIET)
    p = model.predict(x)
    assert p.value == backbone(x).argmax(1).tolist()
    assert all(max(own) - min(own) + 1 == len(own) for own in p.label_sets(0.5))


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({}, ["low", "high"] * 25, "order of 'high', 'low' is not known"),
        ({"order": ["low", "low"]}, [], "each once"),
        ({"order": "low"}, [], "two or more"),
        ({"task": "classification", "order": ORDER}, [], 'for task="ordinal"'),
        ({}, np.linspace(0, 1, 50), "real numbers"),
    ],
)
def test_an_unclear_order_is_refused(options, labels, message):
    with pytest.raises(ValueError, match=message):
        natpn.attach(mlp(20), **{"task": "ordinal"} | options).fit(graded(50)[0], labels)
