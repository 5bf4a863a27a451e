"""Rewrites a graph's linear layers to compute in 8-bit integers.

Each token is scaled by its own largest value, so nothing is clipped and no scale depends on the
batch. Before that, half of each channel's typical size moves into the weights, as in SmoothQuant.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from natpn_head.backends.probes import observed
from natpn_head.backends.sessions import Tensors

# Processors without VNNI add two products in 16 bits, which larger weights would overflow. The
# same limit everywhere gives the same answers everywhere.
LARGEST_WEIGHT = 64
# Smaller layers are no faster in integers.
FEWEST_WEIGHTS = 4096
CONTRIB = "com.microsoft"


def quantize_linear(model: Any, probes: list[Tensors], exact: set[str]) -> bool:
    """In place, but for the `exact` values. It says whether there was a layer to rewrite."""
    if layers := _linear_layers(model.graph, exact):
        _rewrite(model, layers, _channel_sizes(model, list(layers), probes))
        remove_unused_nodes(model)
    return bool(layers)


def _linear_layers(graph: Any, exact: set[str]) -> dict[str, list[Any]]:
    """The products with a large constant matrix, by the value that they take."""
    shapes, layers = {x.name: x.dims for x in graph.initializer}, defaultdict(list)
    for node in graph.node:
        shape = shapes.get(node.input[1], []) if node.op_type == "MatMul" else []
        if (
            len(shape) == 2
            and shape[0] * shape[1] >= FEWEST_WEIGHTS
            and node.output[0] not in exact
        ):
            layers[node.input[0]].append(node)
    return layers


def _channel_sizes(model: Any, values: list[str], probes: list[Tensors]) -> dict[str, np.ndarray]:
    sizes: dict[str, np.ndarray] = {}
    for name, value in observed(model, values, probes):
        sizes[name] = np.fmax(sizes.get(name, 0), value.abs().flatten(0, -2).amax(0).numpy())
    # A channel that the probes left quiet may not stay so.
    return {name: np.fmax(size, max(np.median(size), 1e-6)) for name, size in sizes.items()}


def _rewrite(model: Any, layers: dict[str, list[Any]], sizes: dict[str, np.ndarray]) -> None:
    graph, nodes = model.graph, list[Any]()
    weights = {tensor.name: tensor for tensor in graph.initializer}

    def constant(value: Any, dtype: type = np.float32) -> str:
        name = f"int8 constant {len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def step(kind: str, *inputs: str, output: str = "", domain: str = "") -> str:
        output = output or f"int8 value {len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [output], output, domain=domain))
        return output

    last, unit, zero = constant([-1], np.int64), constant(1 / 127), constant(128, np.uint8)
    firsts = {group[0].output[0]: name for name, group in layers.items()}
    replaced = {node.output[0] for group in layers.values() for node in group}
    for node in graph.node:
        if node.output[0] not in replaced:
            nodes.append(node)
        if (name := firsts.get(node.output[0])) is None:
            continue
        matrices = [numpy_helper.to_array(weights[layer.input[1]]) for layer in layers[name]]
        reach = np.abs(np.concatenate(matrices, 1)).max(1)
        moved = np.sqrt(sizes[name] / reach.clip(1e-6)) if name in sizes else np.ones_like(reach)
        smooth = step("Mul", name, constant(1 / moved))
        largest = step("ReduceMax", step("Abs", smooth), last)
        integers = step("QuantizeLinear", step("Div", smooth, largest), unit, zero)
        for layer, matrix in zip(layers[name], matrices, strict=True):
            matrix = matrix * moved[:, None]
            scales = np.abs(matrix).max(0).clip(1e-12) / LARGEST_WEIGHT
            rounded = constant((matrix / scales).round(), np.int8)
            inputs = (integers, rounded, unit, constant(scales), zero)
            product = step("MatMulIntegerToFloat", *inputs, domain=CONTRIB)
            step("Mul", product, largest, output=layer.output[0])
    graph.ClearField("node")
    graph.node.extend(nodes)
    if all(known.domain != CONTRIB for known in model.opset_import):
        model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
