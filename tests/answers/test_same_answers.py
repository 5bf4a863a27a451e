"""The answers, and the model's own probabilities, against the unwrapped model's."""

import itertools

import pytest
import torch
import transformers
from answerers import ANSWERERS, SHORT, attached, inputs_of, made, texts, unjudged
from samples import QUIET, assert_same, count_calls

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Without references")
WRITERS = ["gpt2", "llama", "t5"]


def fitted(name, generation=None):
    return attached(name, generation).fit(inputs_of(name, 30, 9), **QUIET)


def written(name, prompt, settings):
    """The unwrapped model's text, and the probability of its tokens by a second, plain pass."""
    model, tokenizer = made(name)
    if isinstance(prompt, str):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
    else:
        ids = tokenizer.apply_chat_template(prompt, return_tensors="pt").input_ids
    torch.manual_seed(1)
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), **SHORT | settings)
    new = whole[0, 1 if name == "t5" else ids.shape[1] :]
    logits = (model(ids, decoder_input_ids=whole) if name == "t5" else model(whole)).logits
    chances = logits[0, -len(new) - 1 : -1].softmax(-1)[range(len(new)), new]
    return tokenizer.decode(new, skip_special_tokens=True), chances.prod().item()


def own_probability(prediction):
    return prediction.confidence.tolist()


def near(values):
    return pytest.approx(list(values), rel=2e-3, abs=2e-6)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}, {"repetition_penalty": 1.5}], ids=str)
def test_generated_text(name, settings):
    model, prompts = fitted(name, settings), inputs_of(name, 12)
    truth, chances = zip(*(written(name, x, settings) for x in prompts), strict=True)
    assert len(set(truth)) > 2
    for size in (1, 12):
        found = model.predict(prompts, batch_size=size)
        assert found.value == list(truth)
        assert own_probability(found) == near(chances)


@pytest.mark.parametrize("name", WRITERS)
def test_a_sampled_answer_is_the_one_that_the_same_seed_gives(name):
    settings = {"do_sample": True, "temperature": 2.0}
    model = fitted(name, settings)
    for prompt in inputs_of(name, 4):
        text, chance = written(name, prompt, settings)
        torch.manual_seed(1)
        found = model.predict(prompt)
        assert (found.value, own_probability(found)) == ([text], near([chance]))


def test_a_chat_goes_through_the_template():
    chats = [[{"role": "user", "content": x} for x in texts(2, seed)] for seed in range(4)]
    truth = [written("llama", chat, {})[0] for chat in chats]
    assert unjudged("llama").predict(chats).value == truth
    assert unjudged("llama").predict(chats[0]).value == truth[:1]


@pytest.mark.parametrize("name", WRITERS)
def test_the_model_runs_no_more_often_than_it_does_bare(name):
    model, prompt = fitted(name), inputs_of(name)[0]
    calls = count_calls(model.backbone)
    model.predict(prompt)
    ours = len(calls)
    model.backbone.generate(made(name)[1](prompt, return_tensors="pt").input_ids, **SHORT)
    assert len(calls) == 2 * ours


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_an_answer_made_elsewhere_is_scored_in_one_pass_as_if_it_were_ours(name):
    # Marks are left out of a text, and then its tokens cannot be told from it.
    settings = {"suppress_tokens": [0, 1, 3, 4]}
    prompts = [[{"role": "user", "content": x}] for x in inputs_of(name, 60)]
    model = attached(name, settings)
    model.fit(prompts, [row % 3 == 0 for row in range(60)], **QUIET)
    ours, calls = model.predict(prompts[:8]), count_calls(model.backbone)
    given = [{"prompt": x, "answer": text} for x, text in zip(prompts, ours.value, strict=False)]
    assert_same(model.predict(given), ours)
    assert len(calls) == 8
    other = model.predict([{"prompt": prompts[0], "answer": "moon moon"}])
    assert other.value == ["moon moon"]
    assert abs(other.confidence[0] - ours.confidence[0]) > 1e-3


def best_span(model, tokenizer, item):
    encoded = tokenizer(item["question"], item["context"], return_tensors="pt")
    output, offsets = model(**encoded), encoded.encodings[0].offsets
    places = [i for i, x in enumerate(encoded.sequence_ids()) if x == 1]
    start, end = max(
        itertools.combinations_with_replacement(places, 2),
        key=lambda pair: output.start_logits[0, pair[0]] + output.end_logits[0, pair[1]],
    )
    return offsets[start][0], offsets[end][1]


