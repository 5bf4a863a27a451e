"""Runs PyTorch's ONNX exporter."""

import contextlib
import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from natpn_head.basics.notices import require

FreeDimensions = Callable[[str, Tensor], list[int]]

# The exporter patches PyTorch for the whole process while it works.
exporting = threading.RLock()


class ExportError(Exception):
    """Its message follows the name of what has no graph."""


@torch.no_grad()
def traced(
    module: nn.Module,
    example: Mapping[str, Tensor],
    outputs: list[str],
    free_dimensions: FreeDimensions,
    opset: int | None = None,
    prefix: str = "",
    optimize: bool = True,
) -> Any:
    """The module's ONNX program, for any number of rows. `prefix` starts its inputs' names."""
    require("onnxscript", "onnx")
    shapes = tuple(
        {0: "batch"} | dict.fromkeys(free_dimensions(name, tensor), "length")
        for name, tensor in example.items()
    )
    try:
        with exporting, _quietly():
            program = torch.onnx.export(
                module,
                tuple(tensor.contiguous() for tensor in example.values()),
                input_names=[prefix + name for name in example],
                output_names=outputs,
                dynamic_shapes=(shapes,),
                opset_version=opset,
                optimize=optimize,
                verbose=False,
            )
    except Exception as error:  # the exporter's errors have no common base
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".:")
        raise ExportError(f"cannot be exported to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this computer
    return program


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports much that a user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
