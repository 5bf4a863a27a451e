"""What the built-in adapters share: probe once for a route to the latent, then read it by hook.

A route is JSON. `layer` and `side` name a hooked tensor, or `layer` is None and the latent is in the
result of `run`; `channels_first` gives its layout and `pooling` how its positions are joined.
`layers` lists the earlier blocks that are read as well, each as its mean over the real positions.
`patches`, for anomalies in pictures, lists those that are read whole. `chain`, for early exits, is
described in chains.py.
"""

import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from natpn_adapters import items as kinds
from natpn_adapters import statistics as shift_statistics
from natpn_adapters.chains import PROBED_ROWS, Chain, chain_of, lets_rows_leave
from natpn_adapters.layers import choose_layers, stack_layers
from natpn_adapters.patches import are_in_place, choose_patches, joined_patches
from natpn_adapters.placing import Placer
from natpn_adapters.pooling import POOLINGS, mask_for, pool, real_positions
from natpn_adapters.taps import Taps, layer_role
from natpn_adapters.tracing import PROBE_ROWS, Trace, agree
from natpn_head.adapter import Adapter, Encoded
from natpn_head.basics.notices import warn
from natpn_head.data.placements import Placement
from natpn_head.data.rows import STATISTICS, Reading
from natpn_head.encoding.gates import EARLY_EXIT, Depth, Gated, Gates, cannot_exit
from natpn_head.layouts import TASK_LAYOUTS, WHOLE

Route = dict[str, Any]
AsInput = Callable[[Image.Image], Any]
# Classes of repeated modules that hold this share of the best one's weights are also candidates.
BLOCK_SHARE = 0.8

_probing = threading.RLock()


def unwrapped(backbone: nn.Module) -> Any:
    """The model inside a PEFT wrapper, which already holds the injected layers."""
    wrapper: Any = backbone
    return wrapper.get_base_model() if hasattr(type(backbone), "get_base_model") else backbone


def comes_from(backbone: nn.Module, package: str) -> bool:
    """Whether the backbone's class, or one of its bases, is from this package, which is not imported."""
    return any(
        kind.__module__.partition(".")[0] == package for kind in type(unwrapped(backbone)).__mro__
    )


def mode_of(per_position: bool) -> str:
    return "positions" if per_position else "pooled"


