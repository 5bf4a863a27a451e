"""A short call reads packed copies of the weights, which shows in nothing but its speed."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from samples import QUIET, assert_same, sentences, text_model, tokenizer

import natpn_head as natpn
from natpn_head.encoding import packing, reading

pytestmark = pytest.mark.skipif(not packing.HAS_KERNELS, reason="needs oneDNN on x86")
TEXTS, LABELS = sentences(60)


@pytest.fixture
def model():
    return natpn.attach(text_model(), processor=tokenizer()).fit(TEXTS, LABELS, **QUIET)


def last_linear(model):
    return model.backbone.encoder.layer[-1].output.dense


def uses_packed(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return any(event.name == "mkldnn::_linear_pointwise" for event in profile.events())


def assert_alone_as_in_a_batch(model):
    assert_same(model.predict(TEXTS[:1]), model.predict(TEXTS)[:1])


def test_only_a_short_call_makes_and_reads_them(model):
    assert not uses_packed(lambda: model.predict(TEXTS))
    assert model.backbone not in packing._packed
    assert uses_packed(lambda: model.predict(TEXTS[0]))
    assert_alone_as_in_a_batch(model)


def test_a_packed_backbone_gives_its_own_output():
    backbone, tokens = text_model(), torch.randint(5, 30, (2, 9))
    for parameter in backbone.parameters():
        parameter.data.normal_(std=0.3)
    with torch.no_grad():
        own = backbone(tokens).last_hidden_state
        with packing.packed(backbone, 1, lambda: True):
            assert uses_packed(lambda: backbone(tokens))
            torch.testing.assert_close(backbone(tokens).last_hidden_state, own)


def test_a_thread_keeps_them_when_another_is_done():
    backbone, tokens = text_model(), torch.randint(5, 30, (1, 9))

    def come_and_go():
        with packing.packed(backbone, 1, lambda: True):
            pass

    with torch.no_grad(), packing.packed(backbone, 1, lambda: True), ThreadPoolExecutor() as other:
        other.submit(come_and_go).result()
        assert uses_packed(lambda: backbone(tokens))


def test_the_backbone_is_left_as_it_was_even_after_an_error(model):
    with pytest.raises((TypeError, ValueError)):
        model.predict([None])
    assert not any("forward" in vars(module) for module in model.backbone.modules())
    assert uses_packed(lambda: model.predict(TEXTS[0]))


def test_a_layers_own_forward_is_called_and_kept(model):
    model.predict(TEXTS[0])
    layer, calls = last_linear(model), []
    layer.forward = own = lambda x: calls.append(x) or torch.nn.Linear.forward(layer, x)
    model.predict(TEXTS[0])
    assert len(calls) == 1
    assert layer.forward is own


def test_they_follow_an_edit_that_no_spot_check_sees(model):
    before = model.predict(TEXTS[0])
    last_linear(model).weight.data[1:3] += torch.randn_like(last_linear(model).weight[1:3])
    model.fit(TEXTS, LABELS, **QUIET)
    assert not torch.allclose(model.predict(TEXTS[0]).log_evidence, before.log_evidence)
    assert_alone_as_in_a_batch(model)


def test_they_are_never_made_from_other_weights_than_the_fitted_ones(model):
    model.predict(TEXTS)
    last_linear(model).weight.data[1] += 1
    for _ in range(2):
        with pytest.raises(RuntimeError, match="other weights"):
            model.predict(TEXTS[0])
    assert model.backbone not in packing._packed


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_backbone_in_training_is_read_as_it_is(model):
    model.predict(TEXTS[0])
    model.unfreeze()
    last_linear(model).weight.data.normal_()
    assert_alone_as_in_a_batch(model)


def test_another_thread_can_train_and_copy_the_backbone_meanwhile():
    backbone, tokens = text_model(), torch.randint(5, 30, (1, 9))
    with packing.packed(backbone, 1, lambda: True), ThreadPoolExecutor() as other:
        other.submit(lambda: backbone(tokens).last_hidden_state.sum().backward()).result()
        twin = other.submit(copy.deepcopy, backbone).result()
    assert backbone.encoder.layer[0].output.dense.weight.grad is not None
    layer = twin.encoder.layer[0].output.dense
    layer.weight.data.zero_()
    assert torch.equal(layer(torch.ones(layer.in_features)), layer.bias)


def test_other_precisions_and_large_backbones_get_none(model, monkeypatch):
    with torch.autocast("cpu", torch.bfloat16):
        assert not uses_packed(lambda: model.predict(TEXTS[0]))
    assert not uses_packed(lambda: model.double().predict(TEXTS[0]))
    monkeypatch.setattr(packing, "MAX_PACKED_BYTES", 100)
    assert not uses_packed(lambda: model.float().predict(TEXTS[0]))


def test_a_head_that_runs_in_bfloat16_makes_none(monkeypatch):
    monkeypatch.setattr(reading, "has_bfloat16", lambda device: True)
    config = natpn.HeadConfig(autocast=True)
    model = natpn.attach(text_model(), processor=tokenizer(), config=config)
    model.fit(TEXTS, LABELS, **QUIET).predict(TEXTS[0])
    assert model.backbone not in packing._packed


def test_a_user_can_turn_them_off(model, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model.predict(TEXTS[0])
    assert model.backbone not in packing._packed


def test_they_go_with_the_head_or_the_backbone(model):
    model.predict(TEXTS[0])
    assert model.detach() not in packing._packed
    other = natpn.attach(text_model(), processor=tokenizer()).fit(TEXTS, LABELS, **QUIET)
    other.predict(TEXTS[0])
    layer = weakref.ref(last_linear(other))
    del other
    gc.collect()
    assert layer() is None
