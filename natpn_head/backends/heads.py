"""A head, or an exit, as a graph. Its weights stay out of the stored file, as they hold users' rows."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from natpn_head.backends.sessions import Session, Tensors, agree, program_of
from natpn_head.backends.store import name_of, store, stored
from natpn_head.basics.notices import require
from natpn_head.encoding.encoder import PartStep
from natpn_head.saving.schema import to_record


def head_session(part: nn.Module, function: PartStep, given: Tensors) -> Session | None:
    """Opens the function's graph, checked on the `given` rows.

    None if only PyTorch can run it, as with a term from another package.
    """
    example = {name: tensor[[0, -1, 0]] for name, tensor in given.items()}
    weights, truth = _weights_of(part), function(part, example)
    shapes = [(name, x.dtype, x.shape) for name, x in (weights | example).items()]

    def opened(graph: bytes) -> Session | None:
        with suppress(Exception):  # the runtime's errors have no common base
            read = {name: x for name, x in weights.items() if _location(name).encode() in graph}
            if agree((session := Session(graph, read))(example), truth):
                return session
        return None

    with suppress(Exception):  # nor have the exporter's
        name = name_of(to_record(part, "", {}), shapes)
        if (graph := stored(name)) and (session := opened(graph)):
            return session
        if session := opened(graph := _without_weights(part, function, example)):
            store(name, graph)
        return session
    return None


def _weights_of(part: nn.Module) -> dict[str, Tensor]:
    """The part's tensors, under the names that the exporter gives them."""
    own = (
        *part.named_parameters(remove_duplicate=False),
        *part.named_buffers(remove_duplicate=False),
    )
    return {f"holder.{name}": x.detach().contiguous() for name, x in own if x.numel()}


def _location(name: str) -> str:
    """Where a graph says that a weight is. Finding this in its bytes spares importing `onnx`."""
    return f"({name})"


@torch.no_grad()
def _without_weights(part: nn.Module, function: PartStep, example: Tensors) -> bytes:
    """The function's graph, in which each of the part's tensors is declared but holds nothing."""
    onnx, weights = require("onnx", "onnx"), _weights_of(part)
    # A copy, since the exporter swaps the weights for placeholders while other threads may read.
    part = copy.deepcopy(part)
    program = program_of(part, lambda given: function(part, given), example, optimize=False)
    graph: Any = program.model.graph
    # As inputs, the weights cannot be folded into constants.
    for value in [graph.initializers.pop(name) for name in weights if name in graph.initializers]:
        value.const_value = None
        graph.inputs.append(value)
    program.optimize()
    model = program.model_proto
    del model.graph.input[len(example) :]
    read = {name for node in model.graph.node for name in node.input}
    for name, tensor in ((name, x) for name, x in weights.items() if name in read):
        kind = onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
        declared = model.graph.initializer.add(name=name, dims=tensor.shape, data_type=kind)
        declared.data_location = onnx.TensorProto.EXTERNAL
        declared.external_data.add(key="location", value=_location(name))
    return bytes(model.SerializeToString())
