"""The manifest of the present format. Changing a name or a type here needs a migration.

A fitted part is a record: `{"part": its name, ...its constructor's arguments}`, in which a tensor
is `{"tensor": its name in the weights file}`.
"""

from collections.abc import Mapping
from typing import Any, Literal, get_type_hints

import msgspec
from msgspec import Struct
from torch import Tensor, nn

from natpn_head.basics.part import PARTS, Part
from natpn_head.labels import Label

FORMAT_VERSION = 3

Record = dict[str, Any]


class Labels(Struct):
    classes: list[Label]
    shape: list[int]
    shape_is_known: bool
    own_names: list[Label] | None
    names: list[str] | None = None
    order: list[Label] | None = None


class State(Struct):
    labels: Labels
    layout: str
    columns: list[str] | None
    network: Record
    shift: Record | None
    calibration: Record
    sketching: Record
    cascade: Record | None = None


class Memory(Struct):
    """The remembered rows. Only `file` is set if that file was missing when the head was loaded."""

    file: str
    classes: int | None = None
    unit: bool | None = None
    # The tensor with the keys of the inputs that the backbone was trained on.
    trained: Literal["trained", "seen"] | None = None
    # The id of the next row that is given none. Without it, the rows' numbers go on.
    next_id: int | None = None


class Backbone(Struct, rename={"class_name": "class"}):
    adapter: str
    class_name: str
    name: str | None
    revision: str | None
    fingerprint: str
    fingerprint_file: str
    source: dict[str, Any] | None
    dtype: str
    tuned: bool
    weights: str | None
    processor: str | None
    options: dict[str, Any]
    plan: dict[str, Any]
    # The folder with modules that the adapter runs beside the backbone.
    parts: str | None = None


class Head(Struct, tag_field="kind", tag="head"):
    task: str
    config: dict[str, Any]
    stale: bool
    head: State
    weights: str
    memory: Memory


class Model(Head, tag="model"):
    backbone: Backbone
    backend: str = "torch"


class Ensemble(Struct, tag_field="kind", tag="ensemble"):
    task: str
    members: list[Head | Model]
    calibration: Record
    weights: str


Saved = Head | Model | Ensemble


def to_record(value: Any, place: str, tensors: dict[str, Tensor]) -> Any:
    """A part, tensor or list as JSON. Its tensors are added to `tensors`, named by their `place`."""
    if isinstance(value, Tensor):
        tensors[place] = value
        return {"tensor": place}
    if isinstance(value, Part):
        fields = value.arguments() | dict(value.named_buffers(recurse=False))
        records = {name: to_record(x, f"{place}.{name}", tensors) for name, x in fields.items()}
        return {"part": vars(type(value))["name"], **records}
    if isinstance(value, list | tuple | nn.ModuleList):
        return [to_record(item, f"{place}.{index}", tensors) for index, item in enumerate(value)]
    return value


def from_record(record: Any, tensors: Mapping[str, Tensor], expected: Any = Any) -> Any:
    """The reverse of `to_record`. Plain values are checked against the `expected` type."""
    if isinstance(record, list) and all(isinstance(item, dict) for item in record):
        return [from_record(item, tensors) for item in record]
    if not isinstance(record, dict):
        return msgspec.convert(record, expected)
    if "part" not in record:
        return tensors[record["tensor"]].clone()
    kind = PARTS[record["part"]]
    types = get_type_hints(kind.__init__)
    fields = {
        n: from_record(x, tensors, types.get(n, Any)) for n, x in record.items() if n != "part"
    }
    part = kind(**{name: fields.pop(name) for name in types if name in fields})
    for name, buffer in part.named_buffers(recurse=False):
        if name not in types:  # one that the constructor makes, and a fit then sets
            setattr(part, name, fields[name].reshape_as(buffer))
    return part
