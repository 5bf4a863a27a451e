import io
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from scipy import signal
from tiny_models import tiny_model

import natpn_head as natpn

PCM = (16000 * np.sin(np.arange(4000) / 9)).astype(np.int16)


@pytest.fixture(scope="module")
def model():
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    return natpn.attach(tiny_model("audio", "wav2vec2")[0], processor=extractor)


def as_file(kind="WAV"):
    soundfile.write(file := io.BytesIO(), np.stack([PCM, PCM], 1), 16000, format=kind)
    return file.getvalue()


def test_files_bytes_and_samples_agree(model, tmp_path):
    (tmp_path / "a.flac").write_bytes(as_file("FLAC"))
    inputs = [PCM, as_file(), tmp_path / "a.flac", {"bytes": as_file(), "path": "a.wav"}]
    inputs += [PCM.astype(np.int32) << 16, PCM.astype(np.int64) << 48]
    truth = model.embed([PCM / 2**15])
    torch.testing.assert_close(model.embed(inputs), truth.expand(6, -1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"array": PCM.tolist(), "sampling_rate": 16000}, "how loud"),
        (PCM.astype(np.int32), "how loud"),
        (as_file()[:30], "cannot be read as sound"),
        (PCM[:3], "too few"),
        (PCM[:0], "empty"),
        ({"array": PCM, "hertz": 8000}, "sampling_rate"),
        ({"array": PCM, "sampling_rate": 0}, "samples per second"),
        ({"array": PCM.reshape(2, 2, -1), "sampling_rate": 8000}, "several sounds in a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_sound_is_refused_by_its_row(item, message, model):
    with pytest.raises(ValueError, match=f"Row 1.*{message}"):
        model.embed([PCM, item])


def test_sound_past_a_spectrograms_length_is_counted():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_length": 20}
    backbone = transformers.ASTModel(transformers.ASTConfig(intermediate_size=16, **sizes))
    model = natpn.attach(backbone, processor=transformers.ASTFeatureExtractor(max_length=20))
    with pytest.warns(UserWarning, match="1 input was longer"):
        model.embed([PCM[:3500], PCM])


@pytest.mark.parametrize("channels", [1, 2, 6])
def test_channels_are_averaged_on_either_axis(channels, model):
    sound = np.random.default_rng(0).uniform(-1, 1, (4000, channels)).astype(np.float32)
    truth = model.embed([sound.mean(1)])
    for inputs in (sound, torch.tensor(sound), [sound], [sound.T], sound.T[None]):
        torch.testing.assert_close(model.embed(inputs), truth)
    torch.testing.assert_close(natpn.attach(model.backbone).embed(sound), truth)


def test_a_rate_is_used_wherever_it_is_given(model):
    stereo = np.stack([PCM, PCM])
    decoded = SimpleNamespace(data=torch.tensor(stereo / 2**15), sample_rate=8000, pts_seconds=0)
    inputs = [
        (8000, stereo.T),
        (stereo, np.int64(8000)),
        {"raw": PCM, "sampling_rate": 8000},
        {"waveform": torch.tensor(stereo), "sample_rate": 8000},
        {"audio": PCM, "sampling_rate": 8000},
        {"audio": (8000, PCM)},
        {"audio": {"path": "gone.wav", "array": PCM, "sampling_rate": 8000}},
        {"audio": SimpleNamespace(get_all_samples=lambda: decoded)},
        decoded,
    ]
    truth = model.embed([signal.resample_poly(PCM / 2**15, 2, 1)])
    torch.testing.assert_close(
        model.embed(inputs), truth.expand(len(inputs), -1), atol=1e-5, rtol=0
    )


def test_a_rate_that_cannot_be_used_is_named(model):
    with pytest.raises(ValueError, match="No feature extractor"):
        natpn.attach(model.backbone).embed([(8000, PCM)])
    own = natpn.attach(model.backbone, processor=lambda samples: samples / 2**15)
    with pytest.warns(UserWarning, match="without their rate of 8000"):
        torch.testing.assert_close(own.embed([(8000, PCM)]), model.embed([PCM]))


@pytest.fixture
def loud_then_soft():
    """A sound whose start takes far more bytes per second than its rest."""
    noise = np.random.default_rng(0).uniform(-0.4, 0.4, 8000)
    return np.concatenate([noise, np.tile(PCM / 2**16, 18)])


def test_a_flac_of_unknown_length_is_read_whole(model, loud_then_soft):
    soundfile.write(file := io.BytesIO(), loud_then_soft, 16000, format="FLAC")
    streamed = bytearray(file.getvalue())
    streamed[22:42] = bytes(20)  # the count of samples and the checksum
    assert soundfile.info(io.BytesIO(streamed)).frames != len(loud_then_soft)
    truth = soundfile.read(io.BytesIO(file.getvalue()))[0]
    torch.testing.assert_close(model.embed([bytes(streamed)]), model.embed([truth]))


@pytest.mark.parametrize("tag", [b"", b"ID3\3\0\0\0\0\1\0" + bytes(128)], ids=["bare", "tagged"])
def test_an_mp3_without_a_xing_frame_is_read_whole(tag, model, loud_then_soft):
    options = {"format": "MP3", "bitrate_mode": "VARIABLE", "compression_level": 0.2}
    soundfile.write(file := io.BytesIO(), loud_then_soft, 16000, **options)
    whole = file.getvalue()
    streamed = tag + whole[whole.index(whole[:2], whole.index(b"LAME")) :]
    assert soundfile.info(io.BytesIO(streamed)).frames < len(loud_then_soft) / 2
    frames = natpn.attach(
        model.backbone, processor=transformers.Wav2Vec2FeatureExtractor(), pooling="none"
    )
    lengths = [frames.embed([x]).shape[1] for x in (loud_then_soft, whole, streamed)]
    assert lengths[0] == lengths[1] <= lengths[2] < 1.03 * lengths[0]


def test_a_sound_and_its_rate_are_one_input_alone_or_in_any_collection(model):
    stereo = np.stack([PCM, PCM])
    truth = model.embed([signal.resample_poly(PCM / 2**15, 2, 1)])
    decoded = SimpleNamespace(data=stereo, sample_rate=8000, pts_seconds=0)
    rows = torch.utils.data.Subset([(torch.tensor(stereo), 8000)], [0])
    for inputs in (
        (PCM, 8000),
        (8000, stereo.T),
        (torch.tensor(stereo), 8000),
        {"waveform": stereo, "sample_rate": 8000},
        SimpleNamespace(get_all_samples=lambda: decoded),
        [(PCM, 8000)],
        [((PCM, 8000), "label")],
        rows,
        torch.utils.data.DataLoader(rows),
    ):
        torch.testing.assert_close(model.embed(inputs), truth, atol=1e-5, rtol=0)
    mixed = model.embed([{"array": PCM, "sampling_rate": 8000}, (PCM, 8000)])
    torch.testing.assert_close(mixed, truth.expand(2, -1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("labels", [(0, 1), (1987, 2000), (5000, 3)])
def test_a_label_beside_a_sound_is_not_a_rate(labels, model):
    found = model.embed([(PCM, label) for label in labels])
    torch.testing.assert_close(found, model.embed([PCM, PCM]))


def test_rates_are_not_taken_for_labels(model):
    with pytest.raises(ValueError, match="labels"):
        model.fit([(PCM, 8000), (PCM, 16000)] * 6)


def test_two_rows_alone_stay_two_sounds_with_a_warning(model):
    with pytest.warns(UserWarning, match=r"two sounds.*pass \[array\]"):
        found = model.embed(np.stack([PCM, PCM // 2]))
    torch.testing.assert_close(found, model.embed([PCM, PCM // 2]))
