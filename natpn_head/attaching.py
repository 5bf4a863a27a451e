"""`attach`: finds the adapter for a backbone."""

import os
from importlib import metadata
from typing import Any

from torch import nn

from natpn_head.adapter import adapters
from natpn_head.config import HeadConfig
from natpn_head.families import families_for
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
) -> NatPNModel:
    """Wraps a backbone, ready to `fit`. It is put in eval mode, and is otherwise left as it was.

    Args:
        backbone: An `nn.Module`, a Hub name or a model's folder.
        task: "classification", "multilabel", "regression", "count" or "angle".
        keep_classifier: Keeps the backbone's own predictions, and adds only uncertainty.
        processor: A tokenizer, a transform or a function, in place of the one that is found.
        layer: The name of the module whose output is the latent, in place of the one found.
        pooling: How tokens or pixels are joined, such as "mean"; "none" predicts for each.
        config: A `HeadConfig`, if the defaults will not do.

    >>> natpn.attach(backbone).fit(features, labels).predict([3, 3, 3, 3]).value
    ['high']
    """
    family = families_for(task)[0]
    if keep_classifier and not family.can_keep_classifier:
        raise ValueError(
            f"keep_classifier=True cannot know the link of a model for task={task!r}. Attach "
            'without it, or use task="regression".'
        )
    module = open_backbone(backbone, keep_classifier)
    kind = next((kind for _, kind in adapters() if kind.accepts(module)), None)
    if kind is None:
        raise ValueError(f"No installed adapter accepts a {type(module).__name__}.")
    adapter = kind(
        module,
        task=task,
        keep_classifier=keep_classifier,
        processor=processor,
        layer=layer,
        pooling=pooling,
    )
    if keep_classifier and (own := adapter.own_task()) not in (None, task):
        adapter.release()
        raise ValueError(
            f"This backbone's classifier is for task={own!r}, not {task!r}; pass that."
        )
    return NatPNModel(adapter, task, config)


def open_backbone(backbone: Any, keep_classifier: bool) -> nn.Module:
    if isinstance(backbone, NatPNModel):
        raise ValueError("This model already has a head. For a second one, attach model.backbone.")
    if isinstance(backbone, nn.Module):
        # Hooks added to a module that is already compiled never fire, so use the original.
        original: nn.Module = getattr(backbone, "_orig_mod", backbone)
        return original
    if not isinstance(backbone, str | os.PathLike):
        raise ValueError(
            f"The backbone is a {type(backbone).__name__}; pass an nn.Module, a Hub name or a folder."
        )
    name = os.fspath(backbone)
    for _, kind in adapters():
        if (module := kind.open(name, keep_classifier)) is not None:
            return module
    raise ValueError(f"{name!r} is not a timm or Hugging Face model. Check the name or the folder.")


def pipeline(model: NatPNModel) -> Any:
    """Makes a `transformers` pipeline that reports uncertainty too.

    Args:
        model: A fitted model, from `attach` or `load`.

    >>> list(natpn.pipeline(model)([[3, 3, 3, 3]])[0])
    ['label', 'score', 'familiarity', 'decision']
    """
    return metadata.entry_points(group=INTEGRATIONS)["pipeline"].load()(model)
