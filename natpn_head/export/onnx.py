"""Backbone, head and thresholds as one ONNX graph, which is checked before it is written."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from natpn_head.adapter import Adapter
from natpn_head.basics.copies import on_cpu
from natpn_head.basics.files import replacing
from natpn_head.basics.notices import require
from natpn_head.calibration import DECISIONS, sharpened
from natpn_head.data.placements import stretched
from natpn_head.data.rows import Reading
from natpn_head.encoding.batches import similar_rows
from natpn_head.encoding.unfreezing import in_eval_mode
from natpn_head.export.tracing import ExportError, traced
from natpn_head.network import PosteriorNetwork
from natpn_head.state import FitState

TOLERANCE = 1e-4
# Protocol buffers hold no more, and one file is the point.
MAX_BYTES = 2 * 2**30

Inputs = dict[str, Tensor]


class Graph(nn.Module):
    """The module that is exported. It gives no entropies or intervals, as ONNX lacks lgamma."""

    def __init__(self, head: FitState, adapter: Adapter | None, names: list[str]) -> None:
        super().__init__()
        self.head, self.adapter, self.names = head, adapter, names

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        head, family = self.head, self.head.network.family
        reading = Reading(latent=inputs[0])
        if self.adapter is not None:
            batch = dict(zip(self.names, inputs, strict=True))
            reading = head.layout.read_padded(self.adapter, batch, head.shift is not None)
        scores = head.answer(reading)
        outputs: dict[str, Any] = {"value": scores.value} if "value" in family.recorded else {}
        scores = replace(scores, estimate=sharpened(scores.estimate, head.calibration.sharpening))
        if (probs := family.probs(scores.estimate, scores.log_evidence)) is not None:
            confidence = family.confidence(scores.estimate, scores.log_evidence, scores.value)
            outputs |= {"probs": probs, "confidence": confidence}
        outputs |= {
            "log_evidence": scores.log_evidence,
            "familiarity": head.calibration.familiarity(scores),
            "decision": head.calibration.decide(scores, outputs.get("confidence")),
        }
        if scores.patch_map is not None:
            pixels = next(x for x in inputs if x.ndim == 4)
            outputs["anomaly_map"] = stretched(scores.patch_map, pixels.shape[2:])
        return outputs


def export_head(head: FitState, path: Path, example: Tensor | None) -> None:
    """Exports a head on features, and checks it on made-up ones and on the `example`."""
    head = head.on_cpu()
    network, random = head.network, torch.Generator().manual_seed(0)
    centre, scale = _usual_features(network)
    positions = [4] * head.layout.feature_axes

    def features(rows: int) -> Inputs:
        noise = torch.randn(rows, *positions, network.width, generator=random)
        return {"features": centre + 0.5 * scale * noise.to(scale)}

    batches = [features(rows) for rows in (3, 1, 5)]
    if example is not None:
        batches.append({"features": example.to(scale)})
    _export(Graph(head, None, ["features"]), batches, lambda *_: [1] * len(positions), {}, path)


def _usual_features(network: PosteriorNetwork) -> tuple[Tensor, Tensor]:
    """The centre and the scale of the features that the network was fitted on."""
    if (standardised := network.bottleneck or network.decoder) is not None:
        return standardised.centre, standardised.scale
    assert network.evidence.bank is not None
    centre, scales = network.evidence.bank.whitener.centre, network.evidence.bank.whitener.scales
    return centre[0, 0], centre.new_tensor(network.width**-0.5) if scales is None else scales[0, 0]


def export_model(adapter: Adapter, head: FitState, path: Path, items: list[Any] | None) -> None:
    """Exports a backbone with its head, and checks it on the `items` or on made-up inputs."""
    items = items or adapter.made_up_inputs()
    if not items:
        raise ValueError("The form of this backbone's inputs is unknown: pass example=inputs.")
    if adapter.placement()[1] != torch.float32:
        raise ValueError("ONNX runtimes need float32 weights; call model.float() first.")
    # A GPU rounds the operands of convolutions, so the graph is checked against the CPU.
    adapter, head = on_cpu(adapter, adapter.processor), head.on_cpu()
    rows = head.layout.encode(adapter, items[:4]) * 3
    together = [rows[index] for index in similar_rows(adapter, rows, len(rows))[-1]]
    batches = [adapter.place(adapter.collate(part)) for part in (together, rows[:1], together[:2])]
    with in_eval_mode(adapter.backbone):
        graph = Graph(head, adapter, list(batches[0]))
        _export(graph, batches, adapter.free_dimensions, adapter.preprocessing(), path)


def _export(
    graph: Graph,
    batches: list[Inputs],
    free_dimensions: Callable[[str, Tensor], list[int]],
    preprocessing: dict[str, Any],
    path: Path,
) -> None:
    """Traces the graph on the first batch, and writes it only if it agrees with PyTorch on all."""
    runtime = require("onnxruntime", "onnx")
    if sum(tensor.nbytes for tensor in (*graph.parameters(), *graph.buffers())) > MAX_BYTES:
        raise ValueError("This model is over 2 GB, which one ONNX file cannot hold.")
    graph.training = False
    batches = [{name: tensor.contiguous() for name, tensor in batch.items()} for batch in batches]
    with torch.no_grad():
        expected = [graph(*batch.values()) for batch in batches]
    try:
        program = traced(graph, batches[0], list(expected[0]), free_dimensions)
    except ExportError as error:
        raise RuntimeError(f"This model {error}") from error
    described = {
        "classes": graph.head.labels.classes,
        "decisions": DECISIONS,
        "preprocessing": preprocessing,
    }
    program.model.metadata_props.update({name: json.dumps(x) for name, x in described.items()})
    with replacing(path) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
        session = runtime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        wanted = [argument.name for argument in session.get_inputs()]
        for batch, truth in zip(batches, expected, strict=True):
            found = session.run(None, {name: batch[name].cpu().numpy() for name in wanted})
            _check(
                dict(zip(truth, found, strict=True)), {n: x.cpu().numpy() for n, x in truth.items()}
            )


def _check(found: dict[str, np.ndarray], truth: dict[str, np.ndarray]) -> None:
    """Raises if the graph's outputs differ from PyTorch's by more than rounding explains."""
    evidence = truth["log_evidence"]
    limits = {"log_evidence": 100 * TOLERANCE * (1 + 0.1 * np.abs(evidence)), "familiarity": 0.06}
    if "probs" in truth:
        limits["probs"] = TOLERANCE
    elif "value" in truth:
        limits["value"] = TOLERANCE * np.abs(truth["value"]).max()
    if "anomaly_map" in truth:  # rounding may swap one of a patch's neighbours
        limits["anomaly_map"] = 0.1 * truth["anomaly_map"]
    # A decision may differ only at a tie, where the familiarity differs too.
    limits["decision"] = np.where(found["familiarity"] == truth["familiarity"], 0, len(DECISIONS))
    for name, limit in limits.items():
        if (
            found[name].shape != truth[name].shape
            or not (np.abs(found[name] - truth[name]) <= limit).all()
        ):
            raise RuntimeError(
                f"The ONNX graph's {name} differs from PyTorch's, so nothing was written."
            )
