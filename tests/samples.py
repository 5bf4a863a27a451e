"""Synthetic data with a known truth, and small real models with random weights."""

import math

import numpy as np
import pytest
import timm
import tokenizers
import torch
import transformers
from PIL import Image
from torch import nn

TASKS = ["classification", "multilabel", "ordinal", "regression", "count", "angle"]
QUIET = {"progress": False}
TOPICS = {
    "food": ["bread", "soup", "salt", "rice", "cake", "café", "tea", "egg"],
    "sport": ["ball", "goal", "team", "race", "win", "run", "net", "cup"],
    "money": ["bank", "loan", "card", "cash", "fee", "tax", "pay", "debt"],
    "space": ["moon", "star", "mars", "sun", "orbit", "comet", "void", "dust"],
}
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def slow(*cases):
    """Cases of a parametrized test that `make test` leaves to `make test-slow`."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.slow) for row in rows]


def blobs(rows=300, width=8, classes=3, seed=0, gap=6.0):
    """Unit Gaussians around fixed centres, and each row's class."""
    centres = torch.randn(20, width, generator=torch.Generator().manual_seed(99))
    labels = torch.arange(rows) % classes
    noise = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
    return gap * nn.functional.normalize(centres)[labels] + noise, labels


def targets_for(task, x, seed=0):
    random = torch.Generator().manual_seed(seed)
    signal = x[..., 0] - 0.5 * x[..., 1]
    noise = torch.randn(signal.shape, generator=random)
    return {
        "classification": x[..., :3].argmax(-1),
        "multilabel": x[..., :3] > 0.3,
        "ordinal": torch.bucketize(signal + 0.2 * noise, torch.tensor([-0.5, 0.5])),
        "regression": 2 * signal + 0.3 * noise,
        "count": torch.poisson((1.5 + 0.5 * signal).exp(), generator=random),
        "angle": torch.remainder(x[..., 0].atan2(x[..., 1]) + 0.1 * noise, 2 * math.pi) - math.pi,
    }[task]


def task_data(task, rows=300, width=6, seed=0):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
    return x, targets_for(task, x, seed + 1000)


def sentences(rows=90, topics=("food", "sport", "money"), seed=0):
    random = np.random.default_rng(seed)
    labels = [topics[row % len(topics)] for row in range(rows)]
    return [" ".join(random.choice(TOPICS[x], random.integers(4, 10))) for x in labels], labels


def pictures(rows=45, seed=0, size=32):
    random = np.random.default_rng(seed)
    labels = [list(COLOURS)[row % 3] for row in range(rows)]
    pixels = [random.normal(COLOURS[x], 25, (size, size, 3)).clip(0, 255) for x in labels]
    return [Image.fromarray(x.astype(np.uint8)) for x in pixels], labels


def tokenizer():
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "##s", *(w for ws in TOPICS.values() for w in ws)]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", eos_token="[SEP]"
    )


def text_model(kind="Bert", head="Model", **overrides):
    sizes = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {
        "T5": {"d_ff": 48, "d_kv": 16, "decoder_start_token_id": 0},
        "XLNet": {"d_inner": 48, "d_head": 16, "d_model": 32, "n_head": 2},
        "GPT2": {"n_positions": 40},
    }.get(kind, {"intermediate_size": 48, "max_position_embeddings": 40})
    config = getattr(transformers, f"{kind}Config")(**{**sizes, "num_labels": 3, **overrides})
    return getattr(transformers, kind + head)(config).eval()


def topic_model():
    """A BERT whose words of one topic have like embeddings, as a trained one's do."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, topics = text_model(), torch.randn(len(TOPICS), 32).repeat_interleave(8, 0)
        model.embeddings.word_embeddings.weight.data[5:37] = topics + 0.8 * torch.randn(32, 32)
    return model


def vision_model(**options):
    model = timm.create_model("test_resnet", **{"num_classes": 5, **options}).eval()
    model.pretrained_cfg |= {"input_size": (3, 32, 32), "hf_hub_id": None}
    return model


def mlp(width=6, outputs=3):
    return nn.Sequential(
        nn.Linear(width, 24), nn.ReLU(), nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, outputs)
    )


def weights_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def same_weights(module, weights):
    return all(torch.equal(tensor, weights[name]) for name, tensor in module.state_dict().items())


def assert_same(first, second, tolerance=2e-3):
    """Two predictions agree, but for their padding, which depends on the batches."""
    torch.testing.assert_close(first.mask, second.mask)
    real = ... if first.mask is None else first.mask

    def assert_close(name, **limits):
        torch.testing.assert_close(
            getattr(first, name)[real], getattr(second, name)[real], **limits
        )

    assert_close("log_evidence", rtol=tolerance, atol=10 * tolerance)
    if first.anomaly_map is not None:
        torch.testing.assert_close(first.anomaly_map, second.anomaly_map, rtol=0.1, atol=0)
    elif first.probs is None and first.confidence is not None:
        assert first.items.location == second.items.location
        assert [x for x in first.value if isinstance(x, str)] == [
            x for x in second.value if isinstance(x, str)
        ]
        for one, other in ((first, second), (first.items, second.items)):
            torch.testing.assert_close(one.confidence, other.confidence, rtol=0, atol=tolerance)
    elif first.probs is None:
        assert_close("value", rtol=tolerance, atol=tolerance)
    else:
        assert first.value == second.value
        assert_close("probs", rtol=0, atol=tolerance)


def accuracy(prediction, labels):
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    return np.mean([ours == truth for ours, truth in zip(prediction.value, labels, strict=True)])


def share(prediction, *decisions):
    return np.isin(prediction.decision, decisions).mean()


def count_calls(module):
    """A list that grows by the batch size at every call."""
    calls = []
    module.register_forward_hook(
        lambda _, __, out: calls.append(len(out if torch.is_tensor(out) else out[0]))
    )
    return calls


def answers_of(model, examples):
    """Every number that a model gives on inputs like the examples, and on strange ones."""
    if isinstance(examples[0], str):
        inputs = sentences(24, tuple(TOPICS), seed=5)[0] + ["tea", "moon " * 30]
    else:
        known = torch.tensor(examples).repeat_interleave(10, 0)
        noise = torch.from_numpy(np.random.default_rng(5).normal(size=known.shape)).float()
        inputs = known + (noise.movedim(0, -1) * torch.logspace(-1, 1, 10).repeat(3)).movedim(-1, 0)
    p = model.predict(inputs)
    names = ["log_evidence", "familiarity", "aleatoric", "epistemic"]
    found = {name: getattr(p, name) for name in names + ["probs", "confidence"] * bool(p.classes)}
    if not p.classes:
        found |= {"value": p.value, "interval": torch.stack(p.interval(0.8))}
    said = repr([list(p.decision), *([list(p.value), p.label_sets(0.8)] if p.classes else [])])
    found["words"] = torch.tensor(list(said.encode()), dtype=torch.uint8)
    return {name: values.contiguous() for name, values in found.items()}
