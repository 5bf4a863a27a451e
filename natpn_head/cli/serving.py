"""Starts a server, with or without the review page; and the commands on its folder."""

from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

import natpn_head as natpn
from natpn_head.basics.notices import listed, require, warn
from natpn_head.basics.picture_files import is_encoded_image
from natpn_head.basics.text_table import format_table
from natpn_head.basics.threads import in_own_thread
from natpn_head.cli.commands import check_paths, data_for, own_folder, say
from natpn_head.cli.flags import Flags
from natpn_head.cli.review import usable
from natpn_head.desk.desk import Desk
from natpn_head.desk.forgetting import forget_everywhere
from natpn_head.desk.log import FILE, Caps, Log, hash_of
from natpn_head.desk.versions import Versions
from natpn_head.loading import folder_of, opened_version
from natpn_head.serving.options import MEGABYTE, Options, Review
from natpn_head.verbs.audit import positions_of_rows


def serve(
    head: str, flags: Flags, host: str, port: int, options: Options, review: Review | None
) -> None:
    for module in ("fastapi", "prometheus_client", "uvicorn"):
        require(module, "serve")
    from natpn_head.serving import server
    from natpn_head.serving.service import Service

    with server.reserve(host, port) as listener:  # before the slow work
        if review is None:
            with server.without_workers():
                model, version = opened_version(folder_of(head), _loader(flags))
            server.run(Service(model, options, version), listener, {})
            return
        if server.is_exposed(listener.getsockname()[0], options):
            raise ValueError(
                f"--review on {host} would let anyone read the inputs and change the head. Set "
                "--token, or leave out --host."
            )
        for path in filter(None, (review.training, review.data)):
            check_paths(path, None)
        caps = Caps(review.rows, review.megabytes * MEGABYTE, review.days)
        with server.without_workers():
            desk = Desk(
                own_folder(head),
                review.folder,
                _loader(flags),
                caps,
                review.sample,
                flags.batch_size,
            )
        service = Service(desk.live.model, options, desk.live.version.name, desk)
        if review.data is not None:
            items = in_own_thread(_take_file, desk, review.data, flags).result()
            service.recent.add(items, [None] * len(items))
        server.run(service, listener, _training_inputs(desk.live.model, review.training, flags))


def versions(head: str, folder: Path, wanted: str | None) -> None:
    """Lists the kept versions, after making the `wanted` one live."""
    with closing(_log_in(folder)) as log:
        kept = Versions(own_folder(head), folder, log)
        live = kept.live()
        if wanted is not None:
            kept.make_live(live := kept.find(wanted))
        rows = [
            [
                x.name,
                f"{datetime.fromtimestamp(x.time):%Y-%m-%d %H:%M}",
                x.note,
                "live" * (x == live),
            ]
            for x in kept.all()
        ]
    print(format_table(["version", "made", "note", ""], rows))


def forget(head: str, ids: list[str], groups: list[str], folder: Path | None, flags: Flags) -> None:
    if not ids and not groups:
        raise ValueError("Give the ids to forget, or --group.")
    if folder is None:
        model = _loader(flags)(own_folder(head))
        model.forget(ids, groups).save_pretrained(head)
        say(f"Forgot them in {head}. If it is under review, run this again with --review DIR.")
        return
    with closing(_log_in(folder)) as log:
        kept = Versions(own_folder(head), folder, log)
        inputs, changed = forget_everywhere(log, kept, _loader(flags), ids, groups)
    if not inputs and not changed:
        raise ValueError(f"Neither the log nor any version has {listed([*ids, *groups])}.")
    say(f"Removed {inputs:,} input(s) from the log, and changed {changed:,} version(s).")


def _loader(flags: Flags) -> Callable[[Path], Any]:
    return lambda folder: natpn.load(folder, flags.backbone, backend=flags.backend).to(flags.device)


def _log_in(folder: Path) -> Log:
    if not (folder / FILE).is_file():
        raise FileNotFoundError(f"{folder} holds no log. Give the folder that --review named.")
    return Log(folder)


def _take_file(desk: Desk, path: Path, flags: Flags) -> list[Any]:
    """Logs those of a file's inputs that the log lacks, and gives all of them."""
    model = desk.live.model
    items = list(map(_as_logged, usable(data_for(model, path, flags))[1]))
    desk.intake.take_file(
        items, lambda some: model.predict(some, batch_size=flags.batch_size).to_records()
    )
    desk.flush()
    if desk.log.count() < len(set(map(hash_of, items))):
        warn(f"The log's caps leave room for only {desk.log.count():,} of the inputs in {path}.")
    return items


def _training_inputs(model: Any, path: Path | None, flags: Flags) -> dict[str, Any]:
    """The inputs of the head's training rows, by their ids."""
    if path is None:
        return {}
    inputs = usable(data_for(model, path, flags, "train"))[1]
    if not (places := positions_of_rows(model._scorer(), inputs)):
        raise ValueError(f"{path} holds none of the rows that the head was fitted on.")
    return {str(row_id): inputs[place] for row_id, place in places.items()}


def _as_logged(item: Any) -> Any:
    """An input as a request would give it: a file's bytes in place of its path, and numbers as an array."""
    if is_encoded_image(item):
        item = item["bytes"] or Path(item["path"])
    if isinstance(item, list) and item and isinstance(item[0], int | float):
        return np.array(item)
    return item.read_bytes() if isinstance(item, Path) else item
