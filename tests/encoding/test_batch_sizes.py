"""How many inputs go through the backbone at once."""

import pytest
import torch
from samples import sentences, text_model, tokenizer

import natpn_head as natpn


@pytest.fixture(scope="module")
def model():
    return natpn.attach(text_model(max_position_embeddings=128), processor=tokenizer()).fit(
        *sentences(60), progress=False
    )


def passes(model, texts, **options):
    """The prediction, and the rows and tokens per row of each pass."""
    shapes = []
    with model.backbone.embeddings.register_forward_hook(
        lambda module, args, output: shapes.append(tuple(output.shape[:2]))
    ):
        return model.predict(texts, progress=False, **options), shapes


def test_short_texts_fill_a_batch_unless_its_size_is_given(model):
    texts = sentences(900)[0]
    filled, shapes = passes(model, texts)
    assert max(rows for rows, _ in shapes) > 32
    assert max(rows * tokens for rows, tokens in shapes) <= 2048
    given, shapes = passes(model, texts, batch_size=32)
    assert max(rows for rows, _ in shapes) == 32
    assert filled.value == given.value
    torch.testing.assert_close(filled.log_evidence, given.log_evidence, atol=1e-3, rtol=1e-4)


def test_long_texts_go_32_at_a_time(model):
    text = " ".join(sentences(1)[0][0].split()[:1] * 100)
    assert [rows for rows, _ in passes(model, [text] * 70)[1]] == [32, 32, 6]
