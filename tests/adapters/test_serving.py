import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import (
    QUIET,
    assert_same,
    blobs,
    mlp,
    pictures,
    sentences,
    text_model,
    tokenizer,
    vision_model,
)

import natpn_head as natpn

TEXTS, LABELS = sentences()


def test_concurrent_calls_get_their_own_latents():
    backbone = text_model("Bert", "ForSequenceClassification")
    model = natpn.attach(backbone, processor=tokenizer()).fit(TEXTS, LABELS, **QUIET)
    expected, together = [model.predict(text) for text in TEXTS[:16]], threading.Barrier(4)

    def wait_for_the_others(*_):
        together.wait(10)

    backbone.classifier.register_forward_hook(wait_for_the_others)
    with ThreadPoolExecutor(4) as pool:
        for ours, truth in zip(pool.map(model.predict, TEXTS[:16]), expected, strict=True):
            assert_same(ours, truth, 0)


def test_a_copy_is_independent():
    images, labels = pictures()
    model = natpn.attach(vision_model()).fit(images, labels, **QUIET)
    expected, twin = model.predict(images), copy.deepcopy(model)
    torch.nn.init.zeros_(model.detach().conv1[0].weight)
    assert_same(twin.predict(images), expected, 0)
    assert_same(twin.to(torch.float64).float().predict(images), expected)
    assert twin.bfloat16().predict(images).value == expected.value


def test_two_heads_share_a_backbone():
    backbone, (x, y) = mlp(8), blobs()
    first = natpn.attach(backbone).fit(x, y, **QUIET)
    expected = first.predict(x)
    second = natpn.attach(backbone, "regression", layer="1").fit(x, x[:, 0], **QUIET)
    assert second.embed(x).shape[1] == 24
    assert_same(first.predict(x), expected, 0)
    second.detach()
    assert_same(first.predict(x), expected, 0)


@pytest.mark.parametrize("through_data", [False, True])
def test_changed_weights_are_an_error(through_data):
    backbone, (x, y) = mlp(8), blobs()
    model = natpn.attach(backbone).fit(x, y, **QUIET)
    model.predict(x)
    with torch.no_grad():
        (backbone[0].weight.data if through_data else backbone[0].weight[3, 5]).add_(1e-3)
    with pytest.raises(RuntimeError, match="other weights"):
        model.predict(x)


@pytest.mark.parametrize("kind", ["module", "timm", "text"])
def test_forward_compiles_as_one_graph(kind):
    torch.compiler.reset()
    if kind == "text":
        model = natpn.attach(text_model(), processor=tokenizer()).fit(TEXTS, LABELS, **QUIET)
        args, kwargs = (
            (),
            dict(tokenizer()(TEXTS[:3], padding=True, padding_side="left", return_tensors="pt")),
        )
    else:
        x = torch.randn(30, 6) if kind == "module" else torch.randn(30, 3, 32, 32)
        model = natpn.attach(mlp() if kind == "module" else vision_model()).fit(
            x, [0, 1, 2] * 10, **QUIET
        )
        args, kwargs = (x[:3],), {}
    kwargs["labels"] = torch.arange(3)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(dict(compiled(*args, **kwargs)), dict(model(*args, **kwargs)))


def test_a_backbone_that_was_compiled_and_called_before_attach():
    backbone, x = mlp(), torch.randn(4, 6)
    compiled = torch.compile(backbone, backend="eager")
    compiled(x)
    torch.testing.assert_close(natpn.attach(compiled).embed(x), backbone[:-1](x))
