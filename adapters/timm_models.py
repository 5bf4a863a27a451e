"""timm models. The latent is timm's own `forward_head(..., pre_logits=True)`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from natpn_adapters import items as kinds
from natpn_adapters.hooked import Route, comes_from, unwrapped
from natpn_adapters.hub import Location
from natpn_adapters.modules import ModuleAdapter
from natpn_adapters.taps import first_tensor
from natpn_adapters.tracing import Trace, agree
from natpn_head.encoding.unfreezing import in_eval_mode

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Where our own `open` and `rebuild` note the location that a model's weights came from.
LOCATION = "natpn_location"


class TimmAdapter(ModuleAdapter):
    priority = 5

    def __init__(self, backbone: nn.Module, **options: Any) -> None:
        super().__init__(backbone, **options)
        self._given_location: Location | None = None
        if self.keep_classifier and not self._classes():
            raise ValueError(
                "This timm model has no classifier to keep; use keep_classifier=False."
            )

    @classmethod
    def accepts(cls, backbone: nn.Module) -> bool:
        model = unwrapped(backbone)
        return comes_from(backbone, "timm") and any(
            hasattr(model, n) for n in ("pretrained_cfg", "forward_head")
        )

    @classmethod
    def open(cls, name: str, keep_classifier: bool, **options: Any) -> nn.Module | None:
        dtype = options.pop("dtype", "auto")
        if Path(name).is_dir():
            model = _open_at(Location.of(name, **options))
        elif "/" not in name and _timm().is_model(name) and not options:
            model = _create(name, pretrained=True)
        else:
            if "/" not in name and _timm().is_model(name):
                name = _timm().get_pretrained_cfg(name).hf_hub_id or name
            name, _, revision = name.removeprefix("hf-hub:").removeprefix("hf_hub:").partition("@")
            model = _open_at(Location.of(name, **{"revision": revision or None} | options))
        return model if model is None or dtype == "auto" else model.to(dtype)

    def configure(self, **options: Any) -> None:
        """The Hub's options tell where the weights of a model that the caller loaded are."""
        given = {n: options.pop(n) for n in ("revision", "subfolder", "token") if n in options}
        super().configure(**options)
        if given and (name := getattr(self.core, "pretrained_cfg", {}).get("hf_hub_id")):
            self._given_location = Location.of(name, **given)

    def takes_images(self) -> bool:
        return True

    def is_one_input(self, shape: Any) -> bool:
        return kinds.is_one_image(shape) or self._is_one_with_bands(shape)

    def checked(self, tensor: Tensor) -> Tensor:
        return kinds.ready_pixels(super().checked(tensor), self.channels())

    def image_settings(self) -> dict[str, Any]:
        settings = dict(_timm().data.resolve_model_data_config(self.core))
        built_for = getattr(getattr(self.core, "patch_embed", None), "img_size", None)
        channels = self.channels()
        settings["input_size"] = [channels, *(built_for or settings["input_size"][1:])]
        for name in ("mean", "std"):
            values = list(settings[name])
            settings[name] = (
                values if len(values) == channels else [sum(values) / len(values)] * channels
            )
        return settings

    def find_route(self, batch: Mapping[str, Tensor], per_position: bool) -> tuple[Route, Trace]:
        model, images = self.core, self.main_input(batch)
        trace = Trace(model, lambda: model(images))
        if self.layer is not None:
            return {**self.named_layer(trace), "call": "forward"}, trace
        if per_position and hasattr(model, "forward_intermediates") and not self.keep_classifier:
            return {"call": "last_stage", "channels_first": True}, trace
        if self.pooling not in (None, "none") and hasattr(model, "forward_head"):
            features = _last_map(model.forward_features(images))
            return {
                "call": "features",
                "channels_first": _is_first(features, model.num_features),
            }, trace
        try:
            latent = _last_map(model.forward_head(model.forward_features(images), pre_logits=True))
        except (AttributeError, NotImplementedError, AssertionError, TypeError):
            # `features_only` models and bare encoders: pool their last output.
            first = trace.has_channels_first(_last_map(trace.result))
            return {"call": "forward", "channels_first": first}, trace
        width = getattr(model, "head_hidden_size", model.num_features)
        by_method = {"call": "pre_logits", "channels_first": _is_first(latent, width)}
        return _hook_route(trace, latent) or by_method, trace

    def run(self, batch: Mapping[str, Any], route: Route) -> tuple[Tensor | None, Tensor | None]:
        model, images = self.core, self.main_input(batch)
        if route["call"] == "forward":
            result = model(images)
            return _last_map(result), first_tensor(result)
        if route["call"] == "last_stage":
            return model.forward_intermediates(images, indices=1, intermediates_only=True)[-1], None
        features = model.forward_features(images)
        logits = first_tensor(model.forward_head(features)) if self.keep_classifier else None
        if route["call"] == "pre_logits":
            return first_tensor(model.forward_head(features, pre_logits=True)), logits
        return _last_map(features), logits

    def output_names(self) -> list[Any]:
        names = getattr(self.core, "pretrained_cfg", {}).get("label_names") or []
        is_usable = isinstance(names, list) and len(set(names)) == self._classes()
        return list(names) if is_usable else list(range(self._classes()))

    def enable_checkpointing(self, *args: Any, **kwargs: Any) -> None:
        self.core.set_grad_checkpointing(True)

    def source(self) -> dict[str, Any] | None:
        model = self.core
        own = getattr(model, "pretrained_cfg", {})
        if model is not self.backbone or "architecture" not in own:
            return None
        arguments = _own_arguments(model)
        if self.channels() != 3:
            arguments["in_chans"] = self.channels()
        if hasattr(model, "forward_head"):
            arguments["num_classes"] = self._classes()
        else:
            arguments |= {
                "features_only": True,
                "out_indices": list(self.core.feature_info.out_indices),
            }
        pooling = _pool_type(model)
        size = getattr(getattr(model, "patch_embed", None), "img_size", None)
        if size and list(size) != list(own.get("input_size", [3, *size])[1:]):
            arguments["img_size"] = list(size)
        location = vars(model).get(LOCATION) or self._given_location
        if location is None and own.get("hf_hub_id"):
            name, _, revision = own["hf_hub_id"].partition("@")
            location = Location(name, revision or None)
        elif location is None and own.get("source") == "local-dir":
            location = Location.of(own["file"])
        for file in WEIGHTS[::-1]:
            location = location and location.pinned(file)
        return {
            "name": location and location.name,
            "revision": location and location.revision,
            "subfolder": location and location.subfolder,
            "architecture": own["architecture"],
            "arguments": arguments,
            "global_pool": pooling,
            "pretrained_cfg": json.loads(
                json.dumps(
                    {k: v for k, v in own.items() if k not in ("file", "state_dict", "source")},
                    default=str,
                )
            ),
        }

    @classmethod
    def rebuild(cls, source: Mapping[str, Any], download: bool, **options: Any) -> nn.Module:
        settings, arguments = dict(source["pretrained_cfg"]), dict(source["arguments"])
        settings.pop("natpn_folder", None)  # which older heads have
        location = source["name"] and Location(
            source["name"], source["revision"], source.get("subfolder") or "", options.get("token")
        )
        if location:
            settings["file"] = str(_weights_at(location, download))
        pretrained = {"pretrained": bool(source["name"]), "pretrained_cfg": settings}
        model = _create(source["architecture"], **pretrained, **arguments)
        if source["global_pool"] not in (None, _pool_type(model)):
            model = _create(
                source["architecture"], **pretrained, **arguments, global_pool=source["global_pool"]
            )
        if location:
            vars(model)[LOCATION] = location
        return model

    def is_twin(self, rebuilt: nn.Module) -> bool:
        """A model may have been changed since it was built, so compare outputs too."""
        if not super().is_twin(rebuilt):
            return False
        shape = self.plan.get("input_shape") or self.image_settings()["input_size"]
        device, dtype = self.placement()
        images = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0)).to(
            device, dtype
        )
        with torch.no_grad(), in_eval_mode(self.backbone):
            ours = _last_map(self.backbone(images))
            tensors = dict(self.backbone.named_buffers()) | self.backbone.state_dict()
            theirs = torch.func.functional_call(rebuilt.eval(), tensors, images, tie_weights=False)
        return agree(_last_map(theirs), ours)

    def _classes(self) -> int:
        return (
            int(getattr(self.core, "num_classes", 0)) if hasattr(self.core, "forward_head") else 0
        )

    def channels(self) -> int:
        stated = getattr(self.core, "in_chans", None)
        first = getattr(self.first_layer, "in_channels", 3)
        return int(stated if isinstance(stated, int) else first if first < 3 else 3)


