"""What counts as a right answer, and what bad references, judges and inputs lead to."""

import numpy as np
import pandas as pd
import pytest
from answerers import attached, inputs_of, made, references_for, texts, unjudged
from samples import QUIET, assert_same, count_calls, mlp, text_model, tokenizer

import natpn_head as natpn
from natpn_head.data.answers import Answer

pytestmark = pytest.mark.filterwarnings("ignore:Without references")


def verdicts(name, value, reference, item=None):
    parts = [Answer(word) for word in value.split()] if name == "whisper" else None
    return unjudged(name)._adapter.verdicts(item, Answer(value, parts=parts), reference)


@pytest.mark.parametrize(
    ("name", "answer", "reference", "is_right"),
    [
        ("gpt2", "It is in the United  States.", ["USA", "united states"], True),
        ("gpt2", "Romania", "Oman", False),
        ("gpt2", "About 1,000.", 1000, True),
        ("gpt2", "首都は東京です", "東京", True),
        ("gpt2", "", "Paris", False),
        ("gpt2", "anything", False, False),
        ("spans", "the Denver Broncos", {"text": ["Broncos"], "answer_start": [3]}, True),
        ("spans", "Denver Broncos of Colorado", "Broncos", False),
        ("spans", "Denver", [], False),
        ("spans", "", [], True),
        ("spans", "", "Denver", False),
    ],
)
def test_texts(name, answer, reference, is_right):
    assert verdicts(name, answer, reference) == (is_right, [])


def test_words_line_up_with_the_reference():
    assert verdicts("whisper", " Don't stop, now!", "DONT STOP NOW") == (True, [True] * 3)
    assert verdicts("whisper", "we sell fish", "we all tell fish") == (False, [True, False, True])
    assert verdicts("whisper", "we fish", "we sell fish") == (False, [True, True])
    assert verdicts("whisper", "you", "") == (False, [False])
    assert verdicts("whisper", "", "") == (True, [])


@pytest.mark.parametrize(
    "reference",
    [
        ["B-PER", "I-PER", "O", "B-LOC", "B-LOC"],
        np.array(["b-per", "e-per", "o", "s-loc", "s-loc"]),
        [(0, 7, "PER"), (11, 14, "LOC"), (15, 18, "LOC")],
        [{"start": a, "end": b, "label": x} for a, b, x in [(0, 7, "per"), (11, 14, "LOC")]],
    ],
)
def test_entities_need_their_characters_and_type(reference):
    said = [(0, 7, "PER"), (11, 14, "PER"), (11, 18, "LOC")]
    value = [{"start": a, "end": b, "entity_group": kind} for a, b, kind in said]
    for item in ("Ann Lee in Rio Ulm", ["Ann", "Lee", "in", "Rio", "Ulm"]):
        assert verdicts("entities", value, reference, item) == (False, [True, False, False])


def test_a_true_box_is_matched_once_by_the_surest():
    def box(score, label, right):
        corners = {"xmin": 0, "ymin": 0, "xmax": right, "ymax": 10}
        return {"score": score, "label": label, "box": corners}

    truth = [{"label": "Cat", "box": [0, 0, 10, 10]}]
    said = [box(0.6, "cat", 10), box(0.9, "cat", 19), box(0.99, "cat", 21), box(1, "dog", 10)]
    assert verdicts("detr", said, truth) == (False, [False, True, False, False])
    assert verdicts("detr", said[:1], truth) == (True, [True])
    assert verdicts("detr", [], truth) == (False, [])


def test_a_judge_gets_the_reference_as_it_was_given_and_must_come_again(tmp_path):
    seen = []

    def judge(answer, reference):
        seen.append((answer, reference))
        return np.bool_("yes" in reference)

    prompts = texts(40, 0)
    references = [{"yes"} if row % 4 else {"no"} for row in range(40)]
    model = attached("gpt2", judge=judge).fit(prompts, references, **QUIET)
    assert sorted(map(str, seen)) == sorted(
        map(str, zip(model.predict(prompts).value, references, strict=True))
    )
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"load\(path, judge="):
        natpn.load(tmp_path, model.backbone).evaluate(prompts, references)
    found = natpn.load(tmp_path, model.backbone, judge=judge).evaluate(prompts, references)
    assert found["accuracy"] == 0.75


def test_a_judge_may_rule_on_each_item():
    inputs = texts(40, 0)
    model = attached(
        "entities", judge=lambda found, kind: [x["entity_group"] == kind for x in found]
    )
    items = model.fit(inputs, ["PER"] * 40, **QUIET).predict(texts(40, 1)).items
    is_right = np.array([x["entity_group"] == "PER" for x in items.value])
    assert ((items.confidence > 0.5).numpy() == is_right).mean() > 0.9


@pytest.mark.parametrize(
    ("name", "reference", "message"),
    [
        ("gpt2", {"a": 1}, "string or a list"),
        ("gpt2", [], "string or a list"),
        ("gpt2", None, "string or a list|missing"),
        ("spans", [["a"]], "string or a list"),
        ("entities", ["O"], "1 tags for"),
        ("entities", [1, 2], "a tag per word"),
        ("entities", [(0, 999, "PER")], "not within the text"),
        ("whisper", ["a"], "true text as a string"),
        ("detr", [[0, 0, 1, 1]], "left, top"),
        ("detr", [{"label": "cat", "box": [9, 9, 2, 2]}], "not a width and a height"),
    ],
    ids=str,
)
def test_a_bad_reference_is_refused_before_the_model_runs(name, reference, message):
    model, inputs = attached(name), inputs_of(name, 12)
    references, calls = references_for(name, inputs, [True] * 12), count_calls(model.backbone)
    with pytest.raises(ValueError, match=f"[Rr]ow 11.*({message})"):
        model.fit(inputs, [*references[:11], reference])
    assert not calls


