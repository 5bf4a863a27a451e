"""The rewrites of a graph find their layers in each form that the exporter gives them."""

import onnx
import pytest
import torch
from samples import sentences, slow, text_model, tokenizer

import natpn_head as natpn
from natpn_head.backends import runtime

TEXTS = sentences(20)[0]
SIZES = {
    "GPT2": {},
    "Albert": {"intermediate_size": 128, "embedding_size": 16},
    "OPT": {"ffn_dim": 128, "word_embed_proj_dim": 128},
    "Llama": {"intermediate_size": 128},
}


@pytest.fixture
def graphs(monkeypatch):
    """The backbone's graphs, as they are opened."""
    opened, session = [], runtime.Session
    monkeypatch.setattr(runtime, "Session", lambda graph: opened.append(graph) or session(graph))
    return opened


@pytest.mark.parametrize(
    ("kind", "products", "matrices"),
    [("GPT2", 8, 8), ("Albert", 12, 6), *slow(("OPT", 12, 12), ("Llama", 14, 14))],
)
def test_every_linear_layer_of_two_blocks_is_rewritten(kind, products, matrices, graphs):
    backbone = text_model(kind, hidden_size=128, **SIZES[kind])
    truth = natpn.attach(backbone, processor=tokenizer()).embed(TEXTS)
    found = natpn.attach(backbone, processor=tokenizer(), backend="onnx-int8").embed(TEXTS)
    assert 1e-4 < (found - truth).norm() / (truth - truth.mean(0)).norm() < 0.05
    nodes = onnx.load_from_string(graphs[-1]).graph.node
    weights = [node.input[1] for node in nodes if node.op_type == "MatMulIntegerToFloat"]
    assert (len(weights), len(set(weights))) == (products, matrices)


@pytest.mark.parametrize("kind", ["Bert", *slow("DistilBert")])
def test_attention_splits_its_own_heads_and_keeps_its_mask(kind, graphs):
    backbone = text_model(kind, initializer_range=0.3)
    truth = natpn.attach(backbone, processor=tokenizer()).embed(TEXTS)
    found = natpn.attach(backbone, processor=tokenizer(), backend="onnx").embed(TEXTS)
    torch.testing.assert_close(found, truth, atol=1e-4, rtol=1e-4)
    nodes = [x for x in onnx.load_from_string(graphs[-1]).graph.node if x.op_type == "Attention"]
    assert [onnx.helper.get_node_attr_value(node, "q_num_heads") for node in nodes] == [2, 2]
