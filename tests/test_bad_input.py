import math

import numpy as np
import pytest
import torch
from samples import QUIET, TASKS, accuracy, assert_same, blobs, count_calls, mlp, task_data

import natpn_head as natpn
from natpn_head import HeadConfig, NatPNHead


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        ("classification", [0, 1, 0], "4 inputs but 3 labels"),
        ("classification", ["a"] * 4, "at least two classes"),
        ("classification", None, "labels are missing"),
        ("classification", ["a", "b", None, "a"], "row 2 is missing"),
        ("classification", [0, 1, 1, math.nan], "row 3 is missing"),
        ("classification", [0, 0.5, 1, 1], "row 1 is not a class"),
        ("classification", ["a", 1, "b", "a"], "another type"),
        ("multilabel", ["a", "b", "a", "b"], "row 0.*list of labels"),
        ("count", [1, 2, -1, 0], "row 2.*negative"),
        ("count", [1, 2.5, 1, 0], "row 1.*whole"),
        ("regression", [1.0, math.inf, 2, 3], "row 1.*infinite"),
        ("regression", [1.0, 2, "high", 3], "row 2"),
        ("regression", [[1, 2], [1, 2], [3], [1, 2]], "row 2"),
        ("angle", [0, 90, 180, 270], "radians"),
    ],
)
def test_bad_labels_are_refused_before_the_backbone_runs(task, labels, message):
    backbone = mlp()
    calls = count_calls(backbone)
    with pytest.raises(ValueError, match=message):
        natpn.attach(backbone, task).fit(torch.randn(4, 6), labels)
    assert not calls


@pytest.mark.parametrize("width", [8, 200])
def test_features_too_small_for_float32_count_as_constant(width):
    x, y = blobs(60, width)
    with pytest.warns(UserWarning, match="constant|held out") as caught:
        assert NatPNHead().fit(1e-30 * x, y, **QUIET).predict(1e-30 * x).probs.isfinite().all()
    assert any("constant" in str(warning.message) for warning in caught)


def test_a_class_with_one_row_works_and_warns():
    x, y = blobs(91, classes=4, gap=12)
    kept = (y < 3) | (torch.arange(91) == 3)
    with pytest.warns(UserWarning, match="single row: 3"):
        head = NatPNHead().fit(x[kept], y[kept], **QUIET)
    assert head.classes == [0, 1, 2, 3]
    assert accuracy(head.predict(x[y < 3]), y[y < 3]) > 0.95


@pytest.mark.parametrize("config", [None, HeadConfig.paper(epochs=2)])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("rows", "width"), [(2, 1), (3, 200), (12, 6)])
def test_very_few_rows_work_and_warn(task, rows, width, config):
    x, labels = torch.randn(rows, width), torch.arange(rows) % 2
    with pytest.warns(UserWarning, match="held out|single row") as caught:
        head = NatPNHead(task, config).fit(
            x,
            [["a"], ["b"]] * (rows // 2) + [[]] * (rows % 2) if task == "multilabel" else labels,
            **QUIET,
        )
    assert any("it takes 19" in str(warning.message) for warning in caught)
    p = head.predict(torch.cat([x, 100 * x]))
    assert p.familiarity.min() > 0.05
    assert all(field.isfinite().all() for field in (p.log_evidence, p.aleatoric, p.epistemic))


@pytest.mark.parametrize("width", [8, 400])
def test_constant_and_duplicate_features_work(width):
    x, y = blobs(160, width, gap=12)
    x = torch.cat([x, x[:, :3], torch.full((160, 2), 1.3)], 1)
    assert accuracy(NatPNHead().fit(x[:60], y[:60], **QUIET).predict(x[60:]), y[60:]) > 0.95


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_all_constant_features_warn(value):
    with pytest.warns(UserWarning, match="constant|held out") as caught:
        head = NatPNHead().fit(torch.full((40, 200), value), [0, 1] * 20, **QUIET)
    assert any("constant" in str(warning.message) for warning in caught)
    assert head.predict(torch.full((200,), value)).probs[0].tolist() == pytest.approx(
        [0.5, 0.5], abs=0.05
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_an_unreadable_row_is_named_in_fit_and_unfamiliar_in_predict(task, bad):
    x, y = task_data(task, 100)
    spoilt = x.clone()
    spoilt[[3, 7], 2] = bad
    head = NatPNHead(task).fit(x, y, **QUIET)
    clean = head.predict(x)
    with pytest.raises(ValueError, match="rows 3, 7"):
        head.fit(spoilt, y, **QUIET)
    p = head.predict(spoilt)
    assert p[[3, 7]].decision == ["unfamiliar"] * 2
    torch.testing.assert_close(p[3].epistemic, head.predict(1e5 * x[3]).epistemic)
    assert p[8:].to_records() == clean[8:].to_records()


@pytest.mark.parametrize("task", TASKS)
def test_no_inputs(task):
    head = NatPNHead(task).fit(*task_data(task, 100), **QUIET)
    for nothing in ([], np.zeros((0, 6))):
        p = head.predict(nothing)
        assert (len(p), len(p.value), p.decision, p.to_records()) == (0, 0, [], [])
        assert len(p.label_sets(0.9) if head.classes else p.interval(0.9)[0]) == 0
        assert "decision" in repr(p)
    with pytest.raises(ValueError, match="no inputs"):
        head.fit([], [])


def test_verbs_before_fit_say_so(tmp_path):
    head, x = NatPNHead(), torch.zeros(2, 3)
    for verb in (head.predict, head.drift, head.calibrate, head.update, head.refresh, head):
        with pytest.raises(RuntimeError, match="not fitted"):
            verb(x)
    with pytest.raises(RuntimeError, match="not fitted"):
        head.save_pretrained(tmp_path)


def test_wrong_shapes_are_named():
    x, y = blobs(60)
    head = NatPNHead().fit(x, y, **QUIET)
    with pytest.raises(ValueError, match=r"7 wide.*fitted on 8"):
        head.predict(x[:, :7])
    with pytest.raises(ValueError, match=r"7 wide.*fitted on 8"):
        head.update(x[:, :7], y, **QUIET)
    with pytest.raises(ValueError, match="Row 1 has shape"):
        head.predict([[0.0] * 8, [0.0] * 7])
    with pytest.raises(ValueError, match="attach"):
        head.predict(["a text"])
    with pytest.raises(ValueError, match="indices"):
        head(x, labels=y + 1)


def test_limits_are_refused_with_their_reason():
    with pytest.raises(ValueError, match="8,192"):
        NatPNHead().fit(torch.zeros(4, 9000), [0, 1, 0, 1], **QUIET)
    with pytest.raises(ValueError, match="10,000"):
        NatPNHead().fit(torch.zeros(10_001, 1), range(10_001), **QUIET)


@pytest.mark.parametrize(
    "settings", [{"flow": "spline"}, {"budget": 3}, {"epochs": 0}, {"seed": 0.5}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        HeadConfig(**settings)


@pytest.mark.parametrize("verb", ["fit", "update"])
def test_an_interrupted_verb_leaves_the_earlier_head(verb):
    backbone, (x, y) = mlp(8), blobs(120)
    model = natpn.attach(backbone).fit(x, y, **QUIET)
    before, calls = model.predict(x), count_calls(backbone)

    def interrupt(*_):
        if len(calls) > 2:
            raise KeyboardInterrupt

    hook = backbone.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        getattr(model, verb)(x, y + 5, **QUIET)
    hook.remove()
    assert model.classes == [0, 1, 2]
    assert_same(model.predict(x), before, 0)
