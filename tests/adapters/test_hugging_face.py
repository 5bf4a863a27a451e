import json

import datasets
import numpy as np
import pytest
import torch
import transformers
from samples import QUIET, TOPICS, accuracy, assert_same, pictures, sentences, text_model, tokenizer
from tiny_models import tiny_model

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Only")
TEXTS, LABELS = sentences()
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}


def attach(backbone, **options):
    return natpn.attach(backbone, processor=tokenizer(), **options)


def tokens(text, **options):
    return tokenizer()(text, return_tensors="pt", return_token_type_ids=False, **options)


@pytest.mark.parametrize(
    ("kind", "head", "pooled"),
    [
        ("Bert", "Model", lambda m, b: m(**b).last_hidden_state.mean(1)),
        ("Roberta", "ForMaskedLM", lambda m, b: m.roberta(**b).last_hidden_state.mean(1)),
        ("GPT2", "LMHeadModel", lambda m, b: m.transformer(**b).last_hidden_state[:, -1]),
        ("T5", "ForConditionalGeneration", lambda m, b: m.encoder(**b).last_hidden_state.mean(1)),
        ("Bert", "ForSequenceClassification", lambda m, b: m.bert(**b).pooler_output),
        (
            "GPT2",
            "ForSequenceClassification",
            lambda m, b: m.transformer(**b).last_hidden_state[:, -2],
        ),
        ("XLNet", "Model", lambda m, b: m(**b).last_hidden_state.mean(1)),
        ("ConvBert", "Model", lambda m, b: m(**b).last_hidden_state.mean(1)),
    ],
)
def test_alone_batched_and_padded_on_either_side_agree_with_the_model(kind, head, pooled):
    # With the end token as its padding, a decoder's classifier reads the token before it.
    backbone = text_model(kind, head, **({"pad_token_id": 2} if kind == "GPT2" else {}))
    model, texts = attach(backbone).fit(TEXTS, LABELS, **QUIET), TEXTS[:5]
    truth = torch.cat([pooled(backbone, tokens(text)) for text in texts])
    torch.testing.assert_close(model.embed(texts), truth, atol=1e-4, rtol=1e-4)
    expected = model.predict(texts)
    assert_same(model.predict(texts[0]), expected[0])
    for side in ("left", "right"):
        batch = tokens(texts, padding=True, padding_side=side)
        assert_same(model.predict(batch), expected)
        batch["input_ids"][batch["attention_mask"] == 0] = backbone.config.pad_token_id
        torch.testing.assert_close(model(**batch).logits.exp(), expected.probs, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "model_type"),
    [
        *(("sequence", name) for name in ("roberta", "llama", "bart", "t5", "xlnet", "funnel")),
        *(("token", name) for name in ("distilbert", "gpt2")),
        *(("image", name) for name in ("vit", "resnet", "swiftformer")),
        *(("audio", name) for name in ("wav2vec2", "whisper")),
        ("segmentation", "segformer"),
    ],
)
def test_part_of_the_sweep(kind, model_type):
    from sweep import WORKS, check_hugging_face

    assert check_hugging_face(kind, model_type) == WORKS


def test_a_decoder_without_a_padding_token_gets_one_until_it_is_detached():
    backbone = text_model("GPT2", "ForSequenceClassification", pad_token_id=None)
    truth = [
        backbone.config.id2label[int(backbone(**tokens(text)).logits.argmax())] for text in TEXTS
    ]
    model = attach(backbone, keep_classifier=True).fit(TEXTS, **QUIET)
    assert model.predict(TEXTS).value == truth
    assert model.detach().config.pad_token_id is None


