"""Rewrites a convolutional network to compute in 8-bit integers, with fixed scales."""

import tempfile
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxscript.optimizer import remove_unused_nodes

from natpn_head.backends.int8_linear import LARGEST_WEIGHT
from natpn_head.backends.probes import observed
from natpn_head.backends.sessions import Tensors

# What stays in integers between convolutions.
BETWEEN_CONVOLUTIONS = ("Relu", "Add", "MaxPool")


def quantize_convolutions(model: Any, probes: list[Tensors], exact: set[str]) -> None:
    """Rewrites the model in place, but for the `exact` values, if it is of a kind that gains."""
    if not probes or not (nodes := _chosen_nodes(model.graph, exact)):
        return
    _round_weights(model, nodes, probes)
    _shield(model.graph, nodes, exact)
    remove_unused_nodes(model)
    feeds = (
        {x.name: batch[x.name.removeprefix("in:")].numpy() for x in model.graph.input}
        for batch in probes
    )
    quantization.quant_utils.add_pre_process_metadata(model)  # or it logs advice to do so
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, before)
        quantization.quantize_static(
            before,
            after,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv", *BETWEEN_CONVOLUTIONS],
            nodes_to_quantize=nodes,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        model.CopyFrom(onnx.load(after))


def _chosen_nodes(graph: Any, exact: set[str]) -> list[str]:
    """The nodes of a plain convolutional network; none of another kind.

    One convolution alone, as in a ViT, is not worth it. Depthwise ones lose too much.
    """
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    channels = [shapes.get(node.input[1], (1, 1))[1] for node in convolutions[1:]]
    if not channels or min(channels) == 1 or "Relu" not in {x.op_type for x in graph.node}:
        return []
    chosen, integers = [], set[str]()
    for node in graph.node:
        follows = node.op_type in BETWEEN_CONVOLUTIONS and integers.intersection(node.input)
        if (node.op_type == "Conv" or follows) and node.output[0] not in exact:
            chosen.append(node.name)
            integers.update(node.output)
    return chosen


def _shield(graph: Any, chosen: list[str], exact: set[str]) -> None:
    """The quantizer rounds a value for all who read it, so the chosen nodes get copies to round."""
    nodes, copied = [], set[str]()
    for node in graph.node:
        for place, name in enumerate(node.input if node.name in chosen else ()):
            if name in exact and (place == 0 or node.op_type == "Add"):
                node.input[place] = f"{name} copy"
                if name not in copied:
                    nodes.append(helper.make_node("Identity", [name], [f"{name} copy"]))
                copied.add(name)
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _round_weights(model: Any, chosen: list[str], probes: list[Tensors]) -> None:
    """To the steps that int8 has, so that the errors cancel; the bias takes up their mean."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [x for x in model.graph.node if x.op_type == "Conv" and x.name in chosen]
    nodes = [node for node in nodes if node.input[1] in constants]
    means: dict[str, Any] = defaultdict(float)
    for name, value in observed(model, list({node.input[0] for node in nodes}), probes):
        means[name] += value.flatten(2).mean((0, 2)).numpy() / len(probes)
    for node in nodes:
        tensor = constants[node.input[1]]
        weights = numpy_helper.to_array(tensor).reshape(*tensor.dims[:2], -1)
        steps = np.abs(weights).max((1, 2), keepdims=True).clip(1e-12) / LARGEST_WEIGHT
        rounded = steps * _rounded_with_same_sums(weights / steps)
        tensor.CopyFrom(numpy_helper.from_array(rounded.reshape(tensor.dims), tensor.name))
        if len(node.input) > 2 and node.input[2] in constants:
            groups = means[node.input[0]].reshape(-1, weights.shape[1])
            inputs = groups.repeat(len(weights) // len(groups), 0)
            errors = ((rounded - weights).sum(2) * inputs).sum(1)
            bias = numpy_helper.to_array(constants[node.input[2]]) - errors
            node.input[2] = f"{node.output[0]} bias"  # equal biases may have been one tensor
            model.graph.initializer.append(numpy_helper.from_array(bias, node.input[2]))


def _rounded_with_same_sums(kernels: np.ndarray) -> np.ndarray:
    """Along the last axis. Neighbouring pixels are alike, so a kernel's sum counts most."""
    nearest = kernels.round()
    missing = (kernels - nearest).sum(-1, keepdims=True).round()
    ranks = ((nearest - kernels) * np.sign(missing)).argsort(-1).argsort(-1)
    return np.asarray(nearest + (ranks < np.abs(missing)) * np.sign(missing))
