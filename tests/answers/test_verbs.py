"""Each verb on a head that judges answers."""

import json

import numpy as np
import pytest
import torch
from answerers import ANSWERERS, attached, inputs_of, made, references_for, texts, unjudged
from samples import QUIET, TOPICS, assert_same, sentences, share, slow
from scipy import stats
from sklearn.metrics import roc_auc_score

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Without references")
# With the usual weights, the layers vary smoothly with the input.
USUAL = {"initializer_range": 0.02}
KINDS = ["gpt2", "spans", "entities", "ctc", "detr", *slow("t5", "whisper", "trocr", "yolos")]


def judged(name, rows, seed):
    """Inputs, and references under which every third answer is wrong. For texts, those on food."""
    inputs, right = inputs_of(name, rows, seed), np.arange(rows) % 3 > 0
    return inputs, references_for(name, inputs, right), right


def by_topic(rows, seed):
    return texts(rows, seed), [row % 3 > 0 for row in range(rows)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", KINDS)
def test_from_a_folder_through_every_verb_and_back(name, tmp_path):
    for part in made(name):
        part.save_pretrained(tmp_path / "model")
    model = natpn.attach(tmp_path / "model", task="answers", generation=ANSWERERS[name][2])
    model.fit(*judged(name, 60, 0)[:2], **QUIET).update(*judged(name, 9, 1)[:2], **QUIET)
    model.calibrate(*judged(name, 40, 2)[:2], **QUIET)
    inputs, references, right = judged(name, 30, 3)
    found, result = model.predict(inputs), model.evaluate(inputs, references)
    assert result["accuracy"] == pytest.approx(2 / 3)
    own = unjudged(name).predict(inputs)
    for metric, p in {"auroc_errors": found, "auroc_errors_own": own}.items():
        assert result[metric] == pytest.approx(roc_auc_score(right, p.confidence), abs=0.01)
    result.save_html(tmp_path / "report.html")
    assert "own probability" in (tmp_path / "report.html").read_text("utf-8")
    assert len(json.loads(json.dumps(found.to_records()))) == len(found.to_pandas()) == 30
    assert found[3:5].items.confidence.tolist() == pytest.approx(
        found.items.confidence[(found.items.owner >= 3) & (found.items.owner < 5)].tolist()
    )
    assert len(model.predict([])) == len(model.predict([]).items) == 0
    assert [len(x["neighbours"]) for x in model.explain(inputs[:2], 2).to_records()] == [2, 2]
    assert len(model.select(inputs, 4)) == 4
    assert 0 < model.drift(inputs).accuracy.value < 1
    assert len(model.audit().to_records()) == 69
    model.save_pretrained(tmp_path / "head")
    loaded = natpn.load(tmp_path / "head")
    assert loaded.predict(inputs).to_records() == found.to_records()
    assert loaded.guarantees == model.guarantees is not None
    assert len(loaded.forget([0, 1]).audit().to_records()) == 67


@pytest.mark.parametrize("name", ["gpt2", "t5", "spans"])
def test_the_head_learns_where_the_model_errs(name):
    model = attached(name).fit(*judged(name, 240, 0)[:2], **QUIET)
    found = model.evaluate(*judged(name, 90, 1)[:2])
    assert found["auroc_errors"] > max(0.8, found["auroc_errors_own"] + 0.1)


def test_without_references_it_says_that_it_is_not_calibrated():
    with pytest.warns(UserWarning, match="own probability, which is not calibrated"):
        model = attached("llama", **USUAL).fit(texts(90, 0), **QUIET)
    assert share(model.predict(sentences(30, ["space"])[0]), "unfamiliar") > 0.8
    assert share(model.predict(texts(60, 1)), "unfamiliar") < 0.2
    model.update(*by_topic(90, 2), **QUIET)
    assert model.evaluate(*by_topic(60, 3))["auroc_errors"] > 0.8


def test_a_reader_of_pictures_whose_files_name_no_processor_class(tmp_path):
    backbone, processor = made("trocr")
    for part in (backbone, processor.image_processor, processor.tokenizer):
        part.save_pretrained(tmp_path)
    model = natpn.attach(tmp_path, task="answers", generation=ANSWERERS["trocr"][2])
    inputs = inputs_of("trocr", 12)
    assert (
        model.fit(inputs, **QUIET).predict(inputs).value == unjudged("trocr").predict(inputs).value
    )


def test_an_answer_with_line_breaks_is_printed_on_one_line():
    p = unjudged("gpt2").predict([{"prompt": texts(1, 0)[0], "answer": "yes\n\nno"}])
    assert p.value == ["yes\n\nno"]
    assert repr(p).splitlines()[1].startswith("yes no ")


def test_silence_and_noise_are_unfamiliar():
    noise = np.random.default_rng(0).normal(0, 0.3, 4000).astype(np.float32)
    model = attached("whisper", init_std=0.02).fit(inputs_of("whisper", 90), **QUIET)
    assert model.predict([0 * noise, noise]).decision == ["unfamiliar"] * 2


def test_the_posterior_is_a_beta_that_widens_as_the_evidence_falls():
    model = attached("llama", **USUAL).fit(*by_topic(240, 0), **QUIET)
    found = model.predict(texts(30, 1) + sentences(30, ["space"])[0])
    right, wrong = found.posterior.concentration1, found.posterior.concentration0
    assert (right + wrong).numpy() == pytest.approx(2 + found.log_evidence.exp().numpy(), rel=1e-4)
    assert found.confidence.numpy() == pytest.approx(stats.beta.mean(right, wrong), abs=1e-5)
    spread = stats.beta.std(right, wrong)
    assert np.median(spread[30:]) > 3 * np.median(spread[:30])


def test_other_decoding_voids_the_guarantees(tmp_path):
    model = attached("gpt2").fit(*by_topic(90, 0), **QUIET).calibrate(*by_topic(90, 1), **QUIET)
    model.save_pretrained(tmp_path)
    assert natpn.load(tmp_path, model.backbone).guarantees is not None
    with pytest.warns(UserWarning, match="decoding {'max_new_tokens': 5}.*{'max_new_tokens': 2}"):
        other = natpn.load(tmp_path, model.backbone, generation={"max_new_tokens": 2})
    model.backbone.generation_config.repetition_penalty = 2.0
    assert other.guarantees is model.guarantees is None
    assert model.calibrate(*by_topic(90, 1), **QUIET).guarantees is not None


@pytest.mark.filterwarnings("ignore")
def test_the_error_is_bounded_among_accepted_answers():
    model = attached("llama").fit(*by_topic(240, 0), **QUIET)
    model.calibrate(*by_topic(600, 1), max_error=0.1, **QUIET)
    found = model.evaluate(*by_topic(600, 2))
    assert found["accepted"] > 0.5
    assert found["accepted_error"] <= 0.1


def is_person(found, _):
    return [x["entity_group"] == "PER" for x in found]


@pytest.mark.filterwarnings("ignore:.*as a whole")
def test_items_of_one_input_do_not_count_as_independent():
    model = attached("entities", judge=is_person).fit(texts(120, 0), [0] * 120, **QUIET)
    many = texts(400, 1)
    model.calibrate(many, [0] * 400, max_error=0.05, **QUIET)
    found = model.evaluate(texts(200, 2), [0] * 200)
    assert found["item_accepted"] > 0.12
    assert found["item_accepted_error"] <= 0.05
    # The same words in twelve long texts prove little: the next text may be wrong throughout.
    few = [" ".join(many[start::12]) for start in range(12)]
    with pytest.raises(ValueError, match="needs at least 45 labelled inputs"):
        model.calibrate(few, [0] * 12, max_error=0.05, false_alarm=0.2, **QUIET)


def test_the_report_marks_doubtful_words_and_keeps_them_text(tmp_path):
    model = attached("entities", judge=is_person).fit(texts(120, 0), [0] * 120, **QUIET)
    inputs = [f"<b>{text}" for text in texts(30, 1)]
    model.evaluate(inputs, [0] * 30).save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count(": LOC]</bdi></mark>") > 3 * page.count(": PER]</bdi></mark>")
    assert "<b>" not in page
    assert "&lt;b&gt;" in page


def test_a_long_answer_keeps_no_more_than_a_short_one(tmp_path):
    sizes = []
    for tokens in (2, 30):
        settings = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        model = attached("llama", settings, max_position_embeddings=99)
        model.fit(*by_topic(30, 0), **QUIET).save_pretrained(folder := tmp_path / str(tokens))
        sizes.append(sum(path.stat().st_size for path in folder.glob("*.safetensors")))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)


