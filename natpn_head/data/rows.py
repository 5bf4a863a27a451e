"""Bundles of tensors that share their first dimension."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from natpn_head.data.ids import packed

STATISTICS = {
    "input": "input_statistics",
    "early layer": "early_statistics",
    "detail": "detail_statistics",
    "tone": "tone_statistics",
    "grain": "grain_statistics",
}


@dataclass(frozen=True, kw_only=True)
class Rows:
    """A bundle of tensors that share their first dimension. A field may be None."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(x) for name, x in self.tensors().items()})

    def take(self, index: Any) -> Self:
        return self.map(lambda tensor: tensor[index])

    def sorted_by(self, values: Tensor) -> Self:
        """The rows by rising value. Equal ones keep their order, and sorted ones are not copied."""
        is_sorted = len(values) < 2 or not (values.diff() < 0).any()
        return self if is_sorted else self.take(values.argsort(stable=True))

    def __len__(self) -> int:
        return len(next(iter(self.tensors().values())))

    @classmethod
    def of(cls, tensors: Mapping[str, Any]) -> Self:
        return cls(**tensors)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Joins bundles one after the other, keeping the fields that all of them have."""
        if len(parts) == 1 and type(parts[0]) is cls:
            return parts[0]
        columns = [part.tensors() for part in parts]
        shared = [name for name in columns[0] if all(name in other for other in columns)]
        return cls.of({name: join_padded([part[name] for part in columns]) for name in shared})


def join_padded(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, with zeros where later dimensions differ."""
    shapes = {tensor.shape[1:] for tensor in tensors}
    if len(shapes) == 1:
        return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]
    largest = [max(sizes) for sizes in zip(*shapes, strict=True)]
    joined = tensors[0].new_zeros(sum(map(len, tensors)), *largest)
    start = 0
    for tensor in tensors:
        joined[start : start + len(tensor), *map(slice, tensor.shape[1:])] = tensor
        start += len(tensor)
    return joined


def statistics_of(rows: Rows) -> dict[str, Tensor]:
    """The shift signal's statistics that these rows have, under the names that users see."""
    return {
        name: x for name, field in STATISTICS.items() if (x := getattr(rows, field)) is not None
    }


def at_most(rows: int, most: int) -> Tensor:
    """Indices of all rows, or of a fixed random subset, in order."""
    if rows <= most:
        return torch.arange(rows)
    return torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:most].sort().values


@dataclass(frozen=True, kw_only=True)
class Reading(Rows):
    """What an adapter reads from one pass of the backbone.

    Args:
        latent: (B, D), or (B, *grid, D) per token or pixel.
        logits: A kept classifier's.
        mask: (B, *grid), true at the real positions.
        input_statistics, early_statistics, detail_statistics: Each (B, S), for the shift signal.
        tone_statistics, grain_statistics: Two more of them, which only pictures have.
        layers: (B, L, W), the pooled outputs of earlier blocks, shallow to deep, padded with zeros.
        patches: (B, h, w, P), what each part of a picture looks like; for task="anomaly" only.
        answers, answer_layers, own_scores: For task="answers" only. The answers as bytes, and for
            each and then its K parts, (B, 1 + K, V, W) pooled layers and (B, 1 + K, S) numbers.

    >>> len(natpn.Reading(latent=torch.zeros(5, 8)))
    5
    """

    latent: Tensor
    logits: Tensor | None = None
    mask: Tensor | None = None
    input_statistics: Tensor | None = None
    early_statistics: Tensor | None = None
    layers: Tensor | None = None
    detail_statistics: Tensor | None = None
    patches: Tensor | None = None
    answers: Tensor | None = None
    answer_layers: Tensor | None = None
    own_scores: Tensor | None = None
    tone_statistics: Tensor | None = None
    grain_statistics: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Patches(Rows):
    """Parts of good pictures on the CPU, each with the hash of its picture."""

    vectors: Tensor
    keys: Tensor


@dataclass(frozen=True, kw_only=True)
class Parts(Rows):
    """Judged entities, words or boxes on the CPU, each with the hash of its input."""

    answer_layers: Tensor
    own_scores: Tensor
    targets: Tensor
    keys: Tensor


