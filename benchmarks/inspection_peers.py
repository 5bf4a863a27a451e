"""anomalib's PatchCore and PaDiM, with its default settings, from pictures to scores and maps."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

BATCH, CORESET_SHARE, PADIM_FEATURES = 32, 0.1, 100
RESNET, DINOV2 = "resnet18.a1_in1k", "vit_small_patch14_dinov2"
# anomalib's own choice for a ResNet. It has none for a ViT, so it gets the blocks at a half and 3/4.
LAYERS = {
    ("PatchCore", RESNET): ["layer2", "layer3"],
    ("PaDiM", RESNET): ["layer1", "layer2", "layer3"],
    ("PatchCore", DINOV2): ["blocks.5", "blocks.8"],
    ("PaDiM", DINOV2): ["blocks.5", "blocks.8"],
}


def backbone(name: str, size: int) -> nn.Module:
    """anomalib reads only timm's models, so DINOv2's weights are renamed from transformers'."""
    if name == RESNET:
        return timm.create_model(name, pretrained=True).eval()
    theirs = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    start = theirs.embeddings
    weights = {"cls_token": start.cls_token, "pos_embed": start.position_embeddings}
    parts = {"patch_embed.proj": start.patch_embeddings.projection, "norm": theirs.layernorm}
    for index, block in enumerate(theirs.encoder.layer):
        *qkv, out = (m for m in block.attention.modules() if isinstance(m, nn.Linear))
        own = {"norm1": block.norm1, "norm2": block.norm2, "attn.proj": out}
        own |= {"mlp.fc1": block.mlp.fc1, "mlp.fc2": block.mlp.fc2}
        parts |= {f"blocks.{index}.{name}": part for name, part in own.items()}
        for kind in ("weight", "bias"):
            weights[f"blocks.{index}.attn.qkv.{kind}"] = torch.cat([getattr(m, kind) for m in qkv])
        weights[f"blocks.{index}.ls1.gamma"] = block.layer_scale1.lambda1
        weights[f"blocks.{index}.ls2.gamma"] = block.layer_scale2.lambda1
    weights |= {f"{n}.{kind}": x for n, m in parts.items() for kind, x in m.named_parameters()}
    model = timm.create_model(name, dynamic_img_size=True).eval()
    model.load_state_dict(weights)
    pixels = torch.randn(1, 3, size, size)
    assert functional.cosine_similarity(model(pixels), theirs(pixels).pooler_output) > 0.95
    return model


class Peer:
    def __init__(
        self, method: str, name: str, ours: nn.Module, transform: Callable, seed: int
    ) -> None:
        from anomalib.models.image.padim.torch_model import PadimModel
        from anomalib.models.image.patchcore.torch_model import PatchcoreModel

        torch.manual_seed(seed)
        np.random.seed(seed)  # PatchCore draws its projection from NumPy's global generator.
        options = {"backbone": name, "layers": list(LAYERS[method, name]), "pre_trained": False}
        self.method, self.transform = method, transform
        self.model: Any = (
            PatchcoreModel(**options)
            if method == "PatchCore"
            else PadimModel(**options, n_features=PADIM_FEATURES)
        )
        inner = self.model.feature_extractor.feature_extractor
        assert not inner.load_state_dict(ours.state_dict(), strict=False).missing_keys

    @torch.no_grad()
    def fit(self, pictures: list[Image.Image]) -> None:
        self.model.train()
        for _, pixels in self._batches(pictures):
            self.model(pixels)
        if self.method == "PatchCore":
            self.model.subsample_embedding(CORESET_SHARE)
        else:
            self.model.fit()

    @torch.no_grad()
    def predict(self, pictures: list[Image.Image]) -> tuple[Tensor, list[Tensor]]:
        """Scores, which are higher for defects, and maps at the pictures' own sizes."""
        self.model.eval()
        scores, maps = [], []
        for batch, pixels in self._batches(pictures):
            found = self.model(pixels)
            scores.append(found.pred_score.flatten())
            for picture, own in zip(batch, found.anomaly_map, strict=True):
                maps.append(functional.interpolate(own[None], picture.size[::-1], mode="bilinear"))
        return torch.cat(scores), [x[0, 0] for x in maps]

    def _batches(self, pictures: list[Image.Image]) -> Iterator[tuple[list[Image.Image], Tensor]]:
        for start in range(0, len(pictures), BATCH):
            batch = pictures[start : start + BATCH]
            yield batch, torch.stack([self.transform(picture) for picture in batch])
