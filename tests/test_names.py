"""Classes from names. The backbone is a real BERT, whose words of one topic are made to lie close."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from samples import (
    QUIET,
    TOPICS,
    accuracy,
    assert_same,
    count_calls,
    pictures,
    sentences,
    share,
    text_model,
    tokenizer,
    topic_model,
    vision_model,
)
from torch.nn.functional import normalize

import natpn_head as natpn
from natpn_head.evaluation.metrics import auroc

pytestmark = pytest.mark.filterwarnings("ignore:This head knows", "ignore:This backbone is not")
NAMES = {"food": "bread soup", "sport": "ball goal", "money": "bank loan"}
TEXTS, LABELS = sentences(90)
FRESH, TRUTH = sentences(90, seed=1)
OTHERS = sentences(30, ("space",), seed=2)[0]


def attach(**options):
    return natpn.attach(topic_model(), processor=tokenizer(), **options)


def separation(model):
    return auroc(*(model.predict(x, **QUIET).log_evidence for x in (FRESH, OTHERS)))


def test_names_alone_answer_and_rank_as_the_cosine_does():
    model, texts = attach().fit(names=NAMES), FRESH + OTHERS
    cosines = normalize(model.embed(texts)) @ normalize(model.embed(list(NAMES.values()))).T
    p = model.predict(texts)
    assert model.classes == list(NAMES)
    assert p.value == [model.classes[i] for i in cosines.argmax(1)]
    assert (p.log_evidence[cosines.amax(1).argsort()].diff() > -1e-4).all()
    assert accuracy(p[:90], TRUTH) > 0.9


def test_a_head_without_rows_says_what_it_lacks_until_it_is_calibrated(tmp_path):
    with pytest.warns(UserWarning, match="not calibrated, and it has no threshold"):
        attach().fit(names=NAMES).save_pretrained(tmp_path)
    model = natpn.load(tmp_path)
    with pytest.warns(UserWarning, match="no threshold"):
        assert share(model.predict(OTHERS), "accept") == 1
    with pytest.warns(UserWarning, match="confidence stays uncalibrated"):
        model.calibrate(TEXTS)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert share(model.predict(OTHERS), "unfamiliar") > 0.9
        assert share(model.predict(FRESH), "unfamiliar") < 0.15


def test_labels_calibrate_the_confidence_of_a_head_without_rows():
    noisy = [label if row % 2 else "money" for row, label in enumerate(LABELS)]
    model = attach().fit(names=NAMES)
    assert model.predict(FRESH).confidence.mean() > 0.9
    right = accuracy(model.predict(TEXTS), noisy)
    assert model.calibrate(TEXTS, noisy).predict(FRESH).confidence.mean() == pytest.approx(
        right, abs=0.1
    )


def test_traffic_with_another_topic_sharpens_poor_names():
    poor = {"food": "bread", "sport": "ball ball soup soup tax", "money": "bank"}
    alone, traffic = attach().fit(names=poor), sentences(200, tuple(TOPICS), seed=3)[0]
    sharpened = attach().fit(traffic, names=poor, **QUIET)
    assert accuracy(alone.predict(FRESH), TRUTH) < 0.9
    assert accuracy(sharpened.predict(FRESH), TRUTH) > 0.97
    assert separation(sharpened) > 0.97
    assert_same(alone.update(traffic, **QUIET).predict(FRESH), sharpened.predict(FRESH))


@pytest.mark.parametrize("rows", [21, 90])
def test_only_real_rows_are_held_out(rows):
    model = attach().fit(TEXTS[:rows], LABELS[:rows], names=NAMES | {"space": "moon"}, **QUIET)
    assert len(model._head.calibration.evidence) == rows


def test_a_name_fades_as_the_rows_grow():
    swapped = {"food": "ball", "sport": "bank", "money": "bread"}
    assert accuracy(attach().fit(TEXTS[:3], LABELS[:3], names=swapped).predict(FRESH), TRUTH) < 0.5
    with pytest.warns(UserWarning, match="names alone class only"):
        model = attach().fit(TEXTS, LABELS, names=swapped, **QUIET)
    assert accuracy(model.predict(FRESH), TRUTH) == 1


def test_update_adds_a_class_by_its_name_alone(tmp_path):
    model = attach().fit(TEXTS, LABELS, **QUIET)
    assert share(model.predict(OTHERS), "accept") < 0.1
    model.update(names={"space": ["moon star", "mars sun"]}).save_pretrained(tmp_path)
    model = natpn.load(tmp_path)
    p = model.predict(OTHERS)
    assert np.mean((p.value == "space") & (p.decision == "accept")) > 0.6
    assert accuracy(model.predict(FRESH), TRUTH) > 0.95
    assert model.update(TEXTS[:1], LABELS[:1], ids=["new"]).classes == [*sorted(NAMES), "space"]
    assert share(model.remove_labels("space").predict(OTHERS), "accept") < 0.1


def test_from_names_through_select_to_a_usual_head():
    traffic, labels = sentences(160, tuple(TOPICS), seed=3)
    model = attach().fit(traffic, names=NAMES, **QUIET)
    picks = model.select(traffic, 6)
    assert {labels[row] for row in picks} == set(NAMES)
    for verb in (model.audit, lambda: model.discover(traffic)):
        with pytest.raises(ValueError, match="needs labelled rows"):
            verb()
    assert "named classes" in model.explain(FRESH[0])[0].reason
    assert model.evaluate(FRESH, TRUTH, OTHERS)["auroc"] > 0.95
    model.update([traffic[row] for row in picks], [labels[row] for row in picks])
    assert len(model.update(TEXTS, LABELS, **QUIET).audit()) == 96
    assert share(model.predict(OTHERS), "unfamiliar") > 0.9


def test_names_follow_their_classes_through_corrections():
    model = attach().fit(names=NAMES | {"space": "moon star"})
    model.remove_labels("food").rename_labels({"sport": "other", "space": "other"})
    assert model.predict(["cash fee", "team race", "orbit comet"]).value == [
        "money",
        "other",
        "other",
    ]
    model.update(names={"money": "rice cake"})
    assert model.predict("salt tea").value == ["money"]


def test_forget_reaches_unlabelled_inputs():
    model = attach().fit(TEXTS, names=NAMES, groups=np.arange(90) % 2, **QUIET)
    model.forget(ids=[0], groups=[1])
    assert_same(model.predict(FRESH), attach().fit(TEXTS[2::2], names=NAMES).predict(FRESH))


def test_known_strays_count_beside_names_alone():
    model = attach().fit(names=NAMES)
    near = ["bread moon star", "soup mars sun", "ball moon sun"]
    gap = model.predict(near).log_evidence - model.predict(FRESH[0]).log_evidence
    model.update(unfamiliar=near)
    assert (model.predict(near).log_evidence - model.predict(FRESH[0]).log_evidence < gap - 1).all()


@pytest.mark.parametrize(
    "names", [True, ["soup_rice", "team_cup"], pd.Series(["soup_rice", "team_cup"])]
)
def test_labels_can_be_their_own_names(names):
    model = attach().fit(["bread", "ball"], ["soup_rice", "team_cup"], names=names)
    spelt = attach().fit(
        ["bread", "ball"], model.classes, names={x: x.replace("_", " ") for x in model.classes}
    )
    assert_same(model.predict(FRESH), spelt.predict(FRESH))


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_a_two_tower_model_gives_its_own_logits(kind, tmp_path):
    small = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text = small | {"vocab_size": 40, "eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 0}
    config = getattr(transformers, f"{kind}Config")(
        text_config=text, vision_config=small | {"image_size": 32, "patch_size": 8}
    )
    towers, words = getattr(transformers, f"{kind}Model")(config).eval(), tokenizer()
    towers.logit_scale.data.fill_(3.0)
    for part in (towers, words, transformers.CLIPImageProcessor(size=32, crop_size=32)):
        part.save_pretrained(tmp_path / "towers")
    natpn.attach(tmp_path / "towers").fit(names=NAMES).save_pretrained(tmp_path / "head")
    model, pixels = natpn.load(tmp_path / "head"), torch.randn(12, 3, 32, 32)
    model.update(names={"space": "moon"})
    length = config.text_config.max_position_embeddings
    tokens = words(
        [*NAMES.values(), "moon"], padding="max_length", max_length=length, return_tensors="pt"
    )
    own = towers(**tokens, pixel_values=pixels).logits_per_image.log_softmax(1)
    torch.testing.assert_close(model.predict(pixels)._scores.estimate, own, atol=1e-3, rtol=1e-3)
    images, colours = pictures(45)
    model.update(images, colours, names=True, **QUIET)
    assert accuracy(model.predict(pictures(30, seed=1)[0]), colours[:30]) > 0.9


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (natpn.NatPNHead, {}, "features cannot read names"),
        (lambda: natpn.attach(vision_model()), {}, "cannot read names"),
        (lambda: attach(task="regression"), {}, "does not go with task"),
        (lambda: attach(config=natpn.HeadConfig.paper()), {}, "paper's recipe"),
        (attach, {"train_backbone": True}, "train_backbone"),
        (attach, {"names": []}, "empty"),
        (attach, {"names": ["bread"]}, "two classes"),
        (attach, {"names": {"a": "bread", "b": " "}}, "no words for 'b'"),
        (attach, {"names": True, "inputs": ["tea", "net"], "labels": [0, 1]}, "have none"),
        (attach, {"inputs": ["tea", "net"], "labels": [0, 1]}, "another type"),
    ],
)
def test_what_cannot_use_names_is_refused(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make().fit(**{"names": NAMES} | arguments)


def test_a_backbone_that_cannot_read_names_is_refused_before_it_reads_the_rows():
    backbone = vision_model()
    calls = count_calls(backbone.conv1)
    with pytest.raises(ValueError, match="two-tower"):
        natpn.attach(backbone).fit(*pictures(45), names=True)
    assert sum(calls) < 10


def test_doubtful_backbones_and_spellings_are_warned_of():
    with pytest.warns(UserWarning, match="not known as a sentence encoder"):
        natpn.attach(text_model(), processor=tokenizer()).fit(names=NAMES)
    with pytest.warns(UserWarning, match="'Food' have a name but no row, and 'food' rows but no"):
        attach().fit(TEXTS, LABELS, names=["Food", "sport", "money"], **QUIET)


@pytest.mark.slow
def test_a_head_with_names_runs_in_onnx_runtime(tmp_path):
    model = attach().fit(sentences(60, tuple(TOPICS))[0], names=NAMES | {"space": "moon"}, **QUIET)
    for rows in (0, 15):
        if rows:
            model.update(TEXTS[:rows], LABELS[:rows])
        model.export_onnx(tmp_path / "model.onnx")
        model.save_pretrained(tmp_path / "head")
        assert_same(
            natpn.load(tmp_path / "head", backend="onnx").predict(FRESH), model.predict(FRESH)
        )
