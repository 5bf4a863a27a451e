"""The earlier blocks that are read beside the latent: which ones, and how they are joined."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from natpn_adapters.tracing import PROBE_ROWS, Call, Trace

MOST_LAYERS = 3
# Shallower blocks tell little about what an input means.
FIRST_DEPTH = 1 / 3


def choose_layers(
    trace: Trace, blocks: Sequence[nn.Module], latent_layer: str | None, length: int | None
) -> list[dict[str, Any]]:
    """Chooses the earlier layers to read, shallow to deep. `length` is the number of tokens, if any."""
    wanted = set(blocks)
    fired = [c for c in trace.calls if c.module in wanted and trace.counts[c.name] == 1]
    earlier = fired[:-1]
    if latent_layer is not None:
        order = {call.name: index for index, call in enumerate(trace.calls)}
        before = [c for c in fired if order[c.name] < order.get(latent_layer, len(trace.calls))]
        # The last block of a stage gives that stage's output.
        is_latent = bool(before) and before[-1].name.startswith(f"{latent_layer}.")
        earlier = earlier[: len(before) - is_latent]
    first = math.ceil(FIRST_DEPTH * (len(earlier) + 1)) - 1
    places = [_place(trace, call, length) for call in earlier[first:]]
    return spread([place for place in places if place is not None])


def spread(places: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Chooses the first, the last, and others evenly between them."""
    if len(places) <= MOST_LAYERS:
        return places
    step = (len(places) - 1) / (MOST_LAYERS - 1)
    return [places[int(i * step + 0.5)] for i in range(MOST_LAYERS)]


def _place(trace: Trace, call: Call, length: int | None) -> dict[str, Any] | None:
    output = call.output
    if output.is_nested or not output.is_floating_point():
        return None
    if output.ndim < 2 or len(output) != PROBE_ROWS:
        return None
    first = trace.has_channels_first(output, call)
    positions = output.shape[2:] if first else output.shape[1:-1]
    if length is not None and positions not in ((), (length,)):
        return None
    return {"layer": call.name, "channels_first": first, "width": output.shape[1 if first else -1]}


def stack_layers(
    pooled: Sequence[Tensor | None], places: Sequence[Mapping[str, Any]], latent: Tensor
) -> Tensor:
    """Stacks pooled layers as (B, L, W), with zeros after a narrow one and for one that was skipped.

    It is on the latent's device, as the blocks may be spread over several.
    """
    widest = max(place["width"] for place in places)
    padded = [
        latent.new_zeros(latent.shape[0], widest)
        if values is None
        else functional.pad(values.to(latent.device), (0, widest - place["width"]))
        for values, place in zip(pooled, places, strict=True)
    ]
    return torch.stack(padded, 1)