def _open_at(location: Location) -> nn.Module | None:
    config = location.read_json("config.json") or {}
    if "architecture" not in config or "model_type" in config:  # transformers' wrapper has both
        return None
    location = location.pinned("config.json")
    folder = location.name if location.is_local else _weights_at(location, download=True).parent
    model = _create(f"local-dir:{folder}", pretrained=True)
    vars(model)[LOCATION] = location
    return model


def _weights_at(location: Location, download: bool) -> Path:
    found = next((path for file in WEIGHTS if (path := location.find(file, download))), None)
    if found is None:
        raise FileNotFoundError(f"{location.name} has no weights: neither {' nor '.join(WEIGHTS)}.")
    return found


def _own_arguments(model: nn.Module) -> dict[str, Any]:
    """Those that it was built with, as far as JSON can hold them."""
    try:
        arguments: dict[str, Any] = json.loads(json.dumps(_timm().models.get_model_args(model)))
    except (TypeError, ValueError):
        return {}
    return {name: value for name, value in arguments.items() if name != "global_pool"}


def _hook_route(trace: Trace, latent: Tensor) -> Route | None:
    """The classifier, if one call of it takes exactly the latent and gives the model's output."""
    for call in reversed(trace.calls if latent.ndim == 2 else []):
        is_head = call.is_projection or isinstance(call.module, nn.Identity)
        if not is_head or call.input is None or trace.counts[call.name] > 1:
            continue
        if agree(call.input, latent) and agree(call.output, _last_map(trace.result)):
            first = _is_first(call.input, latent.shape[1])
            return {"call": "forward", "layer": call.name, "side": "input", "channels_first": first}
    return None


def _is_first(features: Tensor, width: int) -> bool:
    """Whether the channels come before the positions."""
    could_be = features.ndim > 2 and features.shape[1] == width
    return could_be and (features.ndim == 4 or features.shape[-1] != width)


def _timm() -> Any:
    import timm

    return timm


def _create(name: str, **arguments: Any) -> nn.Module:
    model: nn.Module = _timm().create_model(name, **arguments)
    return model


def _last_map(result: Any) -> Tensor:
    found = first_tensor(result[-1] if isinstance(result, list) else result)
    assert found is not None
    return found


def _pool_type(model: Any) -> str | None:
    pooling = getattr(model, "global_pool", None)
    if pooling is None:
        pooling = getattr(getattr(model, "head", None), "global_pool", None)
    found = getattr(pooling, "pool_type", pooling)
    return found if isinstance(found, str) else None