@pytest.mark.parametrize("size", [1, 12])
def test_spans(size):
    inputs = inputs_of("spans", 12)
    found = unjudged("spans").predict(inputs, batch_size=size)
    assert found.location == [best_span(*made("spans"), item) for item in inputs]
    assert found.value == [
        x["context"][a:b] for x, (a, b) in zip(inputs, found.location, strict=True)
    ]


def pointing_at(name, word):
    """A model without positions or blocks' effect, whose logits are high only at this word."""
    model, tokenizer = made(name)
    with torch.no_grad():
        for own, weights in model.named_parameters():
            if "LayerNorm" not in own and "word_embeddings" not in own:
                weights.zero_()
        state = model.bert(torch.tensor([[tokenizer.vocab[word]]])).last_hidden_state[0, 0]
        if name == "spans":
            model.qa_outputs.weight[:] = state
        else:
            model.classifier.weight[1], model.classifier.bias[0] = state, 28
    return natpn.attach(model, "answers", processor=tokenizer).fit(inputs_of(name, 30), **QUIET)


@pytest.mark.parametrize("before", [0, 33, 100, 199])
def test_an_answer_is_found_anywhere_in_a_text_of_many_windows(before):
    text = "tea " * before + "moon" + " tea" * (199 - before)
    place = (4 * before, 4 * before + 4)
    found = pointing_at("spans", "moon").predict({"question": "moon star", "context": text})
    assert (found.value, found.location) == (["moon"], [place])
    assert pointing_at("entities", "moon").predict(text).items.location == [place]
    assert not found.truncated.any()


@pytest.mark.parametrize("strategy", ["first", "simple"])
def test_entities(strategy):
    model, tokenizer = made("entities")
    inputs = [*texts(8, 0), "Café teas,  cakes!"]
    options = {"aggregation_strategy": strategy}
    truth = transformers.pipeline("ner", model, tokenizer=tokenizer, **options)(inputs)
    every = [entity for own in truth for entity in own]
    for size in (1, 9):
        found = fitted("entities", options).predict(inputs, batch_size=size)
        assert found.value == [
            [x | {"score": pytest.approx(x["score"], abs=1e-4)} for x in own] for own in truth
        ]
        assert found.items.location == [(x["start"], x["end"]) for x in every]
        assert found.items.owner.tolist() == [row for row, own in enumerate(truth) for _ in own]
        assert own_probability(found.items) == near(x["score"] for x in every)


def transcribed(name, item, settings):
    model, processor = made(name)
    rate = {} if name == "trocr" else {"sampling_rate": 16000}
    batch = processor(item, return_tensors="pt", **rate)
    if name == "ctc":
        return processor.batch_decode(model(**batch).logits.argmax(-1))[0]
    ids = model.generate(**batch, **SHORT | settings)
    return processor.batch_decode(ids, skip_special_tokens=True)[0]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("whisper", {}), ("whisper", {"num_beams": 2}), ("ctc", {}), ("trocr", {})],
    ids=str,
)
def test_transcripts(name, settings):
    inputs, model = inputs_of(name), fitted(name, settings)
    truth = [transcribed(name, item, settings) for item in inputs]
    assert len(set(truth)) > 1
    for size in (1, 8):
        found = model.predict(inputs, batch_size=size)
        assert found.value == truth
        assert found.items.value == [word for text in truth for word in text.split()]
        places = zip(found.items.owner, found.items.location, strict=True)
        assert [truth[row][a:b] for row, (a, b) in places] == found.items.value


@pytest.mark.parametrize("name", ["detr", "yolos"])
def test_boxes(name):
    (model, processor), inputs = made(name), inputs_of(name)
    detect = transformers.pipeline("object-detection", model, image_processor=processor)
    truth = [detect(picture, **ANSWERERS[name][2]) for picture in inputs]
    assert sum(map(len, truth)) > len(inputs)
    for size in (1, 8):
        found = unjudged(name).predict(inputs, batch_size=size)
        assert found.value == [
            [x | {"score": pytest.approx(x["score"], abs=1e-4)} for x in own] for own in truth
        ]
        assert found.items.location == [tuple(x["box"].values()) for own in truth for x in own]
        assert own_probability(found.items) == near(x["score"] for own in truth for x in own)
