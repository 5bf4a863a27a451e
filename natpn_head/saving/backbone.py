"""Saves a backbone as its source plus whichever tensors differ from it, and finds it again."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from natpn_head.adapter import Adapter, adapters
from natpn_head.basics.notices import warn
from natpn_head.encoding.fingerprint import Fingerprint
from natpn_head.saving.folder import Reader, Writer
from natpn_head.saving.schema import Backbone

OPTIONS = ("task", "keep_classifier", "layer", "pooling")


def describe_backbone(adapter: Adapter, writer: Writer, is_tuned: bool) -> Backbone:
    source, differing = _source_and_difference(adapter)
    fingerprint = Fingerprint.of(adapter.weights())
    return Backbone(
        adapter=next(name for name, kind in adapters() if kind is type(adapter)),
        class_name=type(adapter.backbone).__name__,
        name=(source or {}).get("name"),
        revision=(source or {}).get("revision"),
        fingerprint=fingerprint.digest(),
        fingerprint_file=writer.add_tensors("fingerprint", vars(fingerprint)),
        source=source,
        dtype=str(adapter.placement()[1]).removeprefix("torch."),
        tuned=is_tuned,
        weights=writer.add_tensors("backbone", differing) if differing else None,
        processor=writer.add_folder("processor", adapter.save_processor),
        options={name: getattr(adapter, name) for name in OPTIONS},
        plan=adapter.plan,
        parts=writer.add_folder("parts", adapter.save_parts),
    )


def _source_and_difference(adapter: Adapter) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
    """Rebuilds the backbone as `load` will, which proves that the source is right."""
    weights = {n: x for n, x in adapter.backbone.state_dict().items() if isinstance(x, Tensor)}
    source = adapter.source()
    if source is None:
        return None, weights
    for candidate in [source] * bool(source.get("name")) + [
        {**source, "name": None, "revision": None}
    ]:
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.seed()  # lest a seeded random layer pass for a stored one
                twin = type(adapter).rebuild(candidate, download=False)
        except Exception:  # any failure means that this source cannot be relied on
            continue
        if adapter.is_twin(twin):
            if not candidate["name"]:
                return candidate, weights
            theirs, used = twin.state_dict(), adapter.weights()
            return candidate, {
                n: x
                for n, x in weights.items()
                if n in used and not torch.equal(x.cpu(), theirs[n].to(x.dtype))
            }
    return None, weights


def restore_adapter(
    description: Backbone,
    reader: Reader,
    backbone: nn.Module | None,
    processor: Any,
    options: Mapping[str, Any],
) -> Adapter:
    """`options` has the `token` and the `dtype`, where the user gave them."""
    kind = dict(adapters()).get(description.adapter)
    if kind is None:
        raise ValueError(f"This head needs the adapter {description.adapter!r}; install it.")
    if processor is None:
        if description.processor is None:
            raise ValueError(
                "This head was fitted with your own preprocessing, which cannot be saved. Pass it "
                "again: load(path, processor=...)."
            )
        processor = kind.load_processor(reader.subfolder(description.processor))
    fingerprint = Fingerprint(**reader.tensors(description.fingerprint_file))
    is_given = backbone is not None

    def wrapped(module: nn.Module) -> Adapter | None:
        if not kind.accepts(module):
            return None
        adapter = kind(module, processor=processor, **description.options)
        adapter.plan = copy.deepcopy(description.plan)
        if not fingerprint.matches(Fingerprint.of(adapter.weights())):
            adapter.release()
            return None
        adapter.load_parts(reader.subfolder(description.parts) if description.parts else None)
        adapter.follow_plan()
        return adapter

    if backbone is not None and (adapter := wrapped(backbone)):
        return adapter
    # Saved weights go into a given module only where it could not have held them already.
    if description.weights and is_given and (description.tuned or not description.source):
        backbone = _with_weights(copy.deepcopy(backbone), reader.tensors(description.weights))
        if backbone is not None and (adapter := wrapped(backbone)):
            if not description.tuned:
                warn(
                    "The backbone given has other weights than the head was fitted on, so a copy "
                    "of it with the saved weights is used; it is model.backbone."
                )
            return adapter
    if not is_given:
        saved = reader.tensors(description.weights) if description.weights else {}
        backbone = _with_weights(_rebuilt(kind, description, options), saved)
        if backbone is not None and (adapter := wrapped(backbone)):
            return adapter
    raise ValueError(
        f"The backbone {'given' if is_given else 'at its source'} has other weights than the head "
        f"was fitted on ({description.name or description.class_name}, fingerprint "
        f"{description.fingerprint}). Pass those weights as backbone=, or fit again."
    )


def _rebuilt(kind: type[Adapter], description: Backbone, options: Mapping[str, Any]) -> nn.Module:
    if description.source is None:
        raise ValueError(
            f"The code of this head's backbone, a {description.class_name}, is not saved with it. "
            "Build the module and pass it: load(path, backbone=module)."
        )
    dtype, source = options.get("dtype") or getattr(torch, description.dtype), description.source
    if "dtype" in source:  # a library knows which of its tensors to leave in float32
        source = source | {"dtype": str(dtype).removeprefix("torch.")}
    token = {"token": options["token"]} if "token" in options else {}
    try:
        with torch.random.fork_rng(devices=[]):
            backbone = kind.rebuild(source, download=True, **token)
    except OSError as error:
        raise OSError(
            f"Cannot open this head's backbone, {description.name}. If it has moved, pass it: "
            f"load(path, backbone=...). {error}"
        ) from error
    return backbone if next(backbone.parameters()).dtype == dtype else backbone.to(dtype)


def _with_weights(backbone: Any, saved: Mapping[str, Tensor]) -> nn.Module | None:
    """None if they do not fit."""
    own = backbone.state_dict()
    if any(name not in own or own[name].shape != tensor.shape for name, tensor in saved.items()):
        return None
    backbone.load_state_dict(saved, strict=False)
    return backbone if isinstance(backbone, nn.Module) else None
