"""`attach`: finds the adapter for a backbone."""

import inspect
import os
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import torch
from torch import nn

from natpn_head.adapter import adapters_for
from natpn_head.backends import check_backend
from natpn_head.config import HeadConfig
from natpn_head.encoding.gates import EARLY_EXIT, StopsEarly, cannot_exit
from natpn_head.families import families_for
from natpn_head.head import NatPNHead
from natpn_head.model import NatPNModel

INTEGRATIONS = "natpn_head.integrations"


def attach(
    backbone: nn.Module | str | os.PathLike[str],
    task: str = "classification",
    *,
    keep_classifier: bool = False,
    processor: Any = None,
    layer: str | None = None,
    pooling: str | None = None,
    config: HeadConfig | None = None,
    prompt: str | None = None,
    max_length: int | None = None,
    long_texts: str = "truncate",
    backend: str = "torch",
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    dtype: torch.dtype | str | None = None,
    generation: Mapping[str, Any] | None = None,
    judge: Callable[[Any, Any], Any] | None = None,
    order: Any = None,
    early_exit: bool = False,
) -> NatPNModel:
    """Wraps a backbone, ready to `fit`. It is put in eval mode, and is otherwise left as it was.

    Args:
        backbone: An `nn.Module`, a `SentenceTransformer`, a Hub name or a model's folder.
        task: "classification", "multilabel", "ordinal", "regression", "count", "angle",
            "direction", "anomaly" for good examples only, or "answers" to judge the model's own.
        keep_classifier: Keeps the backbone's own predictions, and adds only uncertainty.
        processor: A tokenizer, a transform or a function, in place of the one that is found.
        layer: The name of the module whose output is the latent, in place of the one found.
        pooling: How tokens or pixels are joined, such as "mean"; "none" predicts for each.
        config: A `HeadConfig`, if the defaults will not do.
        prompt: Words to put before every text, in place of the model's default.
        max_length: The most tokens in one pass, in place of the model's own limit.
        long_texts: "truncate" cuts a longer text; "chunk" reads all of it, in windows.
        backend: "torch"; or on a CPU, "onnx" or "onnx-int8", which are faster.
        revision, subfolder, token: Which commit and folder of a Hub repository to read, and the
            access token for a private one.
        dtype: What a name or folder is loaded as: float32 by default, "auto" for the checkpoint's.
        generation: For task="answers", the decoding settings, such as {"max_new_tokens": 20}.
        judge: For task="answers", a function of (answer, reference) that says if it is right.
        order: For task="ordinal", the grades from low to high, unless they are numbers.
        early_exit: For classes, lets sure and familiar inputs skip the later blocks in `predict`.

    >>> natpn.attach(backbone).fit(features, labels).predict([3, 3, 3, 3]).value
    ['high']
    """
    check_backend(backend)
    family = families_for(task)[0]
    if keep_classifier and not family.can_keep_classifier:
        raise ValueError(
            f"keep_classifier=True cannot know what a model's outputs mean for task={task!r}. "
            "Attach without it, or with the task that the model was trained for."
        )
    order = None if order is None else NatPNHead(task, order=order).order  # checked before loading
    answering = for_answers(task, generation, judge)
    if early_exit:
        _check_early_exit(task, config, long_texts, pooling)
    hub = given(revision=revision, subfolder=subfolder, token=token)
    module = open_backbone(backbone, task, keep_classifier, hub | given(dtype=dtype_of(dtype)))
    kind = next((kind for kind in adapters_for(task) if kind.accepts(module)), None)
    if kind is None:
        raise ValueError(f"No installed adapter accepts a {type(module).__name__} for {task=}.")
    reading = {"processor": processor, "layer": layer, "pooling": pooling}
    adapter = kind(module, task=task, keep_classifier=keep_classifier, **reading)
    windows = None if long_texts == "truncate" else long_texts
    texts = given(prompt=prompt, max_length=max_length, long_texts=windows)
    adapter.configure(**texts, **answering, **hub if isinstance(backbone, nn.Module) else {})
    if keep_classifier and (own := adapter.own_task()) not in (
        None,
        "classification" if family.is_ordered else task,
    ):
        adapter.release()
        raise ValueError(
            f"This backbone's classifier is for task={own!r}, not {task!r}; pass that."
        )
    if early_exit:
        if not isinstance(adapter, StopsEarly):
            raise cannot_exit(
                f"needs a chain of blocks, and none can be read in a {type(module).__name__}"
            )
        adapter.plan[EARLY_EXIT] = True
    model = NatPNModel(adapter, task, config, backend)
    model._order = order
    return model


