"""Reads names with the text tower of a model such as CLIP, whose head is on its pictures."""

from typing import Any

import torch
from torch import Tensor

from natpn_adapters.hugging_face import routes
from natpn_adapters.hugging_face.texts import tokenizing

BATCH = 64


@torch.no_grad()
def read_texts(model: Any, tokenizer: Any, texts: list[str]) -> tuple[Tensor, float]:
    """The texts' latents on the CPU, and the factor from cosines to the model's own logits."""
    if tokenizer is None:
        raise ValueError(
            "names= needs this model's tokenizer, and none was found. Pass the processor that has "
            "both its parts as processor=."
        )
    route = routes.entry_route(model, "get_text_features")
    # SigLIP reads the last position, so it needs the padding that it was trained with.
    length = model.config.get_text_config().max_position_embeddings
    with tokenizing:
        tokens = tokenizer(
            texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
    latents = []
    for rows in torch.arange(len(texts)).split(BATCH):
        batch = {name: values[rows].to(model.device) for name, values in tokens.items()}
        latents.append(routes.invoke(model, batch, route)["pooler_output"].float().cpu())
    log_scale = getattr(model, "logit_scale", None)
    return torch.cat(latents), 100.0 if log_scale is None else float(log_scale.float().exp())
