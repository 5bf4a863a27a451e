"""From (B, *positions, D) features to one latent per input."""

from collections.abc import Callable

import torch
from torch import Tensor


def mean_over_positions(values: Tensor, mask: Tensor | None) -> Tensor:
    """The (B, D) mean of (B, *grid, D) values, over the positions where the mask is true."""
    values = values.flatten(1, -2)
    if mask is None:
        return values.mean(1)
    real = mask.flatten(1).unsqueeze(-1)
    return torch.where(real, values, 0.0).sum(1) / real.sum(1).clamp_min(1)


def _ranks(features: Tensor, mask: Tensor | None) -> Tensor:
    """(B, T): 1, 2, … at the real positions, and 0 at padding."""
    real = torch.ones_like(features[..., 0], dtype=torch.long) if mask is None else mask.long()
    return real.cumsum(1) * real


def _at(features: Tensor, index: Tensor) -> Tensor:
    return features.gather(1, index[:, None, None].expand(-1, 1, features.shape[-1]))[:, 0]


def _first(features: Tensor, mask: Tensor | None) -> Tensor:
    return features[:, 0] if mask is None else _at(features, mask.long().argmax(1))


def _last(features: Tensor, mask: Tensor | None) -> Tensor:
    return _at(features, _ranks(features, mask).argmax(1))


def _max(features: Tensor, mask: Tensor | None) -> Tensor:
    return (features if mask is None else features.masked_fill(~mask[..., None], -torch.inf)).amax(
        1
    )


def _weighted_mean(features: Tensor, mask: Tensor | None) -> Tensor:
    weights = _ranks(features, mask)[..., None]
    return (features * weights).sum(1) / weights.sum(1)


def _mean_sqrt_length(features: Tensor, mask: Tensor | None) -> Tensor:
    lengths = _ranks(features, mask).amax(1, keepdim=True).to(features.dtype)
    return mean_over_positions(features, mask) * lengths.sqrt()


POOLINGS: dict[str, Callable[[Tensor, Tensor | None], Tensor]] = {
    "mean": mean_over_positions,
    "cls": _first,
    "last": _last,
    "max": _max,
    "weighted_mean": _weighted_mean,
    "mean_sqrt_length": _mean_sqrt_length,
}


def pool(features: Tensor, mask: Tensor | None, poolings: list[str]) -> Tensor:
    """Pools features over their positions. Several poolings are joined end to end."""
    if features.ndim == 2:
        return features
    features = features.flatten(1, -2).to(torch.promote_types(features.dtype, torch.float32))
    pooled = [POOLINGS[name](features, mask) for name in poolings]
    return pooled[0] if len(pooled) == 1 else torch.cat(pooled, -1)


def at_matching_token(features: Tensor, scores: Tensor, logits: Tensor) -> Tensor:
    """The features of the token whose (B, T, C) `scores` the model returned; the last if several."""
    gaps = (scores - logits[:, None]).abs().sum(-1)
    matches = gaps <= gaps.amin(1, keepdim=True)
    return _at(features, _ranks(features, matches).argmax(1))


def real_positions(attention_mask: Tensor) -> Tensor | None:
    """The mask to pool with; None for one row without padding, which then takes far fewer steps."""
    is_single = (
        not torch.compiler.is_compiling() and attention_mask.is_cpu and len(attention_mask) == 1
    )
    return None if is_single and all(attention_mask.tolist()[0]) else attention_mask != 0


def mask_for(features: Tensor, mask: Tensor | None) -> Tensor | None:
    """The input's mask at the features' rate: audio has fewer frames than samples."""
    if mask is None or features.ndim != 3:
        return None
    frames, samples = features.shape[1], mask.shape[1]
    if frames == samples:
        return mask
    return mask[:, torch.arange(frames, device=mask.device) * samples // frames]