def test_a_kept_classifier_takes_its_own_names_or_indices():
    backbone = text_model(
        "Bert", "ForSequenceClassification", id2label=dict(enumerate(["FOOD", "SPORT", "MONEY"]))
    )
    assert attach(backbone, keep_classifier=True).fit(TEXTS, LABELS, **QUIET).classes == LABELS[:3]
    assert attach(backbone, keep_classifier=True).fit(TEXTS, [0, 1, 2] * 30, **QUIET).classes == [
        0,
        1,
        2,
    ]
    with pytest.raises(ValueError, match="no classifier"):
        attach(text_model(), keep_classifier=True)
    with pytest.raises(ValueError, match="regression"):
        attach(text_model("Bert", "ForSequenceClassification", num_labels=1), keep_classifier=True)


def test_pairs_and_data_sets():
    backbone = text_model()
    table = datasets.Dataset.from_dict({"text": TEXTS, "label": LABELS, "id": range(90)})
    model = attach(backbone).fit(table, **QUIET)
    assert accuracy(model.predict(table), LABELS) > 0.9
    assert_same(
        model.predict(table.map(lambda row: tokenizer()(row["text"]))), model.predict(table["text"])
    )
    assert_same(model.predict(table.to_pandas()), model.predict(np.array(TEXTS)))
    truth = backbone(**tokenizer()(TEXTS[0], TEXTS[1], return_tensors="pt")).last_hidden_state.mean(
        1
    )
    pair = {"text": TEXTS[0], "text_pair": TEXTS[1]}
    for inputs in (pair, [pair, {"text": "tea"}], {name: [text] for name, text in pair.items()}):
        torch.testing.assert_close(model.embed(inputs)[:1], truth)
    both = (TEXTS[0], TEXTS[1])
    for inputs in (
        [both, "tea"],
        [list(both)],
        np.array([both]),
        iter([both]),
    ):
        torch.testing.assert_close(model.embed(inputs)[:1], truth)
    assert len(model.predict(both)) == 2
    labelled = [((text, "tea"), label) for text, label in zip(TEXTS, LABELS, strict=True)]
    assert {*attach(backbone).fit(labelled, **QUIET).classes} == {*LABELS}
    with pytest.raises(ValueError, match="Row 1: This input is None"):
        model.predict(["tea", None])
    assert len(model.predict(["", "half an emoji \ud83d"])) == 2


@pytest.mark.parametrize("kind", ["Bert", "Roberta"])
def test_long_texts_are_truncated_with_one_warning(kind):
    model = attach(text_model(kind)).fit(TEXTS, LABELS, **QUIET)
    with pytest.warns(UserWarning, match="2 inputs were longer") as caught:
        assert (
            model.predict(["tea " * 500, "goal " * 37, "cash " * 39], batch_size=1).value
            == LABELS[:3]
        )
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("settings", "pooled"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda h: h[:, 0]),
        ({"pooling_mode": ["lasttoken", "max"]}, lambda h: torch.cat([h[:, -1], h.amax(1)], 1)),
    ],
)
def test_a_sentence_transformers_folder_brings_its_pooling(settings, pooled, tmp_path):
    backbone = text_model()
    backbone.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text(
        json.dumps([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
    )
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(settings))
    truth = torch.cat([pooled(backbone(**tokens(text)).last_hidden_state) for text in TEXTS[:4]])
    torch.testing.assert_close(natpn.attach(tmp_path).embed(TEXTS[:4]), truth)


def test_a_folder_without_a_tokenizer_says_so(tmp_path):
    text_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="No tokenizer"):
        natpn.attach(tmp_path).embed(TEXTS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, "autocast"])
def test_other_precisions(dtype, tmp_path):
    backbone = text_model() if dtype == "autocast" else text_model().to(dtype)
    model = attach(backbone, config=natpn.HeadConfig(autocast=dtype == "autocast")).fit(
        TEXTS, LABELS, **QUIET
    )
    p = model.predict(TEXTS)
    assert p.probs.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert accuracy(p, LABELS) > 0.9
    model.save_pretrained(tmp_path)
    assert_same(natpn.load(tmp_path).predict(TEXTS), p)


