"""Keeps several processes on one model: rank 0's, as DistributedDataParallel does."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from natpn_head.encoding.batches import digest, raw_bytes
from natpn_head.encoding.encoder import Encoder
from natpn_head.encoding.fingerprint import Fingerprint
from natpn_head.encoding.processes import Team
from natpn_head.state import FitState


def require_same_call(team: Team, call: dict[str, Any]) -> None:
    first, *others = team.gather(call)
    for name, value in first.items():
        if differing := [other[name] for other in others if other[name] != value]:
            raise ValueError(
                f"The processes differ in their {name}: {value} in rank 0, and {differing[0]} in "
                "another. Make the same call in every process."
            )


def take_first_weights(team: Team, encoder: Encoder) -> None:
    """Overwrites, in place, those of the encoder's weights and buffers that differ from rank 0's."""
    weights = {
        name: tensor
        for name, tensor in (encoder.module.state_dict() | encoder.weights()).items()
        if isinstance(tensor, Tensor) and not is_lazy(tensor) and not tensor.is_quantized
    }
    if not team.agrees_on({name: (x.shape, x.dtype) for name, x in weights.items()}):
        raise ValueError(
            "The processes' backbones differ in their layers, shapes or dtypes. Build the same "
            "model in every process; its weights are taken from rank 0."
        )
    everyone = team.gather({name: digest(raw_bytes(x)) for name, x in weights.items()})
    for name in sorted(weights):
        if len({digests[name] for digests in everyone}) > 1:
            first = team.from_first(weights[name].cpu())
            with torch.inference_mode(weights[name].is_inference()):
                weights[name].copy_(first)


def require_same_weights(team: Team, encoder: Encoder) -> None:
    if not team.agrees_on(Fingerprint.of(encoder.weights()).digest()):
        raise RuntimeError(
            "The processes' backbones came to differ while they ran, as lazy layers do. Run the "
            "backbone once before this call."
        )


def first_state(team: Team, state: FitState | None, encoder: Encoder) -> FitState | None:
    """Rank 0's. A process whose own is the same keeps it."""
    own = _summary(state)
    first = team.gather(own)
    if len(set(first)) == 1:
        return state
    sent = team.from_first(state.on_cpu() if state is not None and not team.rank else None)
    if own == first[0] or sent is None:
        return None if first[0] is None else state
    with torch.inference_mode(False):
        sent = copy.deepcopy(sent).to(encoder.device, encoder.dtype)
    return sent if state is None else _with_own_parameters(sent, state)


def _summary(state: FitState | None) -> int | None:
    if state is None:
        return None
    tensors, kept = [*state.state_dict().values(), state.memory.trained], state.memory.kept
    tensors += [] if kept is None else kept.table.tensors().values()
    said = (state.labels.classes, state.calibration.guaranteed, state.calibration.max_error)
    return digest(repr(said).encode(), *map(raw_bytes, tensors))


def _with_own_parameters(sent: FitState, own: FitState) -> FitState:
    """The sent values in this process's parameter objects, which an optimizer may be holding."""
    layers = {}
    for name in ("bottleneck", "decoder"):
        theirs, ours = getattr(sent.network, name), getattr(own.network, name)
        if theirs is not None and ours is not None and theirs.weight.shape == ours.weight.shape:
            ours.load_state_dict(theirs.state_dict())
            layers[name] = ours
    return sent.replace(network=sent.network.replace(**layers))
