import json

import pytest
import torch
import transformers
from samples import (
    QUIET,
    accuracy,
    assert_same,
    count_calls,
    sentences,
    text_model,
    tokenizer,
)

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Only", "ignore:.*truncated")
TEXTS, LABELS = sentences()
LONG = " ".join(TEXTS)


def attach(backbone=None, side="right", **options):
    (processor := tokenizer()).truncation_side = side
    return natpn.attach(backbone or text_model(), processor=processor, **options)


@pytest.mark.parametrize("kind", ["Bert", "XLNet", "ConvBert"])
def test_a_long_text_is_a_weighted_mean_of_its_windows(kind):
    backbone, parts = text_model(kind), ["tea egg rice", "goal win run", "cash tax"]
    windows = attach(backbone, prompt="sun ").embed(parts)
    model = attach(backbone, prompt="sun ", max_length=6, long_texts="chunk")
    found = model.embed([" ".join(parts), parts[2], " ".join(parts[:2])])
    weights = (windows - windows.mean(0)).square().sum(1)
    truth = torch.stack([weights @ windows / weights.sum(), windows[2], windows[:2].mean(0)])
    torch.testing.assert_close(found, truth, atol=1e-5, rtol=0)
    ids = tokenizer()("sun " + " ".join(parts))["input_ids"]
    torch.testing.assert_close(model.embed([ids]), truth[:1], atol=1e-5, rtol=0)


def test_the_shorter_text_of_a_pair_is_in_every_window():
    backbone = text_model()
    pairs = [{"text": "sun", "text_pair": x} for x in ("tea egg", "goal win", "tea egg goal win")]
    found = attach(backbone, max_length=6, long_texts="chunk").embed(pairs)
    torch.testing.assert_close(found[2], found[:2].mean(0), atol=1e-5, rtol=0)


def test_chunking_finds_a_passage_past_the_limit(tmp_path):
    documents = ["moon " * 50 + text for text in TEXTS]
    model = attach(long_texts="chunk").fit(documents, LABELS, **QUIET)
    model.save_pretrained(tmp_path)
    p = natpn.load(tmp_path).predict(documents)
    assert accuracy(p, LABELS) > 0.9
    assert not p.truncated.any()
    assert_same(model.predict(documents[1]), p[1])


def test_every_word_of_a_long_text_is_read():
    backbone, words = text_model(), [["tea", "eggs"], ["goal", "win", "run"]]
    windows = attach(backbone, pooling="none").embed(words)
    model = attach(backbone, pooling="none", max_length=5, long_texts="chunk")
    truth = torch.cat([windows[0, :2], windows[1]])
    torch.testing.assert_close(model.embed([words[0] + words[1]])[0], truth, atol=1e-5, rtol=0)


def test_a_prediction_says_which_rows_were_cut():
    model = attach(max_length=12).fit(TEXTS, LABELS, **QUIET)
    inputs = [LONG, "tea " * 10, "tea " * 11, "tea"]
    p = model.predict(inputs, batch_size=2)
    assert p.truncated.tolist() == list(p.to_pandas()["truncated"]) == [True, False, True, False]
    assert p[2:].truncated.tolist() == [True, False]
    with pytest.raises(ValueError, match="Row 0 is longer"):
        natpn.pipeline(model)(inputs, truncation=False)
    (ranked,) = natpn.pipeline(model, top_k=2)(["tea"], truncation=True)
    scores, indices = p.probs[3].topk(2)
    assert [row["label"] for row in ranked] == [p.classes[index] for index in indices]
    assert [row["score"] for row in ranked] == pytest.approx(scores.tolist(), abs=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_only_the_kept_part_of_a_huge_text_is_tokenized(side):
    seen = []

    class Counting(transformers.PreTrainedTokenizerFast):
        def __call__(self, text, *others, **options):
            seen.append(sum(map(len, text)))
            return super().__call__(text, *others, **options)

    counting = Counting(tokenizer_object=tokenizer().backend_tokenizer, truncation_side=side)
    model, text = natpn.attach(text_model(), processor=counting), " " * 3000 + f"{LONG} " * 1000
    found = model.embed([text])
    assert sum(seen) < 50_000
    # Ready ids are cut as the tokenizer cuts, with their closing token.
    ids = [
        counting([LONG], **cut)["input_ids"][0]
        for cut in ({}, {"truncation": True, "max_length": 40})
    ]
    torch.testing.assert_close(model.embed(ids), found.expand(2, -1), atol=1e-5, rtol=0)


def test_words_keep_their_places_whichever_side_the_tokenizer_cuts():
    backbone, words = text_model(), [LONG.split()]
    left, right = (
        attach(backbone, side, pooling="none").embed(words) for side in ("left", "right")
    )
    torch.testing.assert_close(left, right)


def test_a_limit_under_another_name():
    config = transformers.MptConfig(vocab_size=40, d_model=8, n_layers=1, n_heads=2, max_seq_len=32)
    assert attach(transformers.MptModel(config)).embed([LONG]).shape == (1, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 41}, "up to 40 tokens"),
        ({"max_length": 3, "prompt": "sun "}, "no room"),
        ({"long_texts": "split"}, "'split' is unknown"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_attach(options, message):
    with pytest.raises(ValueError, match=message):
        attach(**options)


@pytest.mark.slow
def test_a_graph_carries_the_limit_and_the_prompt(tmp_path):
    import onnxruntime
    import tokenizers

    model = attach(prompt="sun ", max_length=20).fit(TEXTS, LABELS, **QUIET)
    model.export_onnx(tmp_path / "a.onnx", example=[LONG, "tea"])
    stored = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    recipe = json.loads(stored["preprocessing"])
    served = tokenizers.Tokenizer.from_str(json.dumps(recipe["tokenizer"]))
    assert (len(served.encode(LONG).ids), recipe["prompt"]) == (20, "sun ")
    with pytest.raises(ValueError, match="cannot be exported"):
        attach(long_texts="chunk").fit(TEXTS, LABELS, **QUIET).export_onnx(tmp_path / "b.onnx")


def test_a_long_text_does_not_pad_the_short_ones_on_a_cpu():
    model = natpn.attach(text_model(), processor=tokenizer())
    model.embed(["tea"])
    calls = count_calls(model.backbone)
    model.embed(["tea"] * 10 + ["moon " * 30] + ["tea cake"] * 10)
    assert calls == [20, 1]
