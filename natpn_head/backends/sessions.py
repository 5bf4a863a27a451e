"""From a PyTorch module to an ONNX graph, and from a graph to a function of named tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import joblib  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn

from natpn_head.basics.notices import require
from natpn_head.export.tracing import FreeDimensions, traced

Tensors = dict[str, Tensor]
# The output of a stage that its exit reads.
POOLED = "pooled"
# The first is faster, with one operator for attention, but its rotary embeddings take no batches.
OPSETS = (23, 20)
# Relative to the largest value of an output.
TOLERANCE = 1e-3
# A product with a factor folded in loses the fast kernel for a single row. The fused norm is a
# scalar loop, which takes a quarter of MiniLM's time in int8.
SLOWER_FUSED = ["MatMulScaleFusion", "SkipLayerNormFusion"]


class _Named(nn.Module):
    def __init__(self, holder: nn.Module, function: Callable[[Tensors], Tensors], names: list[str]):
        super().__init__()
        self.holder, self.function, self.names, self.training = holder, function, names, False

    def forward(self, *inputs: Tensor) -> Tensors:
        return self.function(dict(zip(self.names, inputs, strict=True)))


@torch.no_grad()
def program_of(
    holder: nn.Module,
    function: Callable[[Tensors], Tensors],
    example: Mapping[str, Tensor],
    free_dimensions: FreeDimensions = lambda name, tensor: [],
    opset: int = OPSETS[-1],
    optimize: bool = True,
) -> Any:
    """The ONNX program of a function whose weights are in `holder`, for any number of rows."""
    outputs = [f"out:{name}" for name in function(dict(example))]
    module = _Named(holder, function, list(example))
    return traced(module, example, outputs, free_dimensions, opset, "in:", optimize)


def without_outputs(graph: bytes, names: Iterable[str]) -> bytes:
    """The graph without these outputs, and without the nodes that only they needed."""
    model, dropped = require("onnx", "onnx").load_from_string(graph), {f"out:{x}" for x in names}
    for output in [output for output in model.graph.output if output.name in dropped]:
        model.graph.output.remove(output)
    require("onnxscript.optimizer", "onnx").remove_unused_nodes(model)
    return bytes(model.SerializeToString())


def sources_of(graph: Any, outputs: Iterable[str]) -> set[str]:
    """The names of all values in an ONNX graph that these outputs are computed from."""
    needed = {f"out:{name}" for name in outputs}
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
    return needed


class Session:
    """Runs a graph on the CPU, with PyTorch's number of threads, but at most one per usable core.

    `weights` are those that the graph only declares.
    """

    def __init__(self, graph: bytes, weights: Tensors | None = None) -> None:
        runtime = require("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        # PyTorch counts the machine's cores; joblib also knows a container's CPU limit.
        options.intra_op_num_threads = min(torch.get_num_threads(), joblib.cpu_count())
        options.log_severity_level = 4
        # Threads that spin between runs would take the cores from the next session and from PyTorch.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if weights:
            values = [runtime.OrtValue.ortvalue_from_numpy(x.numpy()) for x in weights.values()]
            options.add_external_initializers(list(weights), values)
            self._weights = values  # which the session does not keep alive
        self._session: Any = runtime.InferenceSession(
            graph,
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=SLOWER_FUSED,
        )
        self._inputs = [(x.name, x.name.removeprefix("in:")) for x in self._session.get_inputs()]
        self._outputs = [x.name.removeprefix("out:") for x in self._session.get_outputs()]

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        found = self._session.run(None, {own: inputs[name].numpy() for own, name in self._inputs})
        return dict(zip(self._outputs, map(torch.from_numpy, found), strict=True))


def agree(found: Tensors, truth: Tensors) -> bool:
    """Whether the tensors are equal but for rounding, wherever the truth is finite."""

    def is_close(ours: Tensor, theirs: Tensor) -> bool:
        if ours.shape != theirs.shape or not theirs.is_floating_point():
            return torch.equal(ours, theirs)
        real = theirs.isfinite()
        limit = TOLERANCE * torch.where(real, theirs, 0).abs().max() + 1e-6
        return bool(((ours - theirs).abs() <= limit)[real].all())

    return found.keys() == truth.keys() and all(is_close(found[n], x) for n, x in truth.items())