@pytest.mark.parametrize("head", ["Model", "ForTokenClassification", "ForSequenceClassification"])
def test_words_are_aligned_to_their_first_tokens(head):
    random, topic_of = np.random.default_rng(0), {w: t for t, ws in TOPICS.items() for w in ws}
    words = [list(random.choice(list(topic_of), random.integers(2, 9))) for _ in range(150)]
    tags = [[topic_of[word] for word in row] for row in words]
    words = [[word + "s" * random.integers(0, 3) for word in row] for row in words]
    tags[0][1] = -100
    backbone = text_model("Bert", head)
    backbone.base_model.embeddings.position_embeddings.weight.data *= 0.1
    model = attach(backbone).fit(words[:120], tags[:120], **QUIET)
    p = model.predict(words[120:])
    assert [len(row) for row in p.value] == [len(row) for row in tags[120:]]
    assert np.mean(np.concatenate(p.value) == np.concatenate(tags[120:])) > 0.9
    assert model.predict(" ".join(words[120])).value == p[0].value
    with pytest.raises(ValueError, match="Row 1 has 1 labels for"):
        model.fit(words[:2], [tags[0], ["food"]])
    with pytest.warns(UserWarning, match="truncated"):
        model.update([["tea"] * 60], [["food"] * 60], **QUIET)
    left = tokens([" ".join(row) for row in words[:4]], padding=True, padding_side="left")
    real, output = left["attention_mask"].bool(), model(**left)
    torch.testing.assert_close(
        output.logits.exp()[real], model.predict(left).probs[real], atol=2e-3, rtol=0
    )


def test_a_bare_vision_transformer_uses_its_class_token_not_its_pooler():
    backbone = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **SMALL))
    processor, images = (
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}),
        pictures(4)[0],
    )
    states = backbone.eval()(**processor(images, return_tensors="pt")).last_hidden_state
    torch.testing.assert_close(
        natpn.attach(backbone, processor=processor).embed(images),
        states[:, 0],
        atol=1e-4,
        rtol=1e-4,
    )
    patches = natpn.attach(backbone, processor=processor, pooling="none").embed(images)
    torch.testing.assert_close(patches, states[:, 1:].view(4, 4, 4, 32), atol=1e-4, rtol=1e-4)


def test_either_tower_of_clip():
    text = {**SMALL, "vocab_size": 40, "eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 0}
    config = transformers.CLIPConfig(
        text_config=text,
        vision_config={**SMALL, "image_size": 32, "patch_size": 8},
        projection_dim=16,
    )
    clip, images = transformers.CLIPModel(config).eval(), torch.randn(3, 3, 32, 32)
    seeing = natpn.attach(clip)
    torch.testing.assert_close(
        seeing.embed(images), clip.get_image_features(images).pooler_output, atol=1e-4, rtol=1e-4
    )
    truth = torch.cat([clip.get_text_features(**tokens(text)).pooler_output for text in TEXTS[:3]])
    torch.testing.assert_close(attach(clip).embed(TEXTS[:3]), truth, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="image tower"):
        seeing.embed(tokens(TEXTS[0]))


def test_whisper_pools_over_the_frames_that_hold_sound():
    backbone = transformers.WhisperModel(tiny_model("audio", "whisper")[0].config).eval()
    extractor, clip = (
        transformers.WhisperFeatureExtractor(),
        np.random.default_rng(0).normal(size=8000),
    )
    states = backbone.encoder(**extractor(clip, sampling_rate=16_000, return_tensors="pt"))[0]
    model = natpn.attach(backbone, processor=extractor)
    torch.testing.assert_close(model.embed(clip), states[:, :25].mean(1), atol=1e-4, rtol=1e-4)
    assert model.embed({"array": clip, "sampling_rate": 8000}).shape == (1, 32)


def test_ready_ids_are_checked():
    model = attach(text_model())
    for wrong in (-5, 40):
        with pytest.raises(ValueError, match=f"token id {wrong} is not among this model's 40"):
            model.embed([torch.tensor([1, wrong, 2])])
    with pytest.warns(UserWarning, match="look padded"):
        model.embed(torch.tensor([[1, 7, 2, 0], [1, 7, 8, 2]]))
