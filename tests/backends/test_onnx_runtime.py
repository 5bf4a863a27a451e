"""The ONNX back ends, against the same weights in PyTorch."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnxruntime
import pytest
import timm
import torch
from samples import (
    QUIET,
    TOPICS,
    accuracy,
    assert_same,
    count_calls,
    pictures,
    sentences,
    task_data,
    text_model,
    tokenizer,
    vision_model,
)
from torch import nn

import natpn_head as natpn
from natpn_head.backends import BackendError
from natpn_head.cli import main
from natpn_head.serving.options import Options
from natpn_head.serving.service import Service
from natpn_head.sklearn import NatPNClassifier

pytestmark = pytest.mark.filterwarnings("ignore:Only", "ignore:This head's thresholds")
TEXTS, LABELS = sentences(150)
FRESH = sentences(90, seed=1)
STRANGE = sentences(30, tuple(TOPICS), seed=2)[0] + ["tea", "", "moon " * 30]
X, Y = task_data("classification", width=64)


def bert(head="Model"):
    torch.manual_seed(0)
    return text_model(head=head, hidden_size=64, intermediate_size=128, num_hidden_layers=3)


class Tokens(nn.Module):
    """Linear layers over positions, with one channel far larger than the others."""

    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.gain = nn.Linear(64, 64), nn.Linear(64, 3), gain

    def forward(self, x):
        return self.last(self.first(self.gain * x[:, None]).tanh()[:, 0])


def head_session(model):
    return model._runtime._heads[model._head.network][1]


def exported_graph(cache):
    (path,) = (path for path in cache.iterdir() if "-" not in path.name)
    return path


def error(found, truth):
    return float((found - truth).norm() / (truth - truth.mean(0)).norm())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = natpn.attach(bert(), processor=tokenizer()).fit(TEXTS, LABELS, **QUIET)
    model.calibrate(*FRESH).save_pretrained(folder := tmp_path_factory.mktemp("head"))
    return folder


def test_onnx_answers_as_torch_does_without_running_it(saved):
    exact, fast = natpn.load(saved), natpn.load(saved, backend="onnx")
    start = threading.Barrier(4)

    def first_call(_):
        start.wait()
        return fast.predict(STRANGE)

    with ThreadPoolExecutor(4) as pool:
        for p in pool.map(first_call, range(4)):
            assert_same(p, exact.predict(STRANGE))
    calls = count_calls(fast.backbone)
    assert fast.predict(STRANGE).decision == exact.predict(STRANGE).decision
    assert calls == []
    session = head_session(fast)
    assert fast.guarantees == exact.guarantees == {"false_alarm": 0.05, "max_error": None}
    assert fast.drift(STRANGE).drifted == exact.drift(STRANGE).drifted
    assert session is not None
    assert head_session(fast) is session

    for model in (fast, exact):
        with pytest.warns(UserWarning, match="voids"):
            model.update(*sentences(40, ("space",)), **QUIET)
    assert fast.predict(STRANGE).value == exact.predict(STRANGE).value
    with torch.no_grad():
        fast._head.network.decoder.bias[0] += 1e3
    with pytest.warns(UserWarning, match="stale"):
        assert set(fast.predict(STRANGE).value) == {fast.classes[0]}


def test_int8_is_close_and_an_answer_does_not_depend_on_its_batch(saved, tmp_path):
    with pytest.warns(UserWarning, match="set in float32, and it now runs in int8"):
        fast = natpn.load(saved, backend="onnx-int8")
    assert 1e-4 < error(fast.embed(STRANGE), natpn.load(saved).embed(STRANGE)) < 0.05
    alone = fast.predict(STRANGE, batch_size=1)
    assert_same(fast.predict(STRANGE), alone, 1e-4)

    assert fast.guarantees is None
    assert fast.calibrate(*FRESH).guarantees is not None
    fast.save_pretrained(tmp_path)
    again = natpn.load(tmp_path)
    assert (again.backend, again.guarantees) == ("onnx-int8", fast.guarantees)
    assert torch.equal(again.embed(STRANGE), fast.embed(STRANGE))
    assert natpn.load(tmp_path, backend="torch").guarantees is None
    ids = [torch.tensor(row) for row in tokenizer()(TEXTS[:9])["input_ids"]]
    torch.testing.assert_close(again.embed(ids), again.embed(TEXTS[:9]))


def test_sixteen_bits_void_the_guarantees_until_they_are_undone_or_calibrated(saved):
    model = natpn.load(saved, dtype="bfloat16")
    assert model.guarantees is None
    assert model.calibrate(*FRESH).guarantees is not None
    assert model.float().guarantees is None


def test_autocast_is_left_off_where_the_processor_lacks_bfloat16(monkeypatch):
    config = natpn.HeadConfig(autocast=True)
    monkeypatch.setattr("natpn_head.encoding.reading.has_bfloat16", lambda device: True)
    model = natpn.attach(Tokens(), config=config).fit(X[:200], Y[:200], **QUIET).calibrate(X[200:])
    exact = natpn.attach(Tokens()).embed(X)
    assert error(model.embed(X), exact) > 1e-4
    monkeypatch.setattr("natpn_head.encoding.reading.has_bfloat16", lambda device: False)
    assert torch.equal(model.embed(X), exact)
    assert model.guarantees is None


@pytest.mark.parametrize("backend", ["onnx", "onnx-int8"])
def test_pictures_are_fitted_with_earlier_layers_and_the_shift_signal(backend):
    backbone, (images, labels) = vision_model(), pictures(120)
    exact = natpn.attach(copy.deepcopy(backbone)).fit(images, labels, **QUIET)
    fast = natpn.attach(backbone, backend=backend).fit(images, labels, **QUIET)
    fresh, labels = pictures(30, seed=1)
    ours, theirs = (model._head.memory.kept.table for model in (fast, exact))
    for name in ("latent", "layers", "early_statistics", "input_statistics"):
        moved = error(getattr(ours, name), getattr(theirs, name))
        assert moved < (1e-3 if backend == "onnx" or "statistics" in name else 0.2)
    assert (error(ours.latent, theirs.latent) > 1e-3) == (backend == "onnx-int8")
    assert accuracy(fast.predict(fresh), labels) == 1
    assert "accept" not in fast.predict([x.convert("L") for x in fresh]).decision
    assert_same(fast.predict(fresh, batch_size=1), fast.predict(fresh))


@pytest.mark.slow
def test_int8_has_the_same_scales_however_the_pictures_come():
    backbone, images = vision_model(), pictures(6)[0]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))
    found, own = (
        natpn.attach(backbone, processor=x, backend="onnx-int8") for x in (None, transform)
    )
    of_tensors = found.embed([transform(image) for image in images])
    assert "images" not in found._adapter.plan
    assert torch.equal(own.embed(images), of_tensors)
    assert torch.equal(natpn.attach(backbone, backend="onnx-int8").embed(images), of_tensors)


def test_convolutions_on_a_series_are_not_clipped():
    layers = [nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3), nn.ReLU(), nn.Flatten()]
    backbone, series = nn.Sequential(*layers, nn.Linear(32, 3)), 50 + torch.randn(9, 2, 8)
    with pytest.warns(UserWarning, match="No layer"):
        found = natpn.attach(backbone, backend="onnx-int8").embed(series)
    assert error(found, backbone[:-1](series).detach()) < 1e-3


@pytest.mark.slow
def test_a_kept_vision_transformer_keeps_its_predictions():
    backbone, images = timm.create_model("test_vit", img_size=32).eval(), torch.randn(30, 3, 32, 32)
    model = natpn.attach(backbone, keep_classifier=True, backend="onnx").fit(images, **QUIET)
    assert model.predict(images).value == backbone(images).argmax(1).tolist()


@pytest.mark.slow
def test_words_get_their_own_answers():
    words = [text.split() for text in TEXTS]
    tags = [[label] * len(row) for row, label in zip(words, LABELS, strict=True)]
    exact, fast = (
        natpn.attach(bert(), processor=tokenizer(), backend=name).fit(words, tags, **QUIET)
        for name in ("torch", "onnx")
    )
    assert fast.predict(words[:9]).value == exact.predict(words[:9]).value


@pytest.mark.slow
def test_a_decoder_with_rotary_positions_is_read_at_its_last_token():
    backbone = text_model("Llama", num_hidden_layers=1)
    model = natpn.attach(backbone, processor=tokenizer(), backend="onnx")
    truth = [backbone(tokenizer()(x, return_tensors="pt").input_ids)[0][0, -1] for x in TEXTS[:9]]
    assert error(model.embed(TEXTS[:9]), torch.stack(truth).detach()) < 1e-4


def test_a_graph_is_exported_once_but_never_trusted_blindly(tmp_path, monkeypatch):
    monkeypatch.setenv("NATPN_CACHE", str(tmp_path))

    def embed(backbone):
        found = natpn.attach(backbone, backend="onnx").embed(X)
        assert error(found, natpn.attach(backbone).embed(X)) < 1e-5
        return exported_graph(tmp_path)

    path = embed(Tokens())
    written = path.stat().st_ino
    assert embed(Tokens()).stat().st_ino == written
    path.write_bytes(path.read_bytes()[:1000])
    embed(Tokens())
    monkeypatch.setattr(Tokens, "forward", lambda self, x: self.last(self.first(x).sin()))
    embed(Tokens())


def test_damage_that_no_checked_row_meets_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("NATPN_CACHE", str(tmp_path))
    backbone, words = text_model(num_hidden_layers=1), tokenizer()
    natpn.attach(backbone, processor=words, backend="onnx").embed(["tea"])
    path = exported_graph(tmp_path)
    onnx.checker.check_model(path)
    row = (
        backbone.embeddings.word_embeddings.weight[words.vocab["comet"]].detach().numpy().tobytes()
    )
    for stored in tmp_path.iterdir():
        stored.write_bytes(stored.read_bytes().replace(row, bytes(len(row))))
    fast = natpn.attach(backbone, processor=words, backend="onnx")
    fast.embed(["tea"])
    truth = natpn.attach(backbone, processor=words).embed(["comet"])
    torch.testing.assert_close(fast.embed(["comet"]), truth, atol=1e-4, rtol=0)
    assert row in path.read_bytes()


def test_a_failure_of_the_runtime_is_not_taken_for_bad_input(saved, monkeypatch):
    model = natpn.load(saved, backend="onnx")
    row = {"input_ids": torch.tensor([1, 9, 2]), "token_type_ids": torch.tensor([0, 0, 0])}
    model.predict([row])
    with pytest.raises(ValueError, match="cannot read these inputs") as raised:
        model.predict([row | {"token_type_ids": torch.tensor([0, 7, 0])}])
    assert not isinstance(raised.value, BackendError)

    def out_of_memory(*_):
        raise onnxruntime.capi.onnxruntime_pybind11_state.Fail("Failed to allocate memory")

    monkeypatch.setattr(head_session(model)._session, "run", out_of_memory)
    with pytest.raises(BackendError, match="Failed to allocate memory"):
        model.predict([row])
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", out_of_memory)
    with pytest.raises(BackendError, match="Failed to allocate memory"):
        model.embed([row])


def test_a_session_has_no_more_threads_than_the_process_has_cores(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 96)
    monkeypatch.setenv(
        "LOKY_MAX_CPU_COUNT", "1"
    )  # which joblib takes as it does a container's limit
    (model := natpn.attach(Tokens(), backend="onnx")).embed(X)
    ((session,),) = model._runtime._sessions.values()
    assert session._session.get_session_options().intra_op_num_threads == 1


def test_graphs_follow_the_weights():
    model = natpn.attach(backbone := Tokens(), backend="onnx").fit(X, Y, **QUIET)
    with torch.no_grad():
        backbone.first.bias.neg_()
        with pytest.raises(RuntimeError, match="other weights"):
            model.predict(X[:1])  # which needs a graph that fit did not
        backbone.first.bias.neg_()
    before = model.predict(X)
    assert_same(copy.deepcopy(model).predict(X), before)
    with torch.no_grad():
        backbone.first.weight.neg_()
    with pytest.raises(RuntimeError, match="other weights"):
        model.calibrate(X)
    with pytest.raises(RuntimeError, match="other weights"):
        model.predict(X[:1])
    assert error(model.embed(X), natpn.attach(backbone).embed(X)) < 1e-5
    with torch.no_grad():
        backbone.first.weight.neg_()
    assert_same(model.predict(X), before)


def test_harm_by_int8_is_measured_on_the_rows_and_told(recwarn):
    natpn.attach(Tokens(), backend="onnx-int8").fit(X, Y, **QUIET)
    assert not recwarn
    with pytest.warns(UserWarning, match=r"int8 moves the latents .* by \d+% of their spread"):
        natpn.attach(Tokens(1e-3), backend="onnx-int8").fit(X + 300, Y, batch_size=4, **QUIET)


def test_a_row_of_nan_or_zeros_harms_no_other():
    model = natpn.attach(Tokens(), backend="onnx-int8").fit(X, Y, **QUIET)
    rows = X[:4].clone()
    rows[0, 3], rows[1] = torch.nan, 0
    p = model.predict(rows)
    assert p.decision[0] == "unfamiliar"
    assert p.log_evidence[0] < -1e6
    torch.testing.assert_close(model.embed(rows)[1], model.backbone.first.bias.tanh())
    assert_same(p[2:], model.predict(X[2:4]))


@pytest.mark.slow
def test_the_command_line_and_the_estimators_take_a_back_end(saved, tmp_path, capsys):
    fitted = NatPNClassifier(Tokens(), backend="onnx-int8").fit(X, Y.numpy())
    assert fitted.model_.backend == "onnx-int8"
    with pytest.warns(UserWarning, match="thresholds were set in int8"):
        fitted.model_.export_onnx(tmp_path / "float.onnx")
    (data := tmp_path / "rows.csv").write_text("\n".join(["text", *FRESH[0]]), "utf-8")
    for command in ("calibrate", "predict"):
        with pytest.raises(SystemExit):
            main([command, str(saved), str(data), "--backend", "tpu"])
        assert "backend='tpu' is unknown" in capsys.readouterr().err


def test_a_server_does_not_start_on_a_back_end_that_cannot_run(saved):
    with pytest.raises(ValueError, match="float64"):
        Service(natpn.load(saved, backend="onnx").double(), Options()).warm_up()


class Branching(Tokens):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_what_a_back_end_cannot_do_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(ValueError, match="'ONNX' is unknown"):
        natpn.attach(Tokens(), backend="ONNX")
    with pytest.raises(ValueError, match=r'float16.*Use backend="torch"'):
        natpn.attach(Tokens().half(), backend="onnx")
    with pytest.raises(ValueError, match="windows"):
        natpn.attach(bert(), processor=tokenizer(), long_texts="chunk", backend="onnx")
    with pytest.raises(ValueError, match=r'cannot be exported.*Use backend="torch"'):
        natpn.attach(Branching(), backend="onnx").embed(X)
    model = natpn.attach(Tokens(), backend="onnx")
    for train in (model.unfreeze, lambda: model.fit(X, Y, train_backbone=True)):
        with pytest.raises(ValueError, match="can train"):
            train()
    natpn.NatPNHead().fit(X, Y, **QUIET).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has none"):
        natpn.load(tmp_path, backend="onnx")