@pytest.mark.parametrize(
    ("name", "item", "message"),
    [
        ("gpt2", "tea " * 36, "38 tokens and its answer up to 5.*window is 40"),
        ("gpt2", {"prompt": "tea", "answer": "tea " * 50}, "window is 40"),
        ("gpt2", {"prompt": "tea", "answer": 3}, "answer is 3"),
        ("gpt2", {"question": "tea"}, "Give a prompt"),
        ("spans", "tea", '"question"'),
        ("spans", {"question": "tea", "context": " "}, "context is empty"),
        ("spans", {"question": "tea " * 30, "context": "tea " * 30}, "Shorten it"),
        ("entities", 3, "Give a string"),
        ("whisper", np.zeros(0, np.float32), "empty"),
        ("ctc", np.zeros(500, np.float32), "longer one"),
        ("detr", 3, "Give a picture"),
    ],
    ids=lambda x: str(x)[:12],
)
def test_a_bad_input_is_refused_by_its_row(name, item, message):
    with pytest.raises(ValueError, match=f"Row 1.*{message}"):
        unjudged(name).predict([inputs_of(name)[0], item])


@pytest.mark.parametrize(
    ("reference", "message"), [("raise", "Row 7.*judge raised KeyError"), ("text", "True or False")]
)
def test_a_failing_judge_leaves_the_head_whole(reference, message):
    said, prompts = {"yes": True, "no": False, "text": "right"}, texts(40, 0)
    model = attached("gpt2", judge=lambda _, x: said[x]).fit(prompts, ["yes", "no"] * 20, **QUIET)
    before = model.predict(prompts)
    for verb in (model.fit, model.update, model.calibrate):
        with pytest.raises(ValueError, match=message):
            verb(texts(30, 1), ["yes"] * 7 + [reference] + ["no"] * 22)
    assert_same(model.predict(prompts), before, 1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "settings", "nothing", "something"),
    [
        ("gpt2", {"sequence_bias": [[[2], 99.0]]}, "", "tea"),
        ("whisper", {"sequence_bias": [[[2], 99.0]]}, "", "tea"),
        ("detr", {"threshold": 0.9999999}, [], [{"label": "cat", "box": [0, 0, 9, 9]}]),
    ],
)
def test_an_empty_answer_is_judged_like_any_other(name, settings, nothing, something):
    inputs, model = inputs_of(name, 30), attached(name, settings)
    found = model.fit(inputs, [something] * 30, **QUIET).predict(inputs[:3])
    assert found.value == [nothing] * 3
    assert len(found.items) == (3 if name == "gpt2" else 0)
    assert found.confidence.isfinite().all()
    assert model.evaluate(inputs, [something] * 30)["accuracy"] == 0


def test_a_log_of_thumbs_is_enough():
    def log(rows, seed):
        answers = [["moon", "bank"][row % 2] for row in range(rows)]
        return pd.DataFrame({"Prompt": texts(rows, seed), "Answer": answers})

    model = attached("llama").fit(log(80, 0), [1, 0] * 40, **QUIET)
    assert model.evaluate(log(40, 1), [True, False] * 20)["auroc_errors"] > 0.9


def test_among_other_numbers_one_and_zero_are_references():
    rows = [{"prompt": x, "answer": y} for x, y in zip(texts(4, 0), "0079", strict=True)]
    assert unjudged("llama").evaluate(rows, [0, 0, 7, 9])["accuracy"] == 1
    assert unjudged("llama").evaluate(rows, np.array([1, 0, 0, 0]))["accuracy"] == 0.25


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt2", {"generation": {"max_tokens": 3}}, "'max_tokens', which is no setting"),
        ("gpt2", {"generation": {"num_return_sequences": 2}}, "one answer per input"),
        ("gpt2", {"generation": {"streamer": object()}}, "plain values"),
        ("gpt2", {"judge": "exact"}, "Pass a function"),
        ("gpt2", {"backend": "onnx"}, "backend='onnx' does not apply"),
        ("gpt2", {"layer": "h.0"}, "layer= does not apply"),
        ("gpt2", {"keep_classifier": True}, "keep_classifier"),
        ("spans", {"generation": {"num_beams": 2}}, "no setting 'num_beams' for spans"),
        ("detr", {"generation": {"threshold": "high"}}, "a value like 0.5"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_setting_that_does_not_apply_is_named(name, options, message):
    backbone, processor = made(name)
    with pytest.raises(ValueError, match=message):
        natpn.attach(backbone, "answers", processor=processor, **options)


def test_a_model_that_gives_no_answers_is_refused():
    with pytest.raises(ValueError, match="keep_classifier=True"):
        natpn.attach(text_model(head="ForSequenceClassification"), "answers", processor=tokenizer())
    with pytest.raises(ValueError, match="Sequential for task='answers'"):
        natpn.attach(mlp(), "answers")
    with pytest.raises(ValueError, match='generation= is for task="answers"'):
        natpn.attach(mlp(), generation={})
    with pytest.raises(ValueError, match="features have none"):
        natpn.NatPNHead("answers").fit(np.ones((30, 4)), [True] * 30)
