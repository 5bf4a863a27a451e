"""Finds a transformers model's latent by probing it, whatever its architecture."""

import inspect
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from natpn_adapters.hooked import Route
from natpn_adapters.pooling import at_matching_token
from natpn_adapters.tracing import Trace, agree

# Tokenizers and extractors give these whether or not the model takes them.
OPTIONAL_ARGUMENTS = ("attention_mask", "token_type_ids")
MAX_PREFIX_TOKENS = 16
# How far rounding may move a state, in epsilons of the largest.
ROUNDING = 32


@cache
def parameter_names(function: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def entry_of(model: Any, call: str) -> tuple[Any, Any]:
    """What to call, and the function that has its signature."""
    if call.startswith("get_"):
        return getattr(model, call), getattr(type(model), call)
    module = (
        model.get_encoder() if call == "encoder" else model.base_model if call == "base" else model
    )
    return module, type(module).forward


def entry_route(model: Any, call: str) -> Route:
    names = parameter_names(entry_of(model, call)[1])
    passes_all_on = not any(name.startswith(("input_", "pixel_")) for name in names)
    return {
        "call": call,
        "drops": []
        if passes_all_on
        else [name for name in OPTIONAL_ARGUMENTS if name not in names],
        "adds": {"use_cache": False} if "use_cache" in names else {},
    }


def invoke(model: Any, batch: Mapping[str, Any], route: Route) -> Any:
    arguments = {name: value for name, value in batch.items() if name not in route["drops"]}
    return entry_of(model, route["call"])[0](**{**route["adds"], **arguments, "return_dict": True})


def body_of(model: Any, modality: str, per_position: bool) -> str:
    """The part of a model that encodes, without a decoder, a second tower or a task's head."""
    if hasattr(model, "get_image_features") and hasattr(model, "get_text_features"):
        return f"get_{modality}_features"
    if type(model).__name__.endswith("WithProjection") and not per_position:
        return "model"
    is_pair = getattr(model.config, "is_encoder_decoder", False) or (
        hasattr(model, "encoder") and hasattr(model, "decoder")
    )
    return "encoder" if is_pair else "base"


def classifier_route(trace: Trace, logits: Tensor) -> Route:
    """The projection that gave the logits: directly, at one token, or before some resizing."""
    width = logits.shape[1 if logits.ndim == 4 else -1]
    heads = [
        call
        for call in reversed(trace.calls)
        if call.is_projection
        and call.input is not None
        and len(call.input) == len(logits)
        and call.output.shape[1 if call.channels_first else -1] == width
    ]
    if not heads:
        raise ValueError(
            f"Cannot find the layer that gives this model's logits. {trace.candidates()}"
        )
    exact = [call for call in heads if agree(call.output, logits)]
    call = (exact or [call for call in heads if "aux" not in call.name] or heads)[0]
    route = {"layer": call.name, "side": "input", "channels_first": call.channels_first}
    if call.output.ndim == 3 and logits.ndim == 2 and not call.channels_first:
        route["at_token"] = agree(at_matching_token(call.output, call.output, logits), logits)
    return route


def state_route(
    model: Any, batch: Mapping[str, Tensor], route: Route, trace: Trace, unpooled: bool
) -> Route:
    """Which field of a bare model's output to read, and how to pool it."""
    output = trace.result
    is_text = "input_ids" in batch
    fields = [name for name in ("image_embeds", "text_embeds") if name in output]
    # A dense pooler is often missing from the checkpoint, and then random at every load.
    pooler = getattr(entry_of(model, route["call"])[0], "pooler", None)
    if "pooler_output" in output and (pooler is None or not list(pooler.parameters())):
        fields.append("pooler_output")
    if "last_hidden_state" in output and (unpooled or not fields):
        fields = ["last_hidden_state"]
    if not fields:
        raise ValueError(f"This model's output has no hidden state. {trace.candidates()}")
    states = output[fields[0]]
    pooling = ["mean"]
    if states.ndim == 3:
        has_class_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())
        is_causal = is_text and _is_causal(model, batch, route, states)
        pooling = [
            "last"
            if is_causal
            else "cls"
            if has_class_token and "pixel_values" in batch
            else "mean"
        ]
    first = states.ndim == 4 and trace.has_channels_first(states)
    return {"field": fields[0], "channels_first": first, "pooling": pooling}


def _is_causal(model: Any, batch: Mapping[str, Tensor], route: Route, states: Tensor) -> bool:
    ids = batch["input_ids"].clone()
    if ids.shape[1] < 2:
        return any(getattr(module, "is_causal", False) for module in model.modules())
    ids[:, -1] = (ids[:, -1] - 1).abs()
    changed = invoke(model, {**batch, "input_ids": ids}, route)["last_hidden_state"]
    # Not bit for bit: in a mixture of experts, one token changes how the others are rounded.
    moved = (changed - states).float().abs()
    body = entry_of(model, route["call"])[0]
    modules = body.modules() if isinstance(body, torch.nn.Module) else []
    is_declared = any(getattr(module, "is_causal", False) is True for module in modules)
    rounding = min(ROUNDING * torch.finfo(states.dtype).eps, 0.02) * states.float().abs().amax()
    return bool(moved[:, :-1].amax() <= (rounding if is_declared else 0))


def as_map(tokens: Tensor, images: Tensor) -> Tensor:
    """A vision transformer's (B, T, D) patches as (B, h, w, D), without its leading tokens."""
    height, width = images.shape[-2:]
    rows = math.isqrt(tokens.shape[1] * height // width)
    columns = rows * width // height
    if not 0 <= tokens.shape[1] - rows * columns <= MAX_PREFIX_TOKENS:
        raise ValueError(f"Cannot lay {tokens.shape[1]} tokens out as a map; pass layer=.")
    return torch.unflatten(tokens[:, -rows * columns :], 1, (rows, columns))
