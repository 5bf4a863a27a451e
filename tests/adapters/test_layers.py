import copy
import json

import pytest
import timm
import torch
import transformers
from samples import QUIET, sentences, text_model, tokenizer
from torch import nn

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Only")
TEXTS, LABELS = sentences()
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def prepared(backbone, inputs, per_position=False, **options):
    adapter = natpn.attach(backbone, **options)._adapter
    adapter.prepare(adapter.encode(inputs[:1], per_position)[0], per_position)
    return adapter


@torch.no_grad()
def read(adapter, inputs, per_position=False):
    batch = adapter.place(adapter.collate(adapter.encode(inputs, per_position)))
    return adapter.read(batch, per_position, statistics=False)


def deep(kind="Bert", head="Model", blocks=6):
    backbone = text_model(kind, head)
    config = copy.deepcopy(backbone.config)
    config.num_hidden_layers = blocks
    return type(backbone)(config).eval()


def tokens(text, **options):
    return tokenizer()(text, return_tensors="pt", return_token_type_ids=False, **options)


@pytest.mark.parametrize(
    ("kind", "head", "keep"),
    [
        ("Bert", "Model", False),
        ("Bert", "ForSequenceClassification", True),
        ("Roberta", "ForMaskedLM", False),
        ("GPT2", "LMHeadModel", False),
        ("T5", "EncoderModel", False),
    ],
)
def test_text_layers_are_mean_hidden_states_whatever_the_padding(kind, head, keep):
    backbone, texts = deep(kind, head), TEXTS[:5]
    adapter = prepared(backbone, texts, processor=tokenizer(), keep_classifier=keep)
    outputs = [backbone(**tokens(text), output_hidden_states=True) for text in texts]
    truth = torch.cat(
        [torch.stack([o.hidden_states[i].mean(1) for i in (2, 4, 5)], 1) for o in outputs]
    )
    assert len({len(o.hidden_states[0][0]) for o in outputs}) > 1
    reading = read(adapter, texts)
    torch.testing.assert_close(reading.layers, truth, **CLOSE)
    torch.testing.assert_close(read(adapter, texts[:1]).layers, truth[:1], **CLOSE)
    if keep:
        torch.testing.assert_close(reading.logits, torch.cat([o.logits for o in outputs]), **CLOSE)


@pytest.mark.parametrize(
    ("name", "options", "blocks"),
    [("test_vit", {"img_size": 64}, [1, 3, 4]), ("test_vit", {"img_size": 64, "depth": 2}, [0])],
)
@pytest.mark.parametrize("keep", [False, True])
def test_timm_transformer_layers_are_its_intermediates(name, options, blocks, keep):
    backbone, images = timm.create_model(name, **options).eval(), list(torch.randn(3, 3, 64, 64))
    found = backbone.forward_intermediates(
        torch.stack(images), blocks, True, output_fmt="NLC", intermediates_only=True
    )
    truth = torch.stack([torch.cat([prefix, patches], 1).mean(1) for patches, prefix in found], 1)
    reading = read(prepared(backbone, images, keep_classifier=keep), images)
    torch.testing.assert_close(reading.layers, truth, **CLOSE)


def test_narrow_stages_are_padded_with_zeros():
    backbone, images = timm.create_model("test_resnet").eval(), list(torch.randn(3, 3, 64, 64))
    stages = backbone.forward_intermediates(torch.stack(images), intermediates_only=True)
    adapter = prepared(backbone, images)
    layers, places = read(adapter, images).layers, adapter.plan["pooled"]["layers"]
    assert len({place["width"] for place in places}) > 1
    for found, place in zip(layers.unbind(1), places, strict=True):
        truth = stages[int(place["layer"].removeprefix("layer")[0])].mean((2, 3))
        torch.testing.assert_close(found[:, : place["width"]], truth, **CLOSE)
        assert not found[:, place["width"] :].any()


def test_hugging_face_picture_layers_are_mean_hidden_states():
    config = transformers.ViTConfig(
        hidden_size=32,
        num_hidden_layers=12,
        num_attention_heads=2,
        intermediate_size=48,
        image_size=32,
        patch_size=8,
    )
    backbone, images = transformers.ViTModel(config).eval(), torch.randn(3, 3, 32, 32)
    states = backbone(images, output_hidden_states=True).hidden_states
    inputs = [{"pixel_values": image} for image in images]
    truth = torch.stack([states[i].mean(1) for i in (4, 8, 11)], 1)
    torch.testing.assert_close(read(prepared(backbone, inputs), inputs).layers, truth, **CLOSE)


def test_no_block_at_or_after_a_named_latent_is_read():
    adapter = prepared(deep(), TEXTS, processor=tokenizer(), layer="encoder.layer.3")
    names = [place["layer"] for place in adapter.plan["pooled"]["layers"]]
    assert names == ["encoder.layer.1", "encoder.layer.2"]


def test_one_block_or_labels_per_token_give_no_layers():
    assert read(prepared(deep(blocks=1), TEXTS, processor=tokenizer()), TEXTS[:2]).layers is None
    words = [text.split() for text in TEXTS[:2]]
    adapter = prepared(deep(), words, True, processor=tokenizer(), pooling="none")
    assert read(adapter, words, True).layers is None


def test_a_plan_without_layers_reads_none_and_the_same_latent():
    backbone = deep()
    adapter = prepared(backbone, TEXTS, processor=tokenizer())
    older = natpn.attach(backbone, processor=tokenizer())._adapter
    older.plan = json.loads(json.dumps(adapter.plan))
    del older.plan["pooled"]["layers"]
    older.follow_plan()
    older.prepare(older.encode(TEXTS[:1], False)[0], False)
    assert read(older, TEXTS[:4]).layers is None
    assert torch.equal(read(older, TEXTS[:4]).latent, read(adapter, TEXTS[:4]).latent)


def test_an_activation_in_place_does_not_change_what_was_read():
    blocks = [part for _ in range(3) for part in (nn.Linear(8, 8), nn.ReLU(inplace=True))]
    backbone, rows = nn.Sequential(*blocks, nn.Linear(8, 2)), torch.randn(5, 8)
    adapter = prepared(backbone, list(rows))
    first = int(adapter.plan["pooled"]["layers"][0]["layer"])
    torch.testing.assert_close(read(adapter, list(rows)).layers[:, 0], backbone[: first + 1](rows))


def test_blocks_that_layerdrop_skips_in_training_are_zeros():
    backbone = transformers.OPTModel(
        transformers.OPTConfig(
            vocab_size=40,
            hidden_size=32,
            ffn_dim=48,
            num_hidden_layers=4,
            num_attention_heads=2,
            layerdrop=1.0,
        )
    )
    adapter = prepared(backbone, TEXTS, processor=tokenizer())
    expected = read(adapter, TEXTS[:2]).layers
    assert expected.any()
    backbone.train()
    assert torch.equal(read(adapter, TEXTS[:2]).layers, torch.zeros_like(expected))


def test_releasing_removes_every_hook():
    backbone = deep()
    natpn.attach(backbone, processor=tokenizer()).fit(TEXTS, LABELS, **QUIET)._adapter.release()
    hooks = [hook for module in backbone.modules() for hook in module._forward_hooks.values()]
    assert not [hook for hook in hooks if "natpn" in repr(getattr(hook, "func", hook).__module__)]
