"""Rewrites a graph's linear layers and convolutions to compute in 8-bit integers.

No scale depends on the batch. A linear layer scales each token by its own largest value, after
moving half of each channel's typical size into the weights, as SmoothQuant does. Convolutions have
fixed scales.
"""

import tempfile
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from natpn_head.backends.sessions import Session, Tensors

# Processors without VNNI add two products in 16 bits, which larger weights would overflow. The
# same limit everywhere gives the same answers everywhere.
LARGEST_WEIGHT = 64
# Smaller layers are no faster in integers.
FEWEST_WEIGHTS = 4096
# What stays in integers between convolutions.
BETWEEN_CONVOLUTIONS = ("Relu", "Add", "MaxPool")
CONTRIB = "com.microsoft"


def quantized(graph: bytes, probes: list[Tensors]) -> bytes | None:
    """None if the graph has nothing that would gain. `probes` are batches without padding."""
    model = onnx.load_from_string(graph)
    convolutions = _convolutions(model.graph) if probes else []
    layers = _linear_layers(model.graph)
    if layers:
        _quantize_linear(model, layers, _channel_sizes(model, list(layers), probes))
    if convolutions:
        return _quantize_convolutions(model, convolutions, probes)
    return bytes(model.SerializeToString()) if layers else None


def _linear_layers(graph: Any) -> dict[str, list[Any]]:
    """The products with a large constant matrix, by the value that they take."""
    shapes, layers = {x.name: x.dims for x in graph.initializer}, defaultdict(list)
    for node in graph.node:
        shape = shapes.get(node.input[1], []) if node.op_type == "MatMul" else []
        if len(shape) == 2 and shape[0] * shape[1] >= FEWEST_WEIGHTS:
            layers[node.input[0]].append(node)
    return layers


def _channel_sizes(model: Any, values: list[str], probes: list[Tensors]) -> dict[str, np.ndarray]:
    outputs = len(model.graph.output)
    known = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=x) for x in values if x not in known)
    session, sizes = Session(model.SerializeToString()), dict[str, np.ndarray]()
    del model.graph.output[outputs:]
    for batch in probes:
        found = session(batch)
        for name in values:
            largest = found[name.removeprefix("out:")].abs().flatten(0, -2).amax(0).numpy()
            sizes[name] = np.fmax(sizes.get(name, 0), largest)
    # A channel that the probes left quiet may not stay so.
    return {name: np.fmax(size, max(np.median(size), 1e-6)) for name, size in sizes.items()}


def _quantize_linear(
    model: Any, layers: dict[str, list[Any]], sizes: dict[str, np.ndarray]
) -> None:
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
    used = {name for node in nodes for name in node.input}
    unused = {layer.input[1] for group in layers.values() for layer in group} - used
    for index in reversed([i for i, x in enumerate(graph.initializer) if x.name in unused]):
        del graph.initializer[index]
    graph.ClearField("node")
    graph.node.extend(nodes)
    model.opset_import.append(helper.make_opsetid(CONTRIB, 1))


def _convolutions(graph: Any) -> list[str]:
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
        follows = node.op_type in BETWEEN_CONVOLUTIONS and integers.issuperset(node.input)
        if node.op_type == "Conv" or follows:
            chosen.append(node.name)
            integers.update(node.output)
    return chosen


def _quantize_convolutions(model: Any, nodes: list[str], probes: list[Tensors]) -> bytes:
    from onnxruntime import quantization

    feeds = (
        {x.name: batch[x.name.removeprefix("in:")].numpy() for x in model.graph.input}
        for batch in probes
    )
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
        return after.read_bytes()