@dataclass(frozen=True, kw_only=True)
class Strays(Reading):
    """Examples of what must be refused, with the hashes of their inputs."""

    keys: Tensor


@dataclass(frozen=True, kw_only=True)
class StrayNames(Rows):
    """The ids and groups under which `forget` finds strays. One stray's hash may have several."""

    keys: Tensor
    ids: Tensor
    groups: Tensor


@dataclass(frozen=True, kw_only=True)
class ClassNames(Rows):
    """The latents of names or descriptions on the CPU, each with its class.

    `scales` turn a two-tower model's cosines into its own logits. They are None where the names
    went through the same backbone as the inputs.
    """

    latent: Tensor
    targets: Tensor
    scales: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Unlabelled(Rows):
    """The latents of inputs that came without labels, with their hashes, groups and ids."""

    latent: Tensor
    keys: Tensor
    groups: Tensor
    ids: Tensor


@dataclass(frozen=True, kw_only=True)
class Items(Reading):
    """A reading with one row per item: per whole input, word or cell of a grid.

    `owners` (N,) numbers each item's input. `locations` (N, axes) says where in that input it is,
    and is None for whole inputs. Both stay on the CPU.
    """

    owners: Tensor
    locations: Tensor | None = None

    def reading(self) -> Reading:
        """What the network reads of the items, without their owners and locations."""
        return Reading.of({x.name: getattr(self, x.name) for x in fields(Reading)})


@dataclass(frozen=True, kw_only=True)
class Table(Items):
    """The training items, on the CPU. A negative location was not recorded."""

    # The label, or where `labelled` is False, the kept classifier's own prediction.
    targets: Tensor
    labelled: Tensor
    # Whether the backbone was trained on the row, which then cannot stand in for a new input.
    was_trained_on: Tensor
    # Hashes of the input and of its group. Rows that share either stay in one fold.
    keys: Tensor
    groups: Tensor
    # (N, bytes), as `ids.packed` gives them. Format 1 had none.
    ids: Tensor | None = None

    @classmethod
    def empty(cls, width: int) -> Self:
        """No rows, of classes and of latents this wide."""
        numbers = dict.fromkeys(("owners", "targets", "keys", "groups"), torch.zeros(0).long())
        marks = dict.fromkeys(("labelled", "was_trained_on"), torch.zeros(0).bool())
        return cls.of({"latent": torch.zeros(0, width, dtype=torch.float32)} | numbers | marks)

    def next_owner(self) -> int:
        """A number above those of all these rows' inputs."""
        return int(self.owners.max()) + 1 if len(self) else 0

    def row_ids(self) -> Tensor:
        """The id of each row's input; by default its number."""
        return packed(self.owners.tolist()) if self.ids is None else self.ids


@dataclass(frozen=True, kw_only=True)
class Inputs(Rows):
    """What is known of each input as a whole, on the CPU."""

    # The input's place among all that were given, and its hash.
    indices: Tensor
    keys: Tensor | None = None
    # Whether it was cut at the backbone's limit.
    truncated: Tensor
    # (N, axes): how many locations it has along each axis, with any padding that it came with.
    extents: Tensor | None = None
    # Where a picture lies on its grid; see placements.py.
    placements: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Outputs(Rows):
    """What a head computes, before any threshold."""

    estimate: Tensor
    log_evidence: Tensor
    value: Tensor
    # The shift signal's score. Higher is more usual.
    shift: Tensor | None = None
    # (N, h, w): how unusual each patch of a picture is.
    patch_map: Tensor | None = None
    # A model's own answers, as in `Reading`; and (N, K, ...) for their parts, where the mask is true.
    answers: Tensor | None = None
    part_estimate: Tensor | None = None
    part_mask: Tensor | None = None

    def outputs(self) -> dict[str, Tensor]:
        """These tensors, without those that a subclass adds."""
        return {name: x for name, x in self.tensors().items() if name in Outputs.__annotations__}


