"""From a transformer's output to the embedding of a sentence-transformers model."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from natpn_adapters.pooling import pool, real_positions
from natpn_head.basics.notices import require

CLASSES = "stages.json"


class Stages(nn.ModuleList):
    """That library's own modules, frozen. Without any, the pooling is ours."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        super().__init__(modules)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def embedding(
        self, output: Any, batch: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> Tensor:
        """`settings` has the `pooling`, the count of `prompt_tokens` to leave out, and the `width`."""
        tokens, mask = output["last_hidden_state"], batch.get("attention_mask")
        mask = torch.ones_like(tokens[..., 0], dtype=torch.long) if mask is None else mask
        if not len(self):
            pooled = _pooled(tokens, mask, settings["pooling"], settings["prompt_tokens"])
            return pooled[:, : settings["width"]]
        features = {**batch, "token_embeddings": tokens, "attention_mask": mask}
        features["prompt_length"] = settings["prompt_tokens"]
        if "hidden_states" in output:
            features["all_layer_embeddings"] = output["hidden_states"]
        # The backbone may have been moved or converted by itself.
        for stage in self.to(tokens.device) if not torch.compiler.is_compiling() else self:
            weight = next(stage.parameters(), None)
            if weight is not None and "sentence_embedding" in features:
                features["sentence_embedding"] = features["sentence_embedding"].to(weight.dtype)
            features = stage(features)
        embedding: Tensor = features["sentence_embedding"]
        return embedding[:, : settings["width"]]

    def digest(self) -> float:
        """Tells one model's stages from another's, for the cache of features."""
        return sum(float(x.double().abs().sum()) for x in self.state_dict().values())

    def save(self, folder: Path) -> None:
        stages: list[Any] = list(self)
        for index, stage in enumerate(stages):
            (folder / str(index)).mkdir()
            stage.save(str(folder / str(index)))
        names = [f"{type(stage).__module__}.{type(stage).__name__}" for stage in stages]
        (folder / CLASSES).write_text(json.dumps(names))

    @classmethod
    def load(cls, folder: Path) -> Self:
        library = require("sentence_transformers.util", "sentence-transformers")
        names = json.loads((folder / CLASSES).read_text())
        if others := [name for name in names if not name.startswith("sentence_transformers.")]:
            raise ValueError(
                f"The code of this model's module {others[0]} is not saved with the head. Pass the "
                "SentenceTransformer: load(path, backbone=...)."
            )
        return cls(
            library.import_from_string(name).load(str(folder / str(index)))
            for index, name in enumerate(names)
        )


def _pooled(tokens: Tensor, mask: Tensor, poolings: list[str], skipped: int) -> Tensor:
    if not skipped:
        return pool(tokens, real_positions(mask), poolings)
    mask = mask != 0
    ranks = mask.long().cumsum(1)
    # An empty text may have no token after its prompt.
    kept = mask & (ranks > torch.clamp(ranks[:, -1:] - 1, max=skipped))
    weights = (ranks * kept)[..., None]  # a token weighs by its place, counting the prompt
    parts = [
        (tokens.float() * weights).sum(1) / weights.sum(1)
        if name == "weighted_mean"
        else pool(tokens, kept, [name])
        for name in poolings
    ]
    return torch.cat(parts, -1)
