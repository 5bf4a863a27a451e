import math

import numpy as np
import pandas as pd
import pytest
import torch
from samples import QUIET, TASKS, accuracy, assert_same, blobs, share, slow, targets_for, task_data
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score

from natpn_head import HeadConfig, NatPNHead

RECIPES = {
    "default": HeadConfig(),
    "paper": HeadConfig.paper(epochs=40, latent_dim=4, learning_rate=0.01),
}


def fit(x, y, task="classification", config=None, **options):
    return NatPNHead(task, config).fit(x, y, **QUIET, **options)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("task", TASKS)
def test_learns_and_returns_to_the_prior_far_away(task, recipe):
    x, y = task_data(task, 900)
    head = fit(x[:600], y[:600], task, RECIPES[recipe])
    near, far = head.predict(x[600:]), head.predict(1000 * x[600:])
    truth = y[600:].float()
    assert (near.predictive.log_prob(truth) - far.predictive.log_prob(truth)).mean() > 0.15
    assert share(far, "unfamiliar") == 1
    # Far rows are still ranked: the evidence has no floor. Two rows may tie in float32 by chance.
    assert (head.predict(2000 * x[600:]).log_evidence < far.log_evidence).all()
    assert far.log_evidence.unique().numel() >= len(far) - 3
    if far.probs is not None:
        torch.testing.assert_close(
            far.probs, torch.full_like(far.probs, 0.5 if task == "multilabel" else 1 / 3)
        )
    elif task != "angle":
        torch.testing.assert_close(far.value, y[:600].mean().expand(300), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize("unit_length", [False, True])
def test_a_scaled_embedding_gets_the_prior(factor, unit_length):
    x, y = blobs(300, 160)
    x = torch.nn.functional.normalize(x) if unit_length else x
    assert (fit(x, y).predict(factor * x).probs - 1 / 3).abs().max() < 1e-4


@pytest.mark.parametrize("width", [8, 160])
def test_matches_a_tuned_probe_and_finds_a_new_class(width):
    x, y = blobs(2400, width, classes=4, gap=4)
    known = (y < 3).nonzero()[:, 0]
    train, test = known[:600], known[600:]
    head, probe = (
        fit(x[train], y[train]),
        LogisticRegressionCV(scoring="neg_log_loss").fit(x[train], y[train]),
    )
    p = head.predict(x[test])
    assert accuracy(p, y[test]) > probe.score(x[test], y[test]) - 0.01
    assert log_loss(y[test], p.probs) < log_loss(y[test], probe.predict_proba(x[test])) + 0.02
    assert roc_auc_score(y[600:] < 3, head.predict(x[600:]).log_evidence) > 0.85


@pytest.mark.parametrize(("rows", "copies"), [(30, 2), (600, 1), *slow((30, 1), (600, 2))])
@pytest.mark.parametrize("width", [8, 160])
def test_familiarity_flags_about_five_percent(rows, copies, width):
    rates = []
    for seed in range(20 if rows < 100 else 4):
        x, y = blobs(rows + 600, width, seed=seed)
        head = fit(
            x[:rows].repeat(copies, 1), y[:rows].repeat(copies), config=HeadConfig(seed=seed)
        )
        rates.append((head.predict(x[rows:]).familiarity <= 0.05).float().mean())
    assert 0.02 < np.mean(rates) < 0.075


def test_groups_stay_in_one_fold():
    x, y = blobs(900, 160)
    near_copies = x[:150].repeat(4, 1) + 0.6 * torch.randn(600, 160)
    labels, groups = y[:150].repeat(4), [f"user {i % 150}" for i in range(600)]
    assert share(fit(near_copies, labels, groups=groups).predict(x[150:]), "unfamiliar") < 0.1
    assert share(fit(near_copies, labels).predict(x[150:]), "unfamiliar") > 0.5


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "NA"],
        [5, 1],
        [True, False],
        np.array([10, -3]),
        torch.tensor([7, 2]),
        pd.Series(["b", "a"], index=[9, 4], dtype="category"),
    ],
)
def test_labels_come_back_as_given(labels):
    x, y = blobs(60, classes=2, gap=12)
    given = labels.iloc[y.numpy()] if isinstance(labels, pd.Series) else [labels[i] for i in y]
    expected = labels if isinstance(labels, list) else labels.tolist()
    value = fit(x, given).predict(x[:2]).value
    assert [(v, type(v)) for v in value] == [(v, type(v)) for v in expected]


