"""A kept classifier's confidence comes from a verifier, once labels show where it errs."""

import numpy as np
import onnxruntime
import pytest
import torch
from samples import QUIET, assert_same, blobs, mlp
from sklearn.metrics import roc_auc_score

import natpn_head as natpn


def rows(count, seed):
    """In one of three clusters the true label is not the one that the classifier gives."""
    x, cluster = blobs(count, 6, seed=seed)
    own = classifier()(x).argmax(1)
    return x, torch.where(cluster == 0, (own + 1) % 3, own), own, cluster > 0


def classifier():
    torch.manual_seed(0)
    return mlp()


@pytest.fixture(scope="module")
def model():
    return natpn.attach(classifier(), keep_classifier=True).fit(*rows(300, 0)[:2], **QUIET)


def test_it_finds_its_errors_and_keeps_its_labels(model):
    x, _, own, right = rows(300, 1)
    found = model.predict(x)
    assert found.value == own.tolist()
    assert roc_auc_score(right, found.confidence) > 0.98
    assert found.confidence[~right].median() < 0.1
    torch.testing.assert_close(found.confidence, found.probs[range(300), own])
    torch.testing.assert_close(found.probs.sum(1), torch.ones(300))
    assert all(label in found for label, found in zip(own, found.label_sets(), strict=True))


def test_the_bound_accepts_only_where_it_is_right(tmp_path):
    model = natpn.attach(classifier(), keep_classifier=True).fit(*rows(300, 0)[:2], **QUIET)
    model.calibrate(*rows(600, 2)[:2], max_error=0.05, **QUIET)
    x, y, _, _ = rows(900, 3)
    found = model.evaluate(x, y)
    assert found["accepted"] > 0.55
    assert found["accepted_error"] <= 0.05
    model.save_pretrained(tmp_path)
    assert_same(natpn.load(tmp_path, model.backbone).predict(x), model.predict(x), 1e-6)


def test_labels_may_come_later():
    model = natpn.attach(classifier(), keep_classifier=True).fit(rows(300, 0)[0], **QUIET)
    test, _, _, right = rows(300, 1)
    assert roc_auc_score(right, model.predict(test).confidence) < 0.9
    model.update(*rows(150, 4)[:2], **QUIET)
    assert roc_auc_score(right, model.predict(test).confidence) > 0.98


@pytest.mark.slow
def test_an_exported_graph_gives_the_same_confidence(model, tmp_path):
    x = rows(20, 1)[0]
    model.export_onnx(tmp_path / "model.onnx", x[:2])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(["confidence"], {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(found, model.predict(x).confidence, atol=1e-3)


@pytest.mark.slow
def test_onnx_runtime_gives_the_same_confidence(model, tmp_path):
    model.save_pretrained(tmp_path)
    faster, x = natpn.load(tmp_path, model.backbone, backend="onnx"), rows(20, 1)[0]
    assert_same(faster.predict(x), model.predict(x))