@pytest.mark.parametrize("name", ["llama", "entities", "ctc", "detr"])
def test_a_model_in_half_precision(name):
    backbone, processor = made(name)
    options = {"processor": processor, "generation": ANSWERERS[name][2]}
    model, inputs = natpn.attach(backbone.bfloat16(), "answers", **options), inputs_of(name, 30)
    found = model.fit(inputs, [True, False] * 15, **QUIET).predict(inputs)
    assert found.confidence.isfinite().all()
    assert found.items.confidence.isfinite().all()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("export_onnx", lambda model: model.export_onnx("model.onnx", ["tea"])),
        ("forward", lambda model: model(torch.ones(1, 3, dtype=torch.long))),
        ("unfreeze", lambda model: model.unfreeze()),
        ("refresh", lambda model: model.refresh(TOPICS["food"])),
        ("train_backbone", lambda model: model.fit(*by_topic(30, 0), train_backbone=True)),
        ("an ensemble", lambda model: natpn.ensemble([model, model])),
        ("a head without its backbone", lambda model: model.head),
        ("label_sets", lambda model: model.predict("tea").label_sets()),
        ("interval", lambda model: model.predict("tea").interval()),
        ("remove_labels", lambda model: model.remove_labels([True])),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_does_not_apply_is_refused_by_name(name, call):
    model = unjudged("gpt2")
    before = model.predict(texts(3, 0))
    with pytest.raises(ValueError, match=f"{name} does not apply"):
        call(model)
    assert_same(model.predict(texts(3, 0)), before)
