"""Any `nn.Module`: the latent is what its last linear layer takes in, or what `layer=` gives."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from natpn_adapters import items as kinds
from natpn_adapters.bands import GREY_OR_RGB, band_by_band, bands_of, in_form_of
from natpn_adapters.hooked import HookedAdapter, Route, comes_from, mode_of
from natpn_adapters.placing import without_centre_crop
from natpn_adapters.taps import first_tensor
from natpn_adapters.tracing import CONVOLUTIONS, Call, Trace, agree
from natpn_head.adapter import Encoded
from natpn_head.data.placements import Placement

INPUT_COLUMNS = kinds.PICTURE_COLUMNS
UNCROPPED = {"crop_pct": 1.0, "crop_mode": "squash"}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "crop_pct": 0.875}


class ModuleAdapter(HookedAdapter):
    priority = 0

    @classmethod
    def accepts(cls, backbone: nn.Module) -> bool:
        return True

    @cached_property
    def _first_layer_name(self) -> str:
        layers = (nn.Linear, nn.Embedding, nn.EmbeddingBag, nn.RNNBase, *CONVOLUTIONS)
        return next((name for name, m in self.core.named_modules() if isinstance(m, layers)), "")

    @property
    def first_layer(self) -> Any:
        return self.core.get_submodule(self._first_layer_name)

    def takes_images(self) -> bool:
        return isinstance(self.first_layer, nn.Conv2d)

    def channels(self) -> int:
        """How many channels a model of pictures takes."""
        return int(self.first_layer.in_channels)

    def _bands(self, item: Any) -> np.ndarray | None:
        if not self.takes_images():
            return None
        return bands_of(kinds.column_of(item, INPUT_COLUMNS), self.channels())

    def _is_one_with_bands(self, shape: Sequence[int]) -> bool:
        channels = self.channels()
        return len(shape) == 3 and channels not in GREY_OR_RGB and channels in shape[::2]

    def placement_of(self, item: Any, per_position: bool) -> Placement | None:
        if (bands := self._bands(item)) is None:
            return super().placement_of(item, per_position)
        own = kinds.column_of(item, INPUT_COLUMNS)

        def as_input(picture: Image.Image) -> Any:
            grey = np.asarray(picture)[..., :1].astype(bands.dtype)
            return in_form_of(own, bands, grey.repeat(bands.shape[2], -1))

        return self.probed_placement((bands.shape[0], bands.shape[1]), per_position, as_input)

    def is_one_input(self, shape: Sequence[int]) -> bool:
        if "input_rank" in self.plan and self.processor is None and not self.takes_images():
            return bool(len(shape) == self.plan["input_rank"])
        if self.takes_images():
            is_one = kinds.is_one_image(shape) or self._is_one_with_bands(shape)
            return is_one and (len(shape) == 3 or self.processor is not None)
        return len(shape) == 1

    def encode(self, items: Sequence[Any], per_position: bool) -> list[Encoded]:
        return [Encoded(self._tensors(item, per_position)) for item in items]

    def _tensors(self, item: Any, per_position: bool) -> dict[str, Tensor]:
        if self.takes_images() or (isinstance(item, Mapping) and set(item) == {"x"}):
            item = kinds.column_of(item, INPUT_COLUMNS)
        bands = self._bands(item)
        picture = kinds.picture_of(item) if self.takes_images() and bands is None else None
        is_raw = picture is not None or bands is not None
        is_ready = not is_raw and isinstance(item, Tensor | Mapping) and self.takes_images()
        if self.processor is not None and not is_ready:
            own = without_centre_crop(self.processor) if self.reads_patches else self.processor
            item = item if bands is None else in_form_of(item, bands, bands)
            item = own(item if picture is None else picture)
        elif bands is not None:
            item = self._preprocess_bands(bands, self.reads_whole(per_position))
        elif picture is not None:
            item = self.preprocess(picture, self.reads_whole(per_position))
        if isinstance(item, Mapping):
            return {name: kinds.as_tensor(value) for name, value in item.items()}
        return {"input": self.checked(kinds.as_tensor(item))}

    def checked(self, tensor: Tensor) -> Tensor:
        if self.takes_images() and tensor.ndim == 4 and len(tensor) == 1:
            return tensor[0]
        if tensor.is_floating_point():
            return tensor
        tables = (nn.Embedding, nn.EmbeddingBag)
        return tensor if any(isinstance(m, tables) for m in self.core.modules()) else tensor.float()

    def image_settings(self) -> dict[str, Any]:
        """The size, mean and deviation of pictures, as timm's `create_transform` takes them."""
        if not comes_from(self.backbone, "torchvision"):
            raise ValueError(
                "This module's preprocessing is unknown. Pass float tensors, or attach with "
                "processor=, a function from a PIL image to a tensor."
            )
        size = getattr(self.core, "image_size", 299 if hasattr(self.core, "Mixed_7c") else 224)
        return {"input_size": [3, size, size], "interpolation": "bilinear", **IMAGENET}

    def _transform(self, whole: bool, **changes: Any) -> Any:
        """timm's preprocessing. With `whole`, it keeps the borders that a centre crop would take."""
        transforms, key = self.__dict__.setdefault("_transforms", {}), (whole, *changes)
        if key not in transforms:
            from timm.data import create_transform

            settings = self.plan["images"] = self.plan.get("images") or self.image_settings()
            transforms[key] = create_transform(**settings | (UNCROPPED if whole else {}) | changes)
        return transforms[key]

    def _preprocess_bands(self, bands: np.ndarray, whole: bool) -> Tensor:
        """Each band is resized as a grey picture is, and then standardized."""
        transform = self._transform(whole, mean=[0.0], std=[1.0])
        settings = self.plan["images"]
        channels = settings["input_size"][0]
        if bands.shape[2] != channels or bands.dtype != np.uint8:
            raise ValueError(
                f"This picture has {bands.shape[2]} bands of {bands.dtype}, and the model takes "
                f"{channels} of uint8. Attach with processor=, a function that gets all the bands, "
                f"or pass preprocessed floats of shape ({channels}, height, width)."
            )
        mean, std = (torch.tensor(settings[name])[:, None, None] for name in ("mean", "std"))
        return (band_by_band(bands, transform) - mean) / std

    def preprocess(self, picture: Image.Image, whole: bool) -> Tensor:
        transform = self._transform(whole)
        channels = self.plan["images"]["input_size"][0]
        if channels not in GREY_OR_RGB:
            raise ValueError(
                f"This model takes {channels} channels, but a picture has 3. Pass uint8 arrays with "
                f"{channels} bands or preprocessed floats, or attach with processor=."
            )
        is_grey = channels == 1
        pixels: Tensor = transform(picture.convert("L") if is_grey else picture)
        return pixels

    def prepare(self, example: Encoded, per_position: bool) -> None:
        super().prepare(example, per_position)
        if "input" in example.tensors:
            self.plan.setdefault("input_rank", example.tensors["input"].ndim)
            self.plan.setdefault("input_shape", list(example.tensors["input"].shape))
            self.plan.setdefault("input_is_real", example.tensors["input"].is_floating_point())

    def call(self, batch: Mapping[str, Any]) -> Any:
        named = dict(batch)
        first = next((name for name in ("input", *INPUT_COLUMNS) if name in named), None)
        if first is None or (first != "input" and len(named) > 1):
            return self.core(**named)
        others = [named.pop(f"input_{i}") for i in range(1, len(batch)) if f"input_{i}" in named]
        return self.core(named.pop(first), *others, **named)

    def run(self, batch: Mapping[str, Any], route: Route) -> tuple[Tensor | None, Tensor | None]:
        output = _main_output(self.call(batch))
        return output, output

    def find_route(self, batch: Mapping[str, Tensor], per_position: bool) -> tuple[Route, Trace]:
        trace = Trace(self.core, lambda: self.call(batch))
        if self.layer is not None:
            return self.named_layer(trace), trace
        output = trace.result if isinstance(trace.result, Tensor) else _named_output(trace.result)
        route = None if output is None else self._last_layer_route(trace, output)
        if route is None:
            raise ValueError(f"Cannot tell which layer holds the latent. {trace.candidates()}")
        return route, trace

    def _last_layer_route(self, trace: Trace, output: Tensor) -> Route | None:
        heads = [call for call in trace.calls if self._could_classify(call)]
        for call in reversed(heads):
            scores = call.output
            route = {"layer": call.name, "side": "input", "channels_first": call.channels_first}
            if agree(scores, output):
                return route
            if agree(scores.softmax(-1), output) or agree(scores.log_softmax(-1), output):
                return {**route, "logits_from_layer": True}
            if agree(scores.sigmoid(), output):
                return {**route, "logits_from_layer": self.task != "regression"}
        if heads and not heads[-1].channels_first and heads[-1].output.shape == output.shape:
            # An activation follows: the module is an encoder, unless its predictions are kept.
            return {"layer": heads[-1].name, "side": "input"} if self.keep_classifier else {}
        return None

    def _could_classify(self, call: Call) -> bool:
        """Whether a call is of a linear layer, a 1 × 1 convolution, or an `Identity` in their place."""
        if isinstance(call.module, CONVOLUTIONS):
            return set(call.module.kernel_size) == {1}
        is_removed = isinstance(call.module, nn.Identity) and call.output.ndim == 2
        return call.is_projection or (is_removed and not self.keep_classifier)

    def display(self, item: Any) -> Any:
        if not self.takes_images():
            return super().display(item)
        bands = self._bands(item)
        if bands is not None:
            return kinds.picture_of(bands[..., : 3 if bands.shape[2] > 3 else 1])
        return kinds.picture_of(kinds.column_of(item, INPUT_COLUMNS))

    def made_up_inputs(self) -> list[Any]:
        if "images" in self.plan and self.plan["images"]["input_size"][0] in GREY_OR_RGB:
            return kinds.noise_pictures()
        if not self.plan.get("input_is_real") or (self.processor and not self.takes_images()):
            return []
        random = torch.Generator().manual_seed(0)
        return list(torch.randn(2, *self.plan["input_shape"], generator=random))

    def preprocessing(self) -> dict[str, Any]:
        if "images" not in self.plan:
            return {}
        is_whole = self.reads_whole(per_position=mode_of(False) not in self.plan)
        return {"images": self.plan["images"] | (UNCROPPED if is_whole else {})}


def _named_output(result: Any) -> Tensor | None:
    names = [name for name in ("logits", "out") if isinstance(result, Mapping) and name in result]
    return result[names[0]] if names else None


def _main_output(result: Any) -> Tensor | None:
    named = _named_output(result)
    return first_tensor(result) if named is None else named