def test_multilabel_takes_lists_of_labels():
    x, matrix = task_data("multilabel", 400)
    lists = [[name for name, on in zip("abc", row, strict=True) if on] for row in matrix]
    head = fit(x, lists, "multilabel")
    assert head.classes == ["a", "b", "c"]
    assert accuracy(head.predict(x), lists) > 0.9


def test_fit_is_repeatable_and_leaves_the_random_state():
    x, y = blobs()
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        first = fit(x, y)
    assert torch.equal(state, torch.get_rng_state())
    assert first.predict(x).to_records() == fit(x, y).predict(x).to_records()
    first(x, labels=y).loss.backward()


@pytest.mark.parametrize("task", TASKS)
def test_works_where_float64_is_the_default(task):
    x, y = task_data(task)
    torch.set_default_dtype(torch.float64)
    try:
        head = fit(x[:200], y[:200], task).calibrate(x[200:], y[200:], **QUIET)
        assert head.evaluate(x[200:] + 1e-3, y[200:], **QUIET)["coverage_90"] > 0.85
        assert head.drift(x + 3, **QUIET).drifted
        assert len(head.explain(x[:2], **QUIET)) == len(head.select(x + 1, 2, **QUIET)) == 2
        assert len(head.audit()) == 200
        assert len(head.discover(x + 3, **QUIET).groups) == len(x)
        head.update(x[:9], y[:9], unfamiliar=x[:9] + 9, **QUIET).predict(x).credible_interval()
        assert head.predict(x).log_evidence.dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_every_container_gives_the_same_head(tmp_path):
    x, y = blobs(90)
    np.save(tmp_path / "x.npy", x.numpy())
    dataset = torch.utils.data.TensorDataset(x, y)
    expected = fit(x, y).predict(x)
    for inputs, labels in [
        (np.load(tmp_path / "x.npy", mmap_mode="r"), y.numpy()),
        (x.tolist(), y.tolist()),
        (pd.DataFrame(x.numpy()), pd.Series(y)),
        (iter(x), y[:, None]),
        (dataset, None),
        (list(zip(x, y.tolist(), strict=True)), None),
        (torch.utils.data.DataLoader(dataset, batch_size=7), None),
    ]:
        assert_same(fit(inputs, labels).predict(x), expected)
    shuffled = torch.utils.data.DataLoader(dataset, batch_size=7, shuffle=True)
    assert accuracy(fit(shuffled, None).predict(x), y) > 0.95
    with pytest.raises(ValueError, match="shuffles"):
        fit(shuffled, y)


@pytest.mark.parametrize("task", TASKS)
def test_per_position_leaves_out_padding_and_ignored_labels(task):
    x = torch.randn(120, 5, 6)
    y = targets_for(task, x).double()
    y[:, 0], x[:, 0] = -100, math.nan
    lengths = [3 + row % 3 for row in range(120)]
    ragged = [row[:n] for row, n in zip(x, lengths, strict=True)]
    labels = [
        row[:n] for row, n in zip(y if task != "classification" else y.long(), lengths, strict=True)
    ]
    head = fit(ragged, labels, task)
    p = head.predict(ragged)
    assert [len(row) for row in p.decision] == lengths
    assert p.log_evidence.shape == p.mask.shape == (120, 5)
    assert {row[0] for row in p.decision} == {"unfamiliar"}
    with pytest.warns(UserWarning, match="also in fit"):
        found = head.evaluate(ragged, labels, **QUIET)
    assert found["rows"] == sum(lengths) - 120
    assert found["coverage_90"] > 0.85
    assert found["accuracy"] > 0.85 if head.classes else found["rmse"] < 0.6 * float(y[:, 1:].std())
    assert len(head.update(ragged[:9], labels[:9], **QUIET).predict(ragged[:2]).to_records()) == 2


def test_the_head_follows_its_dtype_but_never_drops_below_float32():
    x, y = blobs()
    head = fit(x, y)
    expected = head.predict(x)
    assert head.double().predict(x).probs.dtype == torch.float64
    assert_same(head.half().predict(x), expected)
