"""The protocol between the core and a kind of backbone, and the search for adapters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from natpn_head.basics.notices import warn
from natpn_head.data.placements import Placement
from natpn_head.data.rows import Reading, join_padded

ENTRY_POINTS = "natpn_head.adapters"


@dataclass(frozen=True)
class Encoded:
    """One preprocessed input: the backbone's arguments, without a batch dimension.

    Args:
        tensors: Those arguments, by name.
        positions: For each word or given token, the index of its token, or −1 for padding.
        truncated: Whether the end of the input was cut off.
        notes: What the head's layout remembers of the raw input. An adapter leaves it alone.

    >>> natpn.Encoded({"input": torch.zeros(5, 2)}).size
    10
    """

    tensors: dict[str, Tensor]
    positions: Tensor | None = None
    truncated: bool = False
    notes: Any = None

    @property
    def size(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    def positions_for(self, logits: Tensor | None) -> Tensor | None:
        """The `positions` to read, given a kept classifier's (tokens, classes) logits for this row."""
        return self.positions


class Adapter(nn.Module, ABC):
    """Preprocesses inputs, runs a backbone and reads its latent. docs/code.md has an example.

    A subclass must define `accepts`, `encode` and `read`. Whatever it learns about the backbone
    belongs in `plan`, which is JSON and is saved with the head.

    Args:
        backbone, task, keep_classifier, processor, layer, pooling: As given to `attach`.

    >>> class Plain(natpn.Adapter):
    ...     accepts = classmethod(lambda cls, backbone: isinstance(backbone, torch.nn.Sequential))
    ...     def encode(self, items, per_position):
    ...         return [natpn.Encoded({"input": torch.as_tensor(item)}) for item in items]
    ...     def read(self, batch, per_position, statistics):
    ...         return natpn.Reading(latent=self.backbone(batch["input"]))
    >>> Plain.accepts(backbone)
    True
    """

    # The highest among those that accept a backbone gets it.
    priority: ClassVar[int] = 10
    # How many inputs to encode together, so that batches can be formed of similar lengths.
    lookahead = 1
    # A task that it serves in place of all other adapters. It then serves no other.
    _only_task: ClassVar[str | None] = None
    # A CPU pays in full for each padded token, and for another pass about as much as for this many.
    _cpu_padding = 48.0

    processor: Any

    def __init__(
        self,
        backbone: nn.Module,
        *,
        task: str = "classification",
        keep_classifier: bool = False,
        processor: Any = None,
        layer: str | None = None,
        pooling: str | None = None,
    ) -> None:
        super().__init__()
        self.backbone, self.keep_classifier = backbone, keep_classifier
        self.task, self.layer, self.pooling = task, layer, pooling
        self.__dict__["processor"] = processor  # not a submodule, even if it is a module
        self.plan: dict[str, Any] = {}

    @classmethod
    @abstractmethod
    def accepts(cls, backbone: nn.Module) -> bool:
        """Whether this adapter can read such a module."""

    @abstractmethod
    def encode(self, items: Sequence[Any], per_position: bool) -> list[Encoded]:
        """Preprocesses raw inputs. It may run in a background thread."""

    @abstractmethod
    def read(self, batch: Mapping[str, Any], per_position: bool, statistics: bool) -> Reading:
        """Runs the backbone once. `statistics` asks for those of the shift signal as well."""

    @classmethod
    def open(cls, name: str, keep_classifier: bool, **options: Any) -> nn.Module | None:
        """The backbone that a Hub name or a folder holds, or None if it is not of this kind.

        `options` are those of `revision`, `subfolder`, `token` and `dtype` that the user gave.
        """
        return None

    def configure(self, **options: Any) -> None:
        """Called by `attach` with the options for texts that the user gave, and the Hub's if the
        backbone came as a module. What must be saved goes into `plan`."""
        if unused := [name for name in options if name != "token"]:
            raise ValueError(
                f"{unused[0]}= does not apply to a {type(self.backbone).__name__}; leave it out."
            )

    def prepare(self, example: Encoded, per_position: bool) -> None:
        """Called with one input before others are read: the time to probe the backbone."""

    def name_arguments(self, positional: Sequence[Any]) -> dict[str, Any]:
        """Positional arguments of the backbone, under the names that `read` expects."""
        return {f"input_{i}" if i else "input": value for i, value in enumerate(positional)}

    def is_one_input(self, shape: Sequence[int]) -> bool:
        """Whether an array of this shape is a single input rather than a batch."""
        return len(shape) == 1

    def count_positions(self, item: Any) -> int | None:
        """How many labels an input needs per position, if that shows without the backbone."""
        return None

    def batch_key(self, row: Encoded) -> Any:
        """Rows may share a batch if their keys are equal."""
        return [(name, tensor.shape) for name, tensor in row.tensors.items()]

    def collate(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        return {
            name: join_padded([r.tensors[name][None] for r in rows]) for name in rows[0].tensors
        }

    def place(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Moves a batch to the backbone's device, with real numbers in its dtype."""
        device, dtype = self.placement()
        return {
            name: tensor.to(device, dtype if tensor.is_floating_point() else None)
            for name, tensor in batch.items()
        }

    def placement(self) -> tuple[torch.device, torch.dtype]:
        first = next((p for p in self.backbone.parameters() if p.is_floating_point()), None)
        return (
            (torch.device("cpu"), torch.float32) if first is None else (first.device, first.dtype)
        )

    def display(self, item: Any) -> Any:
        """A text or a PIL image that shows an input in a report; None if it has neither."""
        return item if isinstance(item, str) else None

    def takes_images(self) -> bool:
        return False

    def placement_of(self, item: Any, per_position: bool) -> Placement | None:
        """A picture's own size, and where `encode` puts it. Without it, maps stay on their grid."""
        return None

    def shifts_matter(self) -> bool:
        """Whether unusual statistics are a reason to refuse an input, as a camera's fault is."""
        return True

    def output_names(self) -> list[Any]:
        """What a kept classifier's outputs are called; empty to number them."""
        return []

    def own_task(self) -> str | None:
        """The task that the backbone's classifier was trained for, if it says."""
        return None

    def predicts_per_position(self) -> bool:
        """Whether the backbone's classifier labels tokens or pixels."""
        return False

    def weights(self) -> dict[str, Tensor]:
        """The tensors that the latent depends on."""
        return dict(self.backbone.state_dict())

    def blocks(self) -> list[nn.Module]:
        """The backbone's repeated blocks, first to last."""
        return [m for m in self.backbone.children() if next(m.parameters(), None) is not None]

    def enable_checkpointing(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("This backbone has no activation checkpointing; switch it off.")

    def made_up_inputs(self) -> list[Any]:
        """A few inputs to trace an export with; none if the adapter cannot know their form."""
        return []

    def free_dimensions(self, name: str, tensor: Tensor) -> list[int]:
        """The dimensions of a batched argument, beside the first, that vary between calls."""
        return []

    def preprocessing(self) -> dict[str, Any]:
        """JSON that tells a server without torch how to prepare inputs."""
        return {}

    def source(self) -> dict[str, Any] | None:
        """JSON from which `rebuild` makes this backbone, with its `name` and `revision` if any."""
        return None

    @classmethod
    def rebuild(cls, source: Mapping[str, Any], download: bool, **options: Any) -> nn.Module:
        """Makes the backbone that `source` describes. `options` has the `token`, if the user gave one."""
        raise ValueError("Its code is not saved with the head.")

    def is_twin(self, rebuilt: nn.Module) -> bool:
        """Whether a rebuilt backbone, given the same weights, would compute the same."""

        def outline(module: nn.Module) -> tuple[object, ...]:
            shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
            return shapes, {
                name: type_before_parametrizations(inner) for name, inner in module.named_modules()
            }

        return outline(rebuilt) == outline(self.backbone)

    def follow_plan(self) -> None:
        """Sets the adapter up from `plan`. It is called once a saved one is in place."""

    def save_processor(self, folder: Path) -> bool:
        """Writes the preprocessing's files, and says whether `load_processor` can restore it."""
        return self.processor is None

    @classmethod
    def load_processor(cls, folder: Path) -> Any:
        return None

    def save_parts(self, folder: Path) -> bool:
        """Writes any modules that it runs beside the backbone, and says whether there are some."""
        return False

    def load_parts(self, folder: Path | None) -> None:
        """Called once a saved `plan` is in place, with what `save_parts` wrote."""

    def release(self) -> None:
        """Undoes whatever the adapter did to the backbone."""


def adapters() -> Iterator[tuple[str, type[Adapter]]]:
    """The installed adapters and their names, by falling priority."""
    found = {}
    for point in metadata.entry_points(group=ENTRY_POINTS):
        try:
            found[point.name] = point.load()
        except ImportError as error:
            warn(f"The adapter {point.name!r} cannot be imported and is left out: {error}")
    if not found:
        raise RuntimeError(
            "No adapter is registered. Install natpn-head with pip to register them."
        )
    yield from sorted(found.items(), key=lambda pair: -pair[1].priority)


def adapters_for(task: str) -> list[type[Adapter]]:
    """The adapters that may serve a task, by falling priority."""
    kinds = [kind for _, kind in adapters()]
    return [x for x in kinds if x._only_task == task] or [x for x in kinds if not x._only_task]