def _check_early_exit(task: str, config: Any, long_texts: str, pooling: str | None) -> None:
    """Raises at options under which no input could leave early."""
    if task != "classification":
        raise cannot_exit(f'is for task="classification", not {task!r}')
    if (recipe := getattr(config, "recipe", "default")) != "default":
        raise cannot_exit(f"needs the default recipe, not {recipe!r}")
    if long_texts == "chunk":
        raise cannot_exit('cannot follow the windows of long_texts="chunk"')
    if pooling == "none":
        raise cannot_exit('is for one label per input, not pooling="none"')


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def for_answers(task: str, generation: Any, judge: Any) -> dict[str, Any]:
    """Those of these options that were given. Raises if the task has no use for them."""
    if (options := given(generation=generation, judge=judge)) and task != "answers":
        raise ValueError(f'{next(iter(options))}= is for task="answers"; leave it out.')
    return options


def dtype_of(dtype: Any) -> Any:
    """Checks a user's `dtype=`, and gives it as a `torch.dtype`, "auto" or None."""
    found = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if found not in (None, "auto") and not getattr(found, "is_floating_point", False):
        raise ValueError(f'dtype={dtype!r} is not valid; use one such as "bfloat16", or "auto".')
    return found


def open_backbone(
    backbone: Any, task: str, keep_classifier: bool, options: Mapping[str, Any]
) -> nn.Module:
    """The module that the user passed, or the one that an adapter opens from a name or a folder."""
    if isinstance(backbone, NatPNModel):
        raise ValueError("This model already has a head. For a second one, attach model.backbone.")
    if isinstance(backbone, nn.Module):
        own = next((p.dtype for p in backbone.parameters() if p.is_floating_point()), None)
        if options.get("dtype", own) not in (own, "auto"):
            raise ValueError(
                f"dtype= is for a name or a folder, and this module is in {own}. Convert it first: "
                f"backbone.to({options['dtype']})."
            )
        # Hooks added to a module that is already compiled never fire, so use the original.
        original: nn.Module = getattr(backbone, "_orig_mod", backbone)
        return original
    if not isinstance(backbone, str | os.PathLike):
        raise ValueError(
            f"The backbone is a {type(backbone).__name__}; pass an nn.Module, a Hub name or a folder."
        )
    name = os.path.expanduser(backbone)  # noqa: PTH111 (a Hub name is no path)
    for kind in adapters_for(task):
        # Another package's adapter may take no options.
        takes_options = len(inspect.signature(kind.open).parameters) > 2
        module = kind.open(name, keep_classifier, **options if takes_options else {})
        if module is not None:
            return module
    raise ValueError(f"{name!r} is not a timm or Hugging Face model. Check the name or the folder.")


def pipeline(model: NatPNModel, **options: Any) -> Any:
    """Makes a `transformers` pipeline that reports uncertainty too.

    Args:
        model: A fitted model, from `attach` or `load`.
        options: Defaults for its calls: `batch_size`; `top_k`, for a list of the likeliest labels
            per input; `truncation=False`, to refuse an input that would be cut.

    >>> list(natpn.pipeline(model)([[3, 3, 3, 3]])[0])
    ['label', 'score', 'familiarity', 'decision']
    """
    return metadata.entry_points(group=INTEGRATIONS)["pipeline"].load()(model, **options)
