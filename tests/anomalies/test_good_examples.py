"""task="anomaly" on features, texts and sound."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers
from samples import QUIET, blobs, count_calls, mlp, sentences, share, text_model, tokenizer

import natpn_head as natpn

GOOD, FRESH = blobs(300, classes=2)[0], blobs(2000, classes=2, seed=1)[0]
BAD = blobs(300, classes=3, seed=2)[0][2::3]


@pytest.fixture
def head():
    return natpn.NatPNHead("anomaly").fit(GOOD, **QUIET)


@pytest.mark.parametrize("width", [8, 128])
def test_familiarity_is_a_p_value_and_another_kind_is_flagged(width):
    good, fresh = (blobs(1000, width, 2, seed, gap=12)[0] for seed in (0, 1))
    head = natpn.NatPNHead("anomaly").fit(good, **QUIET)
    p = head.predict(fresh)
    assert 0.02 < share(p, "unfamiliar") < 0.07
    assert p.familiarity.mean() == pytest.approx(0.5, abs=0.06)
    assert share(head.predict(blobs(300, width, 3, 2, gap=12)[0][2::3]), "unfamiliar") > 0.95


def test_calibrate_keeps_its_budget(head):
    rates = []
    for rows in torch.arange(2000).split(100):
        head.calibrate(FRESH[rows], false_alarm=0.1, **QUIET)
        rates.append(share(head.predict(FRESH), "unfamiliar"))
    assert head.guarantees == {"false_alarm": 0.1, "max_error": None}
    assert np.mean(rates) == pytest.approx(0.1, abs=0.015)


def test_records_hold_only_the_evidence(head):
    p = head.predict(torch.cat([GOOD[:1], GOOD[:1] * torch.nan]))
    assert list(p.to_records()[0]) == ["familiarity", "decision", "log_evidence"]
    assert p.decision == ["accept", "unfamiliar"]
    assert repr(p).split()[:2] == ["familiarity", "decision"]
    assert p.to_pandas().shape == (2, 4)
    assert (p.probs, p.confidence, p.classes, p.anomaly_map, head.classes) == (None,) * 5
    assert head.predict(GOOD[:0]).to_records() == []
    assert list(head(GOOD[:2])) == ["log_evidence"]


@pytest.mark.parametrize(
    "asked",
    [
        lambda head, p: p.value,
        lambda head, p: p.aleatoric,
        lambda head, p: p.epistemic,
        lambda head, p: p.posterior,
        lambda head, p: p.predictive,
        lambda head, p: p.interval(),
        lambda head, p: p.credible_interval(),
        lambda head, p: p.label_sets(),
        lambda head, p: p.at_picture_size(),
        lambda head, p: head.relabel({0: "a"}),
        lambda head, p: head.rename_labels({"a": "b"}),
        lambda head, p: head.remove_labels("a"),
        lambda head, p: head.calibrate(FRESH, max_error=0.1),
        lambda head, p: head(GOOD, torch.zeros(300)),
        lambda head, p: head.fit(GOOD, ["good", "bad"] * 150),
        lambda head, p: head.update(GOOD, [0, 1] * 150),
        lambda head, p: head.evaluate(FRESH, BAD),
        lambda head, p: head.fit(GOOD.view(-1, 3, 8)),
        lambda head, p: natpn.NatPNHead("anomaly", natpn.HeadConfig.paper()).fit(GOOD),
        lambda head, p: natpn.attach(mlp(8), "anomaly").fit(GOOD, train_backbone=True),
        lambda head, p: natpn.attach(mlp(8), "anomaly", pooling="none").fit(GOOD),
        lambda head, p: natpn.NatPNHead().fit(GOOD, ["good"] * 300),
        lambda head, p: natpn.NatPNHead().fit(GOOD),
    ],
)
def test_what_needs_labels_says_so(head, asked):
    with pytest.raises(ValueError, match='task="anomaly"'):
        asked(head, head.predict(GOOD[:2]))


def test_one_label_for_all_is_no_label_and_several_carried_ones_are_doubted(head):
    expected = head.predict(FRESH).log_evidence
    assert torch.equal(head.fit(GOOD, ["good"] * 300).predict(FRESH).log_evidence, expected)
    frame = pd.DataFrame(GOOD.numpy()).assign(label=["good", "crack"] * 150)
    with pytest.warns(UserWarning, match="'good', 'crack'"):
        head.fit(frame)
    torch.testing.assert_close(head.predict(FRESH).log_evidence, expected)


def test_update_and_forget(head):
    assert share(head.predict(BAD[50:]), "unfamiliar") > 0.7
    head.update(BAD[:50], ids=[f"new {i}" for i in range(50)])
    assert share(head.predict(BAD[50:]), "unfamiliar") < 0.25
    assert head.explain(BAD[:1])[0].neighbours[0].id == "new 0"
    head.forget([f"new {i}" for i in range(50)])
    assert share(head.predict(BAD[50:]), "unfamiliar") > 0.7
    assert share(head.refresh(BAD).update(BAD[:1]).predict(GOOD), "unfamiliar") > 0.7


def test_known_bad_examples_help(head):
    near = FRESH[:400] + torch.eye(8)[0] * 2.5
    before = head.evaluate(FRESH[400:], unfamiliar=near[100:])["auroc"]
    head.update([], unfamiliar=near[:100])
    assert head.evaluate(FRESH[400:], unfamiliar=near[100:])["auroc"] > before + 0.03


def test_review(head):
    why = head.explain(BAD[:1] * 2)[0]
    assert (why.value, why.decision, why.neighbours[0].label) == (None, "unfamiliar", None)
    assert not head.drift(FRESH[:200], level=0.01)
    moved = head.drift(traffic := torch.cat([FRESH[:300], BAD]))
    assert moved
    assert moved.accuracy is None
    assert moved.unfamiliar_share.value == pytest.approx(0.25, abs=0.07)
    assert np.mean(np.array(head.discover(traffic).groups[300:]) == 0) > 0.7
    assert len(head.select(traffic, 5)) == 5
    first = head.update(GOOD[:1] + 6, ids=["odd"]).audit()[0]
    assert (first.id, first.problem, first.label) == ("odd", "stray", None)


def test_evaluate(head, tmp_path):
    from sklearn.metrics import roc_auc_score

    found = head.evaluate(FRESH[:200], unfamiliar=BAD)
    p = head.predict(torch.cat([FRESH[:200], BAD]))
    assert found["auroc"] == pytest.approx(roc_auc_score([1] * 200 + [0] * 100, p.log_evidence))
    assert found["false_alarms"] == share(p[:200], "unfamiliar")
    assert found["unfamiliar_rejected"] == share(p[200:], "unfamiliar")
    assert "auroc_knn" in found
    alone = head.evaluate(FRESH[:9])
    assert "give some bad inputs" in alone.verdict
    alone.save_html(tmp_path / "report.html")
    assert "Predicted" not in (tmp_path / "report.html").read_text()


def test_saving_ensembles_and_onnx(head, tmp_path):
    p = head.calibrate(FRESH[:100]).predict(asked := torch.cat([FRESH[100:120], BAD[:9]]))
    head.save_pretrained(tmp_path / "head")
    again = natpn.load(tmp_path / "head")
    assert again.predict(asked).to_records() == p.to_records()
    assert again.guarantees == head.guarantees
    both = natpn.ensemble([head, again]).predict(asked)
    torch.testing.assert_close(both.log_evidence, p.log_evidence + np.log(2))
    head.export_onnx(tmp_path / "head.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "head.onnx")
    assert [x.name for x in session.get_outputs()] == ["log_evidence", "familiarity", "decision"]
    names = json.loads(session.get_modelmeta().custom_metadata_map["decisions"])
    assert [names[x] for x in session.run(None, {"features": asked.numpy()})[2]] == p.decision


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_very_few_rows_work_with_a_warning(rows):
    with pytest.warns(UserWarning, match="held out|constant"):
        head = natpn.NatPNHead("anomaly").fit(GOOD[:rows])
    assert head.predict(FRESH[:5]).log_evidence.isfinite().all()


def test_texts_are_read_once():
    backbone = text_model(num_hidden_layers=3)
    model = natpn.attach(backbone, task="anomaly", processor=tokenizer())
    calls = count_calls(backbone)
    model.fit(sentences(200, ("food",))[0], **QUIET)
    assert sum(calls) < 220
    good, bad = (sentences(60, (topic,), seed=1)[0] for topic in ("food", "space"))
    assert model.evaluate(good, unfamiliar=bad, **QUIET)["auroc"] > 0.95
    assert share(model.head.predict(model.embed(bad)), "unfamiliar") > 0.7
    assert natpn.pipeline(model)(bad[0])[0]["decision"] == "unfamiliar"


def test_sound():
    sizes = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4), "hidden_size": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    backbone = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes))
    random, time = np.random.default_rng(0), np.arange(800, dtype=np.float32)

    def hums(count, pitch):
        return [
            np.sin(pitch * time + random.uniform(0, 6)) + random.normal(0, 0.1, 800)
            for _ in range(count)
        ]

    model = natpn.attach(backbone, task="anomaly").fit(hums(60, 0.2), **QUIET)
    assert model.evaluate(hums(20, 0.2), unfamiliar=hums(20, 0.9), **QUIET)["auroc"] > 0.95