@dataclass(frozen=True, kw_only=True)
class Scores(Outputs):
    """A head's outputs with one row per item, which `owners` and `locations` place as in `Items`.

    The other fields are there only for the verbs that ask for them. `keys` and `groups` are those
    of the item's input.
    """

    owners: Tensor
    locations: Tensor | None = None
    targets: Tensor | None = None
    labelled: Tensor | None = None
    # (N, K): 1 for a right part of an answer, −1 for a wrong one, and 0 where that is not known.
    part_targets: Tensor | None = None
    # (N, 1 + K): the log odds that the model itself gives an answer, and each of its parts.
    own_log_odds: Tensor | None = None
    keys: Tensor | None = None
    groups: Tensor | None = None
    latent: Tensor | None = None
    logits: Tensor | None = None
    layers: Tensor | None = None
    sketch: Tensor | None = None
    input_statistics: Tensor | None = None
    early_statistics: Tensor | None = None
    detail_statistics: Tensor | None = None
    tone_statistics: Tensor | None = None
    grain_statistics: Tensor | None = None

    def reading(self) -> Reading:
        """What the network read of these items, where that was kept."""
        assert self.latent is not None
        return Reading(latent=self.latent, logits=self.logits, layers=self.layers)

    def with_labels(self) -> tuple["Scores", Tensor]:
        """The labelled items, and their targets."""
        if self.labelled is None or self.targets is None:
            return self.take(slice(0)), self.value[:0]
        return self.take(self.labelled), self.targets[self.labelled]

    def parts(self) -> "Scores":
        """A row for each part of these answers. It has its input's evidence, and its input's group."""
        assert self.part_mask is not None
        assert self.part_estimate is not None
        mask = self.part_mask
        names = ("log_evidence", "value", "owners", "keys", "groups")
        shared = {name: x for name, x in self.tensors().items() if name in names}
        own = {name: x[mask.nonzero()[:, 0]] for name, x in shared.items()}
        if self.part_targets is not None:
            own |= {
                "targets": self.part_targets[mask] > 0,
                "labelled": self.part_targets[mask] != 0,
            }
        if self.own_log_odds is not None:
            own["own_log_odds"] = self.own_log_odds[:, 1:][mask][:, None]
        return Scores(estimate=self.part_estimate[mask], **own)

    def clusters(self) -> Tensor:
        """Equal for items that are not independent: those of one group, or else of one input."""
        return self.owners if self.groups is None else self.groups


@dataclass(frozen=True, kw_only=True)
class Arranged(Outputs):
    """A head's outputs with one row per input. Items lie along further axes, where `mask` is true."""

    truncated: Tensor
    mask: Tensor | None = None
    placements: Tensor | None = None
    # Where the rows are themselves items: the input that owns each, and its location there.
    owners: Tensor | None = None
    locations: Tensor | None = None


class Batch(NamedTuple):
    """Some inputs, their labels as given, and their items, whose `owners` index `inputs`."""

    inputs: Inputs
    labels: list[Any]
    items: Items

    def item_keys(self) -> Tensor:
        """The hash of each item's input."""
        assert self.inputs.keys is not None
        return self.inputs.keys[self.items.owners]


class Scored(NamedTuple):
    """Inputs in their given order, and the scores of their items, whose `owners` index `inputs`."""

    inputs: Inputs
    items: Scores

    def followed_by(self, later: "Scored") -> "Scored":
        """Both, as if their inputs had been given one after the other."""
        items = replace(later.items, owners=later.items.owners + len(self.inputs))
        return Scored(Inputs.join([self.inputs, later.inputs]), Scores.join([self.items, items]))


def item_keys(keys: Tensor, locations: Tensor | None) -> Tensor:
    """A hash for each item, from its input's hash and its location."""
    for axis in () if locations is None else locations.T:
        keys = keys * 1_000_003 + axis
    return keys


def at_most_per_owner(owners: Tensor, most: int) -> Tensor:
    """Indices of up to `most` items of each input, whose items must lie side by side."""
    counts = owners.unique_consecutive(return_counts=True)[1].tolist()
    rows = torch.arange(len(owners))
    if max(counts, default=0) <= most:
        return rows
    return torch.cat([own[at_most(len(own), most)] for own in rows.split(counts)])
