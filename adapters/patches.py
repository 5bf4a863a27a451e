"""What each part of a picture looks like: which blocks say so, and how their maps are joined."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from natpn_adapters.tracing import PROBE_ROWS, Call, Trace

# In pixels, of the stages of a pyramid. Finer ones see only edges, and coarser ones miss a scratch.
STRIDES = (8, 16)
# Where all blocks have one grid, how far through them to read: two are put side by side, or in a
# transformer seven are averaged.
DEPTHS, AVERAGED_DEPTHS = (1 / 2, 3 / 4), tuple(twelfths / 12 for twelfths in range(4, 11))
# Of a picture's typical token. A crack lengthens a token, but some transformers also keep a few
# huge ones as scratch space.
LONGEST = 1.5
MAX_PREFIX_TOKENS, MAX_STRIDE = 16, 64

Place = dict[str, Any]


def choose_patches(
    trace: Trace, root: nn.Module, blocks: Sequence[nn.Module], size: Sequence[int]
) -> dict[str, Any] | None:
    """JSON for the route, or None if no layer has a grid. `size` is the input's height and width."""
    wanted, once = set(blocks), [call for call in trace.calls if trace.counts[call.name] == 1]
    several = [call for call in once if list(call.module.children())]
    repeated = _places(trace, [call for call in several if call.module in wanted], size)
    # The repeated kind of block may be missing from a stage, or from the whole network.
    listed = [call for call in several if call.name.rpartition(".")[2].isdigit()]
    listed = [call for call in listed if not isinstance(call.module, nn.Sequential)]
    places = _places(trace, listed, size) + repeated or _places(trace, once, size)
    if len({place["stride"] for place in repeated}) == 1 and not repeated[0]["channels_first"]:
        places = repeated
    if not places:
        return None
    stages = {place["stride"]: place for place in places}  # the last of each
    is_averaged = False
    if len(stages) > 1:
        chosen = [stages[min(stages, key=lambda x: abs(math.log(x / aim)))] for aim in STRIDES]
    else:
        places = repeated or places
        is_averaged = not places[0]["channels_first"] and len({x["columns"] for x in places}) == 1
        depths = AVERAGED_DEPTHS if is_averaged else DEPTHS
        chosen = [places[math.ceil(depth * len(places) - 1e-6) - 1] for depth in depths]
    kinds = {type(module).__name__ for module in root.modules()}
    return {
        "layers": list({place["layer"]: place for place in chosen}.values()),
        # Such a network divides by each position's length before it looks.
        "unit": not is_averaged and any("LayerNorm" in x or "RMSNorm" in x for x in kinds),
        "averaged": is_averaged,
    }


def _places(trace: Trace, calls: Sequence[Call], size: Sequence[int]) -> list[Place]:
    places = []
    for call in calls:
        output = call.output
        if output.is_nested or output.ndim not in (3, 4) or len(output) != PROBE_ROWS:
            continue
        first = output.ndim == 4 and trace.has_channels_first(output, call)
        grid = output.shape[2:] if first else output.shape[1:-1]
        layout = _token_layout(grid[0], size) if len(grid) == 1 else None
        if len(grid) == 2 and min(grid) > 1 and abs(grid[0] * size[1] / size[0] - grid[1]) < 2:
            layout = {"stride": round(size[0] / grid[0])}
        if layout and layout["stride"] and output.is_floating_point():
            width = output.shape[1 if first else -1]
            places.append({"layer": call.name, "channels_first": first, "columns": width, **layout})
    return places


def _token_layout(tokens: int, size: Sequence[int]) -> Place | None:
    """The side of a patch, and how many other tokens come first."""
    fitting = [
        (tokens - rows * columns, size[0] % stride, stride, rounds_up)
        for stride in range(1, MAX_STRIDE + 1)
        for rounds_up in (False, True)
        for rows, columns in [_grid(size, stride, rounds_up)]
        if min(rows, columns) > 1 and 0 <= tokens - rows * columns <= MAX_PREFIX_TOKENS
    ]
    if not fitting:
        return None
    prefix, _, stride, rounds_up = min(fitting)
    return {"stride": stride, "rounds_up": rounds_up, "prefix": prefix}


def _grid(size: Sequence[int], stride: int, rounds_up: bool) -> list[int]:
    return [(side + (stride - 1) * rounds_up) // stride for side in size]


def joined_patches(outputs: Sequence[Tensor], plan: Mapping[str, Any], size: Any) -> Tensor:
    """The layers' outputs, averaged or side by side, as (B, h, w, P) on the finest of their grids."""
    maps: list[Tensor] = []
    for output, place in zip(outputs, plan["layers"], strict=True):
        x = output.detach().to(torch.promote_types(output.dtype, torch.float32))
        if "prefix" in place:
            grid = _grid(size, place["stride"], place["rounds_up"])
            x = torch.unflatten(x[:, place["prefix"] :], 1, grid)
        x = x if place["channels_first"] else x.movedim(-1, 1)
        if plan["unit"]:
            x = functional.normalize(x - x.mean(1, keepdim=True), dim=1)
        # A convolution's features jump when the picture moves by a pixel; a token's hardly do.
        if place["channels_first"]:
            x = functional.avg_pool2d(x, 3, 1, 1)
        if maps and x.shape[2:] != maps[0].shape[2:]:
            x = functional.interpolate(x, maps[0].shape[2:], mode="bilinear")
        maps.append(x.to(maps[0].device) if maps else x)
    if not plan.get("averaged"):
        return torch.cat([x.movedim(1, -1) for x in maps], -1)
    total = sum(maps[1:], maps[0]).movedim(1, -1)
    lengths: Tensor = total.norm(dim=-1, keepdim=True) + 1e-12
    typical = lengths.log().mean((1, 2), keepdim=True).exp()
    return total * torch.clamp(LONGEST * typical / lengths, max=1)


def are_in_place(images: Tensor, patches_of: Callable[[Tensor], Tensor]) -> bool:
    """Whether a mark on the second of two equal pictures moves the patches where it is.

    Some transformers keep their tokens in another order than row by row.
    """
    height, width = images.shape[2:]
    marked = images.clone()
    mark = marked[1, :, : height // 4, width // 2 :]
    noise = torch.randn(mark.shape, generator=torch.Generator().manual_seed(0))
    mark += noise.to(mark) * (images.std() + images.abs().mean() + 1)
    plain, moved = patches_of(marked)
    change = (moved - plain).norm(dim=-1)[None, None]
    parts = functional.interpolate(change, (16, 16), mode="bilinear").view(4, 4, 2, 8).mean((1, 3))
    return min(change.shape[2:]) < 4 or bool(parts[0, 1] >= 0.8 * parts.max())
