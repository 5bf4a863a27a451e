"""Rewrites a graph's linear layers to compute in 8-bit integers.

Each token is scaled by its own largest value, so nothing is clipped and no scale depends on the
batch. Before that, half of each channel's typical size moves into the weights, as in SmoothQuant.
"""

from collections import defaultdict
from functools import cache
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
# From this opset on, `QuantizeLinear` takes a scale per token, which spares a division.
BLOCKS_OPSET = 21
CONTRIB = "com.microsoft"
PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0}


def quantize_linear(model: Any, probes: list[Tensors], exact: set[str]) -> None:
    """Rewrites the model in place. Layers that compute one of the `exact` values stay in float32."""
    _as_plain_products(model.graph, exact)
    if layers := _linear_layers(model.graph, exact):
        _rewrite(model, layers, _channel_sizes(model, layers, probes))
        remove_unused_nodes(model)


def _as_plain_products(graph: Any, exact: set[str]) -> None:
    """Turns the other forms of a linear layer over tokens into a `MatMul` with a constant.

    A weight that several layers share, as in ALBERT, is transposed at run time. A layer over
    flattened tokens, as in GPT-2, is a `Gemm`. So is one over pooled features, which is left.
    """
    weights = {x.name: x for x in graph.initializer if _is_large(x.dims)}
    rows = {x.name: x.type.tensor_type.shape.dim[:1] for x in (*graph.input, *graph.value_info)}
    one_per_input = [rows[x.name] for x in graph.input] + [[]]  # an unknown shape counts as such

    def transposed(name: str) -> str:
        if (new := f"{name} transposed") not in weights:
            weights[new] = numpy_helper.from_array(numpy_helper.to_array(weights[name]).T, new)
            graph.initializer.append(weights[new])
        return new

    nodes, sources = [], dict[str, str]()
    for node in graph.node:
        nodes.append(node)
        if node.op_type not in ("Transpose", "MatMul", "Gemm") or node.output[0] in exact:
            continue
        options = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        if node.op_type == "Transpose":
            if node.input[0] in weights and options.get("perm", [1, 0]) == [1, 0]:
                sources[node.output[0]] = node.input[0]
        elif node.op_type == "MatMul":
            if node.input[1] in sources:
                node.input[1] = transposed(sources[node.input[1]])
        elif (
            node.input[1] in weights
            and rows.get(node.input[0], []) not in one_per_input
            and all(options.get(name, usual) == usual for name, usual in PLAIN_GEMM.items())
        ):
            (tokens, weight, *bias), (output,) = node.input, node.output
            weight = transposed(weight) if options.get("transB") else weight
            product = f"{output} without bias" if any(bias) else output
            nodes[-1] = helper.make_node("MatMul", [tokens, weight], [product], product)
            if any(bias):
                nodes.append(helper.make_node("Add", [product, *bias], [output], node.name))
    graph.ClearField("node")
    graph.node.extend(nodes)


def _is_large(shape: Any) -> bool:
    return bool(len(shape) == 2 and shape[0] * shape[1] >= FEWEST_WEIGHTS)


def _linear_layers(graph: Any, exact: set[str]) -> dict[str, list[Any]]:
    """The products with a large constant matrix, by the value that they take."""
    shapes, layers = {x.name: x.dims for x in graph.initializer}, defaultdict(list)
    for node in graph.node:
        shape = shapes.get(node.input[1], []) if node.op_type == "MatMul" else []
        if _is_large(shape) and node.output[0] not in exact:
            layers[node.input[0]].append(node)
    return layers


def _weights_of(layers: list[Any]) -> tuple[str, ...]:
    return tuple(layer.input[1] for layer in layers)


def _channel_sizes(
    model: Any, layers: dict[str, list[Any]], probes: list[Tensors]
) -> dict[tuple[str, ...], np.ndarray]:
    """The largest value of each input channel on the probes, by the weights that read it."""
    sizes: dict[tuple[str, ...], np.ndarray] = {}
    for name, value in observed(model, list(layers), probes):
        key = _weights_of(layers[name])
        sizes[key] = np.fmax(sizes.get(key, 0), value.abs().flatten(0, -2).amax(0).numpy())
    # A channel that the probes left quiet may not stay so.
    return {name: np.fmax(size, max(np.median(size), 1e-6)) for name, size in sizes.items()}


def _rewrite(
    model: Any, layers: dict[str, list[Any]], sizes: dict[tuple[str, ...], np.ndarray]
) -> None:
    graph, nodes = model.graph, list[Any]()
    weights = {tensor.name: tensor for tensor in graph.initializer}

    def constant(value: Any, dtype: type = np.float32) -> str:
        name = f"int8 constant {len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def step(kind: str, *inputs: str, output: str = "", **options: Any) -> str:
        output = output or f"int8 value {len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [output], output, **options))
        return output

    @cache  # layers that share weights also share the rounded ones
    def rounded(names: tuple[str, ...]) -> tuple[str, list[tuple[str, str]]]:
        """The constants for weights that read one value: its factors, their integers and scales."""
        matrices = [numpy_helper.to_array(weights[name]) for name in names]
        reach = np.abs(np.concatenate(matrices, 1)).max(1)
        moved = np.sqrt(sizes[names] / reach.clip(1e-6)) if names in sizes else np.ones_like(reach)
        constants = []
        for matrix in matrices:
            matrix = matrix * moved[:, None]
            scales = np.abs(matrix).max(0).clip(1e-12) / LARGEST_WEIGHT
            constants.append((constant((matrix / scales).round(), np.int8), constant(scales)))
        return constant(1 / moved), constants

    def in_integers(tokens: str, width: int) -> tuple[str, str]:
        """The tokens as integers, and each one's scale."""
        scale = step("Mul", step("ReduceMax", step("Abs", tokens), last), unit)
        if not has_blocks:
            return step("QuantizeLinear", step("Div", tokens, scale), one, zero), scale
        zeros = step("Expand", zero, step("Shape", scale))
        return step("QuantizeLinear", tokens, scale, zeros, axis=-1, block_size=width), scale

    has_blocks = any(not x.domain and x.version >= BLOCKS_OPSET for x in model.opset_import)
    last, zero = constant([-1], np.int64), constant(128, np.uint8)
    one, unit = constant(1), constant(1 / 127)
    firsts = {group[0].output[0]: name for name, group in layers.items()}
    replaced = {node.output[0] for group in layers.values() for node in group}
    for node in graph.node:
        if node.output[0] not in replaced:
            nodes.append(node)
        if (name := firsts.get(node.output[0])) is None:
            continue
        factors, constants = rounded(_weights_of(layers[name]))
        integers, scale = in_integers(step("Mul", name, factors), weights[node.input[1]].dims[0])
        for layer, (matrix, scales) in zip(layers[name], constants, strict=True):
            inputs = (integers, matrix, one, scales, zero)
            product = step("MatMulIntegerToFloat", *inputs, domain=CONTRIB)
            step("Mul", product, scale, output=layer.output[0])
    graph.ClearField("node")
    graph.node.extend(nodes)
    if all(known.domain != CONTRIB for known in model.opset_import):
        model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
