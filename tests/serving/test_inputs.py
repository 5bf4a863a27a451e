"""Every kind of model answers over HTTP as its `predict` does."""

import base64
import io
import json

import numpy as np
import pandas as pd
import pytest
import soundfile
import tokenizers
import torch
import transformers
from PIL import Image
from samples import (
    QUIET,
    TASKS,
    blobs,
    mlp,
    pictures,
    sentences,
    task_data,
    text_model,
    tokenizer,
    vision_model,
)
from tiny_models import tiny_model

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_close(ours, theirs):
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair)
    else:
        assert ours == (pytest.approx(theirs, 1e-3, 1e-3) if type(theirs) is float else theirs)


def assert_answers(client, sent, model, inputs=None):
    response = client.ask(sent)
    assert response.status_code == 200, response.text
    assert_close(response.json(), model.predict(sent if inputs is None else inputs).to_records())


def refusal(client, inputs, **fields):
    response = client.ask(inputs, **fields)
    assert response.status_code == 422
    return response.json()["detail"]


def encoded(contents):
    return base64.b64encode(contents).decode()


def as_file(picture, kind):
    picture.save(file := io.BytesIO(), kind)
    return file.getvalue()


def sound_file(samples, rate=16000, kind="WAV", **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def reader():
    return natpn.attach(text_model(), processor=tokenizer()).fit(*sentences(), **QUIET)


@pytest.fixture(scope="module")
def viewer():
    return natpn.attach(vision_model()).fit(*pictures(), **QUIET)


@pytest.mark.parametrize("task", TASKS)
def test_every_task(task, serve):
    x, y = task_data(task, 100)
    head = natpn.NatPNHead(task).fit(x, y, **QUIET)
    client = serve(head)
    assert_answers(client, [*x[:3].tolist(), [40] * 6], head)
    assert client.ask(x[:1].tolist(), explain=True).json()[0]["neighbours"][0]["id"] == 0
    assert client.ask([]).json() == []


def test_an_ensemble_and_a_plain_module(serve, head, rows):
    model = natpn.attach(mlp(8)).fit(*blobs(), **QUIET)
    for served in (model, natpn.ensemble([head, model])):
        assert_answers(serve(served), [*rows[:3], [1] * 8], served)


def test_named_features_come_in_any_order(serve):
    x, y = blobs(width=3)
    frame = pd.DataFrame(x.numpy(), columns=["age", "load", "heat"])
    head = natpn.NatPNHead().fit(frame, y, **QUIET)
    client, named = serve(head), frame[["heat", "age", "load"]][:4].assign(note="spare")
    assert_answers(client, named.to_dict("records"), head, frame[:4])
    assert_answers(client, x[:4].tolist(), head)
    assert "columns 'heat'" in refusal(client, [{"age": 1, "load": 2}])


def test_features_that_cannot_be_read(serve, head, rows):
    client = serve(head)
    for bad in ("1 2 3", 1.5, [], [None] * 8, ["1"] * 8, [[1], [1, 2]], {"a": 1}, [10**400] * 8):
        assert refusal(client, [rows[0], bad]).startswith("Row 1: This input is")
    assert "7 wide" in refusal(client, [[0] * 7])
    assert "shape (2, 8)" in refusal(client, [rows[:2]])
    assert (
        client.post("/predict", content=json.dumps({"inputs": [[np.nan] * 8]})).status_code == 422
    )


def test_what_is_not_finite_is_null(serve, monkeypatch):
    head = natpn.NatPNHead("regression").fit(*task_data("regression", 100), **QUIET)
    client = serve(head)
    huge = client.ask([[1e300] * 6], explain=True)
    assert json.loads(huge.text, parse_constant=pytest.fail)[0]["decision"] == "unfamiliar"
    monkeypatch.setattr(natpn.Prediction, "aleatoric", torch.tensor([torch.inf, torch.nan]))
    found = json.loads(client.ask([[0] * 6] * 2).text, parse_constant=pytest.fail)
    assert [record["aleatoric"] for record in found] == [None, None]


def test_texts_and_pairs(serve, reader):
    client, pair = serve(reader), {"text": "tea", "text_pair": "soup rice"}
    for texts in (["café cake", "", pair, {"text": "loan"}], [pair, "https://localhost/a.png"]):
        assert_answers(client, texts, reader)
    half_an_emoji = client.post("/predict", content=rb'{"inputs": ["tea \ud83d"]}')
    assert_close(half_an_emoji.json(), reader.predict("tea \ud83d").to_records())
    for bad in (7, None, ["tea"], {"text": "tea", "context": "egg"}, {"input_ids": [99]}):
        assert "Give a string" in refusal(client, [bad])


def test_a_text_that_is_cut_is_named(serve, reader):
    client = serve(reader)
    assert "natpn-truncated" not in client.ask(["tea"]).headers
    assert client.ask(["tea", "egg " * 99, "cup " * 99]).headers["natpn-truncated"] == "1,2"
    assert client.metric("truncated_total") == 2


def test_many_cut_texts_fit_a_proxys_buffer_and_all_are_named(serve, reader):
    cut = [row % 20 != 3 for row in range(1200)]
    client = serve(reader, max_queue=1200, drift_window=0)
    response = client.ask(["egg " * 99 if is_cut else "tea" for is_cut in cut])
    assert sum(len(name) + len(value) + 4 for name, value in response.headers.raw) < 4000
    listed = [int(place) for place in response.headers["natpn-truncated"].split(",")]
    assert len(listed) > 800
    assert listed == np.flatnonzero(cut)[: len(listed)].tolist()
    assert int(response.headers["natpn-truncated-count"]) == sum(cut)
    assert [record["truncated"] for record in response.json()] == cut


def test_explanations(serve, reader):
    texts = ["tea cake soup", "moon star"]
    expected = [
        record | {name: why[name] for name in ("reason", "signals", "neighbours")}
        for record, why in zip(
            reader.predict(texts).to_records(), reader.explain(texts).to_records(), strict=True
        )
    ]
    assert_close(serve(reader).ask(texts, explain=True).json(), expected)


def test_a_label_per_word(serve):
    words = [text.split() for text in sentences(40)[0]]
    tags = [["long" if len(word) > 3 else "short" for word in row] for row in words]
    model = natpn.attach(text_model(), processor=tokenizer(), pooling="none")
    client = serve(model.fit(words, tags, **QUIET))
    assert_answers(client, [["tea", "bread"], "goal net cup"], model)
    decisions = ("accept", "unfamiliar", "shifted", "ambiguous")
    assert sum(client.metric("decisions_total", decision=x) for x in decisions) == 5
    (record,) = client.ask(["tea goal"], explain=True).json()
    reasons = [entry.reason for entry in model.explain(["tea goal"], **QUIET)]
    assert [(x["location"], x["reason"]) for x in record["items"]] == list(enumerate(reasons))


def test_a_sentence_transformer_gets_strings_only_if_they_are_text_to_it(serve, monkeypatch):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    words = tokenizers.Tokenizer.from_str(tokenizer().backend_tokenizer.to_str())
    backbone = SentenceTransformer(modules=[StaticEmbedding(words, embedding_dim=8)], device="cpu")
    model = natpn.attach(backbone).fit(*sentences(), **QUIET)
    assert_answers(serve(model), ["tea cake"], model)
    monkeypatch.setattr(StaticEmbedding, "modalities", ["text", "image"])
    with pytest.raises(ValueError, match="could open a path or a URL"):
        serve(model)


def test_pictures_as_clients_encode_them(serve, viewer):
    picture = pictures(1, seed=3)[0][0]
    png, files = as_file(picture, "PNG"), [as_file(picture, x) for x in ("JPEG", "WEBP", "TIFF")]
    sent = [
        encoded(png),
        f"data:image/png;base64,{encoded(png)}",
        base64.encodebytes(png).decode(),
        base64.urlsafe_b64encode(png).decode().rstrip("="),
    ]
    assert_answers(serve(viewer), sent + list(map(encoded, files)), viewer, [png] * 4 + files)


def test_no_path_or_url_is_opened(serve, viewer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture, client = pictures(1)[0][0], serve(viewer)
    for name in ("a.png", "abcd"):  # the second is valid base64 too
        picture.save(name, "PNG")
        assert len(viewer.predict([name])) == 1
    whole = tmp_path / "a.png"
    named = ["a.png", "abcd", str(whole), whole.as_uri(), f"{client.base_url}/a.png"]
    for bad in [*named, {"bytes": None, "path": "a.png"}, {"image": "a.png"}, ["a.png"]]:
        assert "base64" in refusal(client, [bad])
    assert "not the base64 of a picture" in refusal(client, [encoded(as_file(picture, "EPS"))])


def test_a_broken_picture_fails_its_own_request_only(serve, viewer, hold):
    files = [as_file(picture, "PNG") for picture in pictures(5, seed=3)[0]]
    expected, client = viewer.predict(files).to_records(), serve(viewer)
    gate = hold(viewer, "predict")
    good = [client.ask_later([encoded(files[0])])]
    assert gate.reached.wait(60)
    bad = client.ask_later([encoded(files[0]), encoded(files[1][:200])])  # its header is whole
    good += [client.ask_later([encoded(file)]) for file in files[1:]]
    client.wait_for("waiting_inputs", 6)
    gate.opened.set()
    assert_close([x.result().json()[0] for x in good], expected)
    assert gate.sizes[1] == 6
    assert bad.result().status_code == 422
    assert bad.result().json()["detail"].startswith("Row 1: An image cannot be read")
    assert "pixels" in refusal(client, [encoded(as_file(Image.new("1", (9000, 9000)), "PNG"))])


@pytest.fixture(scope="module")
def tones():
    return [sound_file(0.5 * np.sin(np.arange(1000) / (2 + row))) for row in range(24)]


@pytest.fixture(scope="module")
def listener(tones):
    extractor = transformers.Wav2Vec2FeatureExtractor()
    model = natpn.attach(tiny_model("audio", "wav2vec2")[0], processor=extractor)
    return model.fit(tones, [0] * 12 + [1] * 12, **QUIET)


def flac_that_states(frames, samples):
    contents = bytearray(sound_file(samples, kind="FLAC"))
    contents[22:42] = frames.to_bytes(4) + bytes(16)  # and no checksum
    return bytes(contents)


def test_sounds(serve, listener, tones, tmp_path):
    client = serve(listener)
    assert_answers(client, list(map(encoded, tones[:2])), listener, tones[:2])
    (path := tmp_path / "a.wav").write_bytes(tones[0])
    for bad in (str(path), {"path": str(path)}, "abcd"):
        assert "base64" in refusal(client, [bad])
    assert "has 1000 s" in refusal(client, [encoded(sound_file(np.zeros(1000), rate=1))])


@pytest.mark.parametrize("stated", [0, 2**31], ids=["unknown", "too long"])
def test_a_short_sound_is_answered_whatever_its_header_states(stated, serve, listener):
    tone = 0.5 * np.sin(np.arange(1000) / 3)
    sent = [encoded(flac_that_states(stated, tone))]
    assert_answers(serve(listener), sent, listener, [sound_file(tone, kind="FLAC")])


def test_a_long_sound_is_refused_whatever_its_header_states(serve, listener, monkeypatch):
    monkeypatch.setattr("natpn_head.serving.inputs.MAX_SOUND_SECONDS", 10)
    samples = np.concatenate([np.random.default_rng(0).normal(0, 0.2, 8000), np.zeros(400_000)])
    whole = sound_file(samples, kind="MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    headless = whole[whole.index(whole[:2], whole.index(b"LAME")) :]
    assert soundfile.info(io.BytesIO(headless)).duration < 10
    client = serve(listener)
    for contents in (whole, headless, flac_that_states(0, samples)):
        # Of 25 s, so decoding stopped early.
        assert "has 12 s or more" in refusal(client, [encoded(contents)])


def test_members_that_take_different_inputs_are_refused(serve, reader):
    other = natpn.NatPNHead().fit(blobs(90)[0], sentences()[1], **QUIET)
    with pytest.raises(ValueError, match="'features', 'texts'"):
        serve(natpn.ensemble([reader, other]))
