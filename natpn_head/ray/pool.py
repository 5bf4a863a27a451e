"""Hands data in chunks to Ray's actors, each with its own copy of a model."""

from numbers import Integral
from typing import Any

from natpn_head.backends import BackendError
from natpn_head.basics.copies import on_cpu
from natpn_head.basics.notices import require
from natpn_head.encoding.encoder import Backbone, Encoder
from natpn_head.model import NatPNModel

# What a worker takes at a time, and does again if it dies: enough texts to sort by length, a few
# batches of pictures or sounds, or many features.
TEXT_ROWS, MEDIA_ROWS, FEATURE_ROWS = 1024, 256, 8192
# About what a worker takes beside its model.
LIBRARY_BYTES = 3 * 2**29


def chunk_rows(encoder: Encoder) -> int:
    if not isinstance(encoder, Backbone):
        return FEATURE_ROWS
    return TEXT_ROWS if encoder.adapter.lookahead > 1 else MEDIA_ROWS


def check_workers(workers: Any) -> None:
    if workers is not None and (not isinstance(workers, Integral) or int(workers) < 1):
        raise ValueError(f"workers={workers!r} is not valid; use 1 or more, or leave it out.")


def check_own_backend(model: Any, backend: str | None) -> None:
    if backend not in (None, own := getattr(model, "backend", "torch")):
        raise ValueError(
            f"backend= is for a name or a folder, and this model runs on {own!r}. Give it to "
            "attach or load."
        )


def in_workers(
    data: Any,
    worker: type,
    model: Any,
    arguments: tuple[Any, ...],
    rows: int,
    workers: int | None,
    options: dict[str, Any],
) -> Any:
    """Maps Arrow tables of `rows` rows through instances of `worker(model, *arguments)`."""
    ray = require("ray", "ray")
    device = "cuda" if options.get("num_gpus") else "cpu"
    backends = {x.backend for x in model.modules() if isinstance(x, NatPNModel)} - {"torch"}
    if backends and device != "cpu":
        raise BackendError(
            f"backend={min(backends)!r} runs only on a CPU. Leave num_gpus out, or use "
            'backend="torch".'
        )
    # A pool that had to take every core would wait for ever for the tasks that read and write.
    room = int((ray.cluster_resources().get("CPU", 0) - 1) // (options.get("num_cpus") or 1))
    size = {"max_size": workers, "initial_size": max(min(workers or 1, room), 1)}
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    # Stating a need of their own also keeps Ray from fusing the workers with the steps before.
    options = {"memory": LIBRARY_BYTES + weights} | options
    # Ray's blocks are sized in bytes, so one of them could hold a day's work for a backbone.
    return data.repartition(target_num_rows_per_block=rows).map_batches(
        worker,
        fn_constructor_args=(Parcel(model, device), *arguments),
        compute=ray.data.ActorPoolStrategy(min_size=1, **size),
        batch_size=None,
        batch_format="pyarrow",
        **options,
    )


class Parcel:
    """A model in Ray's object store, so that workers need neither its folder nor the Hub."""

    def __init__(self, model: Any, device: str) -> None:
        # A tensor is received on the device that it was sent from, which a worker may lack.
        self._reference, self._device = require("ray", "ray").put(on_cpu(model)), device

    def open(self) -> Any:
        return require("ray", "ray").get(self._reference).to(self._device)