class HookedAdapter(Adapter):
    def __init__(self, backbone: nn.Module, **options: Any) -> None:
        super().__init__(backbone, **options)
        if self.pooling not in (None, "none", *POOLINGS):
            raise ValueError(
                f"pooling={self.pooling!r} is unknown; use one of {[*POOLINGS, 'none']}."
            )
        if getattr(getattr(backbone, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError(
                "Prompt-learning PEFT models add tokens that we cannot follow; use LoRA."
            )
        self.reads_patches = TASK_LAYOUTS.get(self.task, WHOLE).reads_patches
        self._taps, self._chain, self._placer = Taps(), Chain(), Placer()
        if self.layer is not None:
            self.layer = self._name_in_core(self.layer)

    @property
    def core(self) -> Any:
        return unwrapped(self.backbone)

    @abstractmethod
    def find_route(
        self, batch: Mapping[str, Tensor], per_position: bool
    ) -> tuple[Route, Trace]: ...

    @abstractmethod
    def run(self, batch: Mapping[str, Any], route: Route) -> tuple[Tensor | None, Tensor | None]:
        """Calls the backbone. Returns the features, where no hook has them, and any logits."""

    def mask_of(self, batch: Mapping[str, Any]) -> Tensor | None:
        mask = batch.get("attention_mask")
        return real_positions(mask) if mask is not None and mask.ndim == 2 else None

    def main_input(self, batch: Mapping[str, Any]) -> Tensor:
        return next(x for name, x in batch.items() if isinstance(x, Tensor) and "mask" not in name)

    def reads_whole(self, per_position: bool) -> bool:
        """Whether pictures keep the borders that a centre crop would take."""
        return per_position or self.reads_patches

    def columns_read(self, names: list[str]) -> list[str] | None:
        """Which columns of a frame of texts or pictures are read. None if any may be."""
        folded = {name.lower(): name for name in names}
        if folded.keys() & {"input_ids", "pixel_values"}:
            return None
        # Until a model with two towers has seen inputs, a text goes before a picture.
        may_be_text = hasattr(self.core, "get_text_features") and "modality" not in self.plan
        if self.takes_images() and not (may_be_text and "text" in names):
            return [folded[name] for name in kinds.PICTURE_COLUMNS if name in folded][:1] or None
        main = getattr(self.core, "main_input_name", None)
        is_text = may_be_text or main == "input_ids" or self.plan.get("modality") == "text"
        is_own_function = self.processor and not hasattr(self.processor, "save_pretrained")
        if not is_text or "text" not in folded or (is_own_function and "text_pair" in names):
            return None
        return [name for name in names if name in (folded["text"], "text_pair")]

    def placement_of(self, item: Any, per_position: bool) -> Placement | None:
        if not self.takes_images() or (found := kinds.picture_size(item)) is None:
            return None
        size, is_raw = found
        return self.probed_placement(size, per_position) if is_raw else Placement(*size)

    def probed_placement(
        self, size: tuple[int, int], per_position: bool, as_input: AsInput = lambda picture: picture
    ) -> Placement:
        """Where a picture of this size lands. `as_input` gives test pictures the user's form."""

        def preprocess(picture: Image.Image) -> Tensor:
            return self.main_input(self.encode([as_input(picture)], per_position)[0].tensors)

        return self._placer.placement(size, preprocess)

    def prepare(self, example: Encoded, per_position: bool) -> None:
        """Probes the backbone once for a route to the latent, and records it in the plan."""
        mode = mode_of(per_position)
        with _probing, torch.no_grad():
            if mode in self.plan:
                return
            batch = self.place(self.collate([example] * PROBE_ROWS))
            route, trace = self.find_route(batch, per_position)
            main = self.main_input(batch)
            length = None if main.is_floating_point() else main.shape[-1]
            route = {
                "layer": None,
                "channels_first": False,
                "pooling": ["mean"],
                **route,
                "tokens": length is not None,
                "early": None if per_position else trace.early_layer(length),
            }
            if not per_position:
                route["layers"] = choose_layers(trace, self.blocks(), route["layer"], length)
            if self.reads_patches and self.takes_images() and main.ndim == 4:
                route["patches"] = choose_patches(trace, self.core, self.blocks(), main.shape[2:])
            if self.pooling not in (None, "none"):
                route["pooling"] = [self.pooling]
            earlier, self.plan = self.plan, {**self.plan, mode: route}
            try:
                self.follow_plan()
                self.finish_route(route, example, per_position)
                if self.plan.get(EARLY_EXIT):
                    self._find_chain(route, example, per_position)
            except BaseException:
                self._taps.remove()
                self._chain.remove()
                self.plan = earlier
                self.follow_plan()
                raise

    def finish_route(self, route: Route, example: Encoded, per_position: bool) -> None:
        """Adds what can be probed only once a route works, such as the faster memory layout."""
        batch = self.place(self.collate([example] * PROBE_ROWS))
        if "patches" in route:
            self._check_patches(route, batch)
        plain = self.read(batch, per_position, statistics=False).latent
        if self.main_input(batch).ndim == 4 and any(
            isinstance(m, nn.Conv2d) for m in self.core.modules()
        ):
            try:  # about a quarter faster, where the model's code allows it
                fast = self.read(_channels_last(batch), per_position, statistics=False).latent
                route["channels_last"] = agree(fast, plain) or plain.dtype != torch.float32
            except RuntimeError:
                route["channels_last"] = False

    def _find_chain(self, route: Route, example: Encoded, per_position: bool) -> None:
        """Adds the route's `chain`. Raises unless rows can leave between the backbone's blocks."""
        name = type(self.core).__name__
        if per_position:
            raise cannot_exit("is for one label per input, not per token or pixel")
        if not route["tokens"] and not self.takes_images():
            raise cannot_exit(f"is for texts and pictures, and this {name} reads neither")
        if not route["layers"]:
            raise cannot_exit(f"needs a chain of distinct blocks, and this {name} has none")
        batch = self.place(self.collate(self.unlike_rows(example, PROBED_ROWS)))
        read = partial(self.read, batch, False, not route["tokens"])
        route["chain"] = chain_of(self.core, self.blocks(), read)
        self.follow_plan()
        gated = partial(self.read_gated, batch, not route["tokens"])
        eps = torch.finfo(self.placement()[1]).eps
        if not lets_rows_leave(read(), gated, len(route["layers"]), eps):
            raise cannot_exit(f"needs a chain of blocks, and this {name} passes values around them")

    def unlike_rows(self, example: Encoded, count: int) -> list[Encoded]:
        """Inputs of the example's form that differ from each other, and can share a batch."""
        tensors = example.tensors.items()
        return [Encoded({n: x.roll(5 * i, -1) for n, x in tensors}) for i in range(count)]

    def depths(self) -> list[Depth]:
        route = self.plan[mode_of(False)]
        blocks, places = route["chain"]["blocks"], route["layers"]
        return [Depth(blocks.index(x["layer"]) + 1, len(blocks), x["width"]) for x in places]

    def _check_patches(self, route: Route, batch: Mapping[str, Tensor]) -> None:
        """Drops a route's patches, with a warning, unless they are laid out as the picture is."""
        images = self.main_input(batch)

        def patches_of(others: Tensor) -> Any:
            changed = {name: others if x is images else x for name, x in batch.items()}
            return self.read(changed, per_position=False, statistics=False).patches

        if not route["patches"] or not are_in_place(images, patches_of):
            route["patches"] = None
            warn(
                "No layer of this backbone is laid out like the picture, so the head judges whole "
                "pictures only, and gives no map. A ResNet or a plain ViT gives one."
            )

    def named_layer(self, trace: Trace) -> Route:
        """The route to the output of the layer that the user named."""
        call = trace.last_call_of(str(self.layer))
        return {
            "layer": call.name,
            "side": "output",
            "channels_first": trace.has_channels_first(call.output, call),
        }

    def shifts_matter(self) -> bool:
        # A short text, or one with a signature, is classed as well as any; the evidence judges it.
        return not self.plan.get(mode_of(False), {}).get("tokens")

    def follow_plan(self) -> None:
        for mode in map(mode_of, (False, True)):
            route = self.plan.get(mode) or {}
            places = {mode: route, "early": route.get("early") or {}, **_layer_roles(route)}
            places |= _patch_roles(route)
            for role, place in places.items():
                if place.get("layer") is not None:
                    self._taps.place(role, self.core.get_submodule(place["layer"]), place)
            if "chain" in route:
                self._chain.place(self.core, route["chain"], [x["layer"] for x in route["layers"]])

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        batch = {name: torch.stack([row.tensors[name] for row in rows]) for name in rows[0].tensors}
        routes = [self.plan[mode] for mode in map(mode_of, (False, True)) if mode in self.plan]
        return (
            _channels_last(batch)
            if routes and all(r.get("channels_last") for r in routes)
            else batch
        )

    def read(self, batch: Mapping[str, Any], per_position: bool, statistics: bool) -> Reading:
        mode = mode_of(per_position)
        route = self.plan[mode]
        early = statistics and route["early"] is not None
        roles = [mode] * (route["layer"] is not None) + ["early"] * early + [*_patch_roles(route)]
        blocks, given_mask = _layer_roles(route), self.mask_of(batch)
        # LayerDrop skips blocks at random in training.
        roles += [] if self.core.training else blocks
        (features, logits), heard = self._taps.listen(
            roles, list(blocks), given_mask, self.run, batch, route
        )
        tapped_input, tapped_output = heard.get(mode, (None, None))
        if route["layer"] is not None:
            features = tapped_input if route["side"] == "input" else tapped_output
        features, logits = self.arrange(batch, route, features, logits, tapped_output)
        mask = mask_for(features, given_mask)
        logits = logits if self.keep_classifier else None
        if per_position:
            return self._per_position(features, logits, mask)
        if logits is not None:
            if logits.shape[1:].numel() != logits.shape[-1] and logits.ndim > 2:
                raise ValueError('This classifier labels positions; attach with pooling="none".')
            logits = logits.reshape(logits.shape[0], -1)
        latent = pool(features, mask, route["pooling"])
        layers = None
        if blocks:
            pooled = [heard[role] and heard[role][1] for role in blocks]
            layers = stack_layers(pooled, route["layers"], latent)
        patches = None
        if outputs := [heard[role][1] for role in _patch_roles(route)]:
            patches = joined_patches(outputs, route["patches"], self.main_input(batch).shape[2:])
            patches = patches.to(latent.device)
        reading = Reading(latent=latent, logits=logits, layers=layers, patches=patches)
        return replace(reading, **self._statistics(batch, heard)) if early else reading

    def read_gated(self, batch: Mapping[str, Any], statistics: bool, gates: Gates) -> Gated:
        with self._chain.passing(len(self.main_input(batch)), gates) as passage:
            whole = self.read(batch, False, statistics)
            own = {name: x for name, x in whole.tensors().items() if name in STATISTICS.values()}
            rest = Reading(latent=whole.latent, logits=whole.logits, layers=whole.layers)
            return Gated(own, rest if passage.rows is None else rest.take(passage.rows))
        return Gated(
            self._statistics(batch, passage.heard) if "early" in passage.heard else {}, None
        )

    def _statistics(self, batch: Mapping[str, Any], heard: Mapping[str, Any]) -> dict[str, Tensor]:
        """The shift signal's statistics, by their fields in `Reading`."""
        main, mask, activations = self.main_input(batch), self.mask_of(batch), heard["early"][1]
        early = shift_statistics.of_early_layer(activations, mask_for(activations, mask))
        own = {"input_statistics": shift_statistics.of_input(main, mask), "early_statistics": early}
        return shift_statistics.of_picture(main) | own

    def arrange(
        self, batch: Mapping[str, Any], route: Route, features: Any, logits: Any, tapped_output: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Picks out the features and logits of a run, with their channels last."""
        if route.get("logits_from_layer"):
            logits = tapped_output
        if logits is not None and logits.ndim == 4 and route.get("logit_channels_first", True):
            logits = logits.movedim(1, -1)
        return features.movedim(1, -1) if route["channels_first"] else features, logits

    def _per_position(
        self, features: Tensor, logits: Tensor | None, mask: Tensor | None
    ) -> Reading:
        """The reading of every position. Logits on another grid are resized to that of the features."""
        if features.ndim not in (3, 4) or (logits is not None and logits.ndim != features.ndim):
            raise ValueError(
                "These labels come per token or pixel, but the backbone's latent or kept classifier "
                "has no positions. Pass layer= with a layer that has, without keep_classifier."
            )
        if logits is not None and logits.shape[1:-1] != features.shape[1:-1]:
            maps = functional.interpolate(
                logits.movedim(-1, 1), features.shape[1:-1], mode="nearest-exact"
            )
            logits = maps.movedim(1, -1)
        if mask is None:
            mask = torch.ones_like(features[..., 0], dtype=torch.bool)
        return Reading(latent=features, logits=logits, mask=mask)

    def blocks(self) -> list[nn.Module]:
        return repeated_blocks(self.core) or super().blocks()

    def release(self) -> None:
        self._taps.remove()
        self._chain.remove()

    def _name_in_core(self, layer: Any) -> str:
        """The name of the user's `layer`, a module or a name, within the unwrapped model."""
        names = {module: name for name, module in self.core.named_modules() if name}
        for root in (self.core, self.backbone):
            module = (
                layer if isinstance(layer, nn.Module) else dict(root.named_modules()).get(layer)
            )
            if module in names:
                return str(names[module])
        shown = ", ".join([name for name in names.values() if name.count(".") < 3][-25:])
        raise ValueError(f"The backbone has no layer {layer!r}. Its last layers are: {shown}.")


def repeated_blocks(root: nn.Module) -> list[nn.Module]:
    """A backbone's repeated blocks, in order.

    They are the most numerous class of list element among the classes that hold most of the
    weights.
    """
    kinds: dict[type, list[nn.Module]] = defaultdict(list)
    for container in root.modules():
        if isinstance(container, nn.ModuleList | nn.Sequential):
            for child in container:
                if not isinstance(child, nn.ModuleList | nn.Sequential):
                    kinds[type(child)].append(child)
    sizes = {
        kind: sum(p.numel() for p in nn.ModuleList(found).parameters())
        for kind, found in kinds.items()
    }
    large = [
        kinds[kind]
        for kind, size in sizes.items()
        if size and size >= BLOCK_SHARE * max(sizes.values())
    ]
    large.sort(key=len)
    chosen = set(large[-1] if large else [])
    return [module for module in root.modules() if module in chosen]


def _layer_roles(route: Route) -> dict[str, Route]:
    return {layer_role(place["layer"]): place for place in route.get("layers", [])}


def _patch_roles(route: Route) -> dict[str, Route]:
    places = (route.get("patches") or {}).get("layers", [])
    return {f"patches {place['layer']}": place for place in places}


def _channels_last(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
        for name, tensor in batch.items()
    }
