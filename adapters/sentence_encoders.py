"""A `SentenceTransformer` that does not start with a plain transformer, such as a static one.

That library does all the work, so a row is only its text's bytes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from natpn_adapters.hub import Location
from natpn_adapters.hugging_face import origins, sentences
from natpn_adapters.hugging_face.texts import TEXT_COLUMNS, tokenizing
from natpn_adapters.items import column_of
from natpn_head.adapter import Adapter, Encoded
from natpn_head.data.rows import Reading


class SentenceEncoderAdapter(Adapter):
    priority = 3

    def __init__(self, backbone: nn.Module, **options: Any) -> None:
        super().__init__(backbone, **options)
        if given := [
            n for n in ("keep_classifier", "processor", "layer", "pooling") if options.get(n)
        ]:
            raise ValueError(f"This model gives only its embedding; leave out {given[0]}=.")

    @classmethod
    def accepts(cls, backbone: nn.Module) -> bool:
        return sentences.is_model(backbone)

    def configure(self, **options: Any) -> None:
        model: Any = self.backbone
        own = model.prompts.get(model.default_prompt_name)
        self.plan |= {"prompt": options.pop("prompt", own), "width": model.truncate_dim}
        super().configure(**options)

    def encode(self, items: Sequence[Any], per_position: bool) -> list[Encoded]:
        if per_position:
            raise ValueError("This model gives one embedding per text; give one label for each.")
        rows = []
        for item in items:
            text = column_of(item, TEXT_COLUMNS)
            if not isinstance(text, str) or (isinstance(item, Mapping) and item.get("text_pair")):
                raise ValueError(f"This input is {item!r:.60}. Give one string.")
            utf8 = np.frombuffer(text.encode(errors="replace"), np.uint8).copy()
            tensors = {"text": torch.from_numpy(utf8), "size": torch.tensor(len(utf8))}
            rows.append(Encoded(tensors, truncated=self._is_cut(utf8.tobytes().decode())))
        return rows

    def _is_cut(self, text: str) -> bool:
        """Whether the model takes fewer of a text's tokens than it would if its limit were higher."""
        model: Any = self.backbone
        if model.max_seq_length == math.inf:
            return False
        with tokenizing:
            taken = model.preprocess([text], prompt=self.plan["prompt"]).get("attention_mask")
            if taken is None:
                return False
            higher = {"text": {"max_length": int(taken.sum()) + 1, "truncation": True}}
            more = model.preprocess([text], prompt=self.plan["prompt"], processing_kwargs=higher)
        return bool(more["attention_mask"].sum() > taken.sum())

    def batch_key(self, row: Encoded) -> Any:
        return None

    def read(self, batch: Mapping[str, Any], per_position: bool, statistics: bool) -> Reading:
        model: Any = self.backbone
        rows = zip(batch["text"].cpu().numpy(), batch["size"].tolist(), strict=True)
        texts = [utf8[:size].tobytes().decode() for utf8, size in rows]
        with tokenizing:
            features = model.preprocess(texts, prompt=self.plan["prompt"])
        features |= self.place({n: x for n, x in features.items() if isinstance(x, Tensor)})
        return Reading(latent=model(features)["sentence_embedding"][:, : self.plan["width"]])

    def display(self, item: Any) -> Any:
        return super().display(column_of(item, TEXT_COLUMNS))

    def source(self) -> dict[str, Any] | None:
        origin = origins.noted(self.backbone)
        return {n: x for n, x in vars(origin.root).items() if n != "token"} if origin else None

    @classmethod
    def rebuild(cls, source: Mapping[str, Any], download: bool, **options: Any) -> nn.Module:
        if not source["name"]:
            return super().rebuild(source, download)
        root = replace(Location(**source), token=options.get("token"))
        model: nn.Module = sentences.open_with_library(root, torch.float32)
        return model
