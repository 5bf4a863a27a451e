"""Cuts a backbone's graph at its exits, into stages that run one after the other.

A stage takes the backbone's inputs, and those values of earlier stages that have a row per input.
Anything else that it needs, such as a shape, it computes again. So any rows may be left out between
two stages.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx
from onnx import helper

from natpn_head.backends.sessions import POOLED
from natpn_head.data.rows import STATISTICS


def stages_of(graph: bytes, layers: Sequence[int]) -> list[bytes]:
    """One stage up to each of these `Reading.layers`, which it gives as `POOLED`, and one for the rest.

    The first stage also gives any shift statistics.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph))
    cutter = _Cutter(model)
    statistics = [f"out:{x}" for x in STATISTICS.values() if f"out:{x}" in cutter.outputs]
    joining = cutter.makers["out:layers"]
    pooled = joining.input if joining.op_type == "Concat" else joining.output
    ends = [pooled[layer] for layer in layers]
    wanted = [[end] for end in ends] + [[x for x in cutter.outputs if x not in statistics]]
    wanted[0] += statistics
    cuts = [cutter.next_stage(own) for own in wanted]
    stages = []
    for index, (nodes, taken) in enumerate(cuts):
        made = {name for node in nodes for name in node.output}
        handed_on = sorted(made & {name for _, later in cuts[index + 1 :] for name in later})
        given = {name: f"out:{name}" for name in handed_on}
        renamed = [helper.make_node("Identity", [f"in:{x}"], [x]) for x in taken]
        renamed += [helper.make_node("Identity", [x], [name]) for x, name in given.items()]
        outputs = [cutter.described(x, name) for x, name in given.items()]
        outputs += [cutter.described(x, x) for x in wanted[index] if x.startswith("out:")]
        if index < len(ends):
            renamed.append(helper.make_node("Flatten", [ends[index]], [f"out:{POOLED}"]))
            outputs.append(
                helper.make_tensor_value_info(f"out:{POOLED}", onnx.TensorProto.FLOAT, None)
            )
        inputs = [cutter.described(x, f"in:{x}") for x in taken]
        steps = [*renamed[: len(taken)], *nodes, *renamed[len(taken) :]]
        stages.append(cutter.serialized(steps, inputs, outputs))
    return stages


class _Cutter:
    """Shares a graph's nodes out among stages."""

    def __init__(self, model: Any) -> None:
        graph, self._model = model.graph, model
        self.outputs = [output.name for output in graph.output]
        self.makers = {name: node for node in graph.node for name in node.output}
        self._values = {x.name: x for x in (*graph.value_info, *graph.output)}
        self._rows = graph.input[0].type.tensor_type.shape.dim[0]
        self._known: set[str] = set()

    def next_stage(self, wanted: Iterable[str]) -> tuple[list[Any], list[str]]:
        """The nodes that compute these values, and the values that they take from earlier stages."""
        needed, nodes = set(wanted), []
        for node in reversed(self._model.graph.node):
            if any(name in needed and name not in self._known for name in node.output):
                nodes.append(node)
                needed.update(node.input)
        made = {name for node in nodes for name in node.output}
        taken = sorted((needed & self._known) - made)
        self._known |= set(filter(self._can_be_handed_on, made))
        return nodes[::-1], taken

    def _can_be_handed_on(self, name: str) -> bool:
        """Whether a value has a row per input. One that was in int8 is handed on as it was."""
        if name not in self._values or self.makers[name].op_type == "DequantizeLinear":
            return False
        return bool(self._values[name].type.tensor_type.shape.dim[:1] == [self._rows])

    def described(self, value: str, name: str) -> Any:
        """The type and shape of a value, under another name."""
        return helper.make_value_info(name, self._values[value].type)

    def serialized(self, nodes: list[Any], inputs: list[Any], outputs: list[Any]) -> bytes:
        """A graph of these nodes, with the weights and the backbone's inputs that they read."""
        whole, read = self._model.graph, {name for node in nodes for name in node.input}
        made = {name for node in nodes for name in node.output} - {x.name for x in outputs}
        graph = helper.make_graph(
            nodes,
            whole.name,
            [x for x in whole.input if x.name in read] + inputs,
            outputs,
            [x for x in whole.initializer if x.name in read],
            value_info=[x for x in whole.value_info if x.name in made],
        )
        versions = {"opset_imports": self._model.opset_import, "ir_version": self._model.ir_version}
        return bytes(helper.make_model(graph, **versions).SerializeToString())
