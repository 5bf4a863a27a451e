"""The commands that start a server or work on its folder, and their flags."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from natpn_head.cli.app import OPENING, TABLE, Data, Head
from natpn_head.cli.flags import Flags, with_flags
from natpn_head.serving.options import MEGABYTE, Options, Review

TOKEN = "NATPN_SERVE_TOKEN"

# A file is a fixed set of inputs, so a larger share of it must be sampled to give a guarantee.
FILE_SAMPLE = 0.2

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")]
Host = Annotated[
    str, typer.Option(help="The address to listen on; 0.0.0.0 lets other machines in.")
]
Token = Annotated[
    str | None, typer.Option(help=f"A bearer token that requests must carry. [env: {TOKEN}]")
]
Training = Annotated[
    Path | None,
    typer.Option(metavar="DATA", help="The training data, to show its inputs on the page."),
]
Sample = Annotated[
    float, typer.Option(min=0, max=1, metavar="SHARE", help="Of all inputs, for the guarantees.")
]


def _serving() -> Any:
    from natpn_head.cli import serving

    return serving


@with_flags(*TABLE, *OPENING)
def serve(
    flags: Flags,
    head: Head,
    port: Port = 8000,
    host: Host = "127.0.0.1",
    token: Token = None,
    max_body: Annotated[
        int, typer.Option(min=1, metavar="MB", help="The largest request.")
    ] = Options.max_body // MEGABYTE,
    max_queue: Annotated[
        int, typer.Option(min=1, help="The most inputs that may wait.")
    ] = Options.max_queue,
    drift_window: Annotated[
        int, typer.Option(min=0, help="How many recent inputs to keep for drift; 0 keeps none.")
    ] = Options.drift_window,
    keep_alive: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="How long an idle connection stays open.")
    ] = Options.keep_alive_seconds,
    stop_timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="The longest wait after SIGTERM.")
    ] = Options.stop_seconds,
    review: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Log inputs there, and serve the page /review."),
    ] = None,
    review_sample: Sample = Review.sample,
    review_rows: Annotated[int, typer.Option(min=1, help="The most inputs to log.")] = Review.rows,
    review_mb: Annotated[
        int, typer.Option(min=1, help="The log's largest size.")
    ] = Review.megabytes,
    review_days: Annotated[
        float, typer.Option(min=0, help="How long an input is kept.")
    ] = Review.days,
    training: Training = None,
) -> None:
    """Answer POST /predict over HTTP."""
    token = os.environ.get(TOKEN) if token is None else token
    limits = (flags.batch_size, max_body * MEGABYTE, max_queue, drift_window)
    options = Options(token, *limits, keep_alive_seconds=keep_alive, stop_seconds=stop_timeout)
    own = review and Review(review, review_sample, review_rows, review_mb, review_days, training)
    if training and not review:
        raise ValueError(
            "--training is for the page of --review DIR. Give that too, or leave it out."
        )
    _serving().serve(head, flags, host, port, options, own)


@with_flags(*TABLE, "id_column", *OPENING)
def review(
    flags: Flags,
    head: Head,
    data: Data,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The .xlsx, .csv, .tsv or .jsonl to write.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="The most rows to write.")] = 200,
    serve: Annotated[
        bool, typer.Option("--serve", help="Open the review page on them instead.")
    ] = False,
    review: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the page keeps labels. [default: HEAD-review]"),
    ] = None,
    review_sample: Sample = FILE_SAMPLE,
    training: Training = None,
    port: Port = 8000,
    host: Host = "127.0.0.1",
    token: Token = None,
) -> None:
    """Write the rows of traffic that are worth labelling, for update to take back."""
    if serve == (out is not None):
        raise ValueError("Give --out FILE to write a table, or --serve to open the page.")
    if out is not None:
        from natpn_head.cli.review import review as write_table

        write_table(head, data, flags, out, rows)
        return
    folder = review or Path(f"{Path(head).expanduser().resolve()}-review")
    options = Options(os.environ.get(TOKEN) if token is None else token, flags.batch_size)
    own = Review(folder, review_sample, training=training, data=data)
    _serving().serve(head, flags, host, port, options, own)


def versions(
    head: Head,
    review: Annotated[Path, typer.Option(metavar="DIR", help="The folder that serve was given.")],
    use: Annotated[
        str | None, typer.Option(metavar="VERSION", help='Go back to this one, or to "previous".')
    ] = None,
) -> None:
    """List the versions of a head under review, or go back to one."""
    _serving().versions(head, review, use)


@with_flags(*OPENING)
def forget(
    flags: Flags,
    head: Head,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Of rows or answers.")
    ] = None,
    group: Annotated[list[str] | None, typer.Option(help="A group, such as a user.")] = None,
    review: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also clear this log and its versions.")
    ] = None,
) -> None:
    """Remove rows from a head, in place."""
    _serving().forget(head, ids or [], group or [], review, flags)
