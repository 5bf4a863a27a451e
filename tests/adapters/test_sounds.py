import io

import numpy as np
import pytest
import soundfile
import torch
import transformers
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
