import shutil

import numpy as np
import pytest
import torch
from samples import (
    QUIET,
    TASKS,
    blobs,
    pictures,
    sentences,
    task_data,
    text_model,
    tokenizer,
    vision_model,
)
from sklearn import metrics as truth
from sklearn.neighbors import NearestNeighbors

import natpn_head as natpn
from natpn_head import NatPNHead
from natpn_head.evaluation import metrics


def test_metrics_agree_with_scikit_learn():
    x, y = blobs(1200, 160, classes=4, gap=4)
    train, test, others = x[:600][y[:600] < 3], x[600:][y[600:] < 3], x[y == 3]
    labels = y[:600][y[:600] < 3]
    head = NatPNHead().fit(train, labels, **QUIET)
    found, p = head.evaluate(test, labels, others, **QUIET), head.predict(test)
    assert found["accuracy"] == pytest.approx(truth.accuracy_score(labels, p.value))
    assert found["log_loss"] == pytest.approx(truth.log_loss(labels, p.probs), rel=1e-4)
    both, is_familiar = torch.cat([test, others]), torch.arange(750) < 450
    assert found["auroc"] == pytest.approx(
        truth.roc_auc_score(is_familiar, head.predict(both).log_evidence), abs=1e-4
    )
    distances = NearestNeighbors(n_neighbors=1, metric="cosine").fit(train).kneighbors(both)[0]
    assert found["auroc_knn"] == pytest.approx(
        truth.roc_auc_score(is_familiar, -distances), abs=1e-3
    )
    assert "auroc_max_softmax" in repr(found)


def test_small_cases_by_hand():
    assert metrics.auroc([1, 2], [2, 0]) == 0.625
    assert metrics.ece([0.9, 0.9, 0.5, 0.5], [1, 1, 1, 0]) == pytest.approx(0.05)
    assert metrics.risks([3, 1, 2, 2], [0, 1, 1, 0]).tolist() == pytest.approx(
        [0, 0.25, 1 / 3, 0.5]
    )


def test_hidden_classes_stand_in_for_unfamiliar_inputs():
    x, y = blobs(900, classes=6, gap=10)
    head = NatPNHead().fit(x[:600], y[:600], **QUIET)
    before = head.predict(x).to_records()
    found = head.evaluate(x[600:], y[600:], **QUIET)
    assert found["auroc"] > 0.9
    assert {"auroc_max_softmax", "auroc_mahalanobis", "auroc_knn"} < set(found)
    assert "hidden classes" in found.verdict
    assert head.predict(x).to_records() == before
    two = NatPNHead().fit(x[:600], y[:600] % 2, **QUIET).evaluate(x[600:], y[600:] % 2, **QUIET)
    assert "auroc" not in two
    assert "not measured" in two.verdict


def test_it_says_when_a_baseline_wins():
    x, y = blobs(900, 40, classes=5, gap=8)
    head = NatPNHead(config=natpn.HeadConfig.paper(epochs=20)).fit(x[:600], y[:600], **QUIET)
    assert "A free baseline wins" in head.evaluate(x[600:], y[600:], **QUIET).verdict


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_a_report(task, tmp_path):
    x, y = task_data(task)
    NatPNHead(task).fit(x[:200], y[:200], **QUIET).evaluate(x[200:], y[200:], **QUIET).save_html(
        tmp_path / "r.html"
    )
    page = (tmp_path / "r.html").read_text()
    assert ("<h2>Intervals</h2>" in page) == (
        task not in ("classification", "multilabel", "ordinal")
    )
    assert "http" not in page.replace("http-equiv", "").partition("base64")[0]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_report_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    markup, label = "<img src=x onerror=\"document.title='ran'\"></td><script>", "<b>food</b>"
    texts, labels = sentences(150)
    labels = [label if name == "food" else name for name in labels]
    model = natpn.attach(text_model(), processor=tokenizer()).fit(
        texts[:100], labels[:100], **QUIET
    )
    found = model.evaluate(
        [*texts[100:], markup], [*labels[100:], label], sentences(30, ["space"])[0], **QUIET
    )
    found.save_html(tmp_path / "texts.html")
    seeing = natpn.attach(vision_model()).fit(*pictures(), **QUIET)
    seeing.evaluate(*pictures(20, seed=1), **QUIET).save_html(tmp_path / "images.html")
    with sync_playwright() as playwright:
        page, requests = (
            playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(),
            [],
        )
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "texts.html").as_uri())
        assert page.inner_text("#verdict") == found.verdict
        assert markup in page.locator(".input").all_inner_texts()
        assert label in page.inner_text("#classes")
        assert page.locator("script, b, .input img").count() == 0
        page.set_viewport_size({"width": 380, "height": 700})
        page.goto((tmp_path / "images.html").as_uri())
        assert page.locator(".input img").count() >= 12
        assert np.min(page.evaluate("[...document.images].map(image => image.naturalWidth)")) > 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert [url for url in requests if not url.startswith(("data:", "file:"))] == []
