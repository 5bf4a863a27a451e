"""The commands and their flags."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from natpn_head.basics.choices import LONG_TEXTS, TASKS, check_choice
from natpn_head.cli.flags import Flags, check_shares, with_flags

app = typer.Typer(
    help="Give a pretrained model uncertainty, from a table of texts or a folder of images.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

DATA_HELP = (
    "A CSV, TSV, workbook, JSONL or Parquet file, gzipped or not; - for standard input; or a folder "
    "with one sub-folder of images per class, or for anomalies just with images."
)
Head = Annotated[str, typer.Argument(metavar="HEAD", help="A folder that `natpn fit` wrote.")]
Data = Annotated[Path, typer.Argument(metavar="DATA", help=DATA_HELP)]
OptionalData = Annotated[
    Path | None,
    typer.Argument(metavar="DATA", help=f"{DATA_HELP} With --names it may be left out."),
]
Task = Annotated[
    str,
    typer.Option(
        help="classification, multilabel, ordinal, regression, count, angle, direction, anomaly "
        "or answers."
    ),
]
Sheet = Annotated[
    Path, typer.Option(metavar="FILE", help="The .xlsx, .csv, .tsv or .jsonl to write.")
]
TABLE = ("text_column", "pair_column", "encoding", "decimal")
LABELLED = (*TABLE, "label_column", "group_column", "id_column")
NAMING = ("names", "label_names", "order")
RUNNING = ("batch_size", "device", "backend")
OPENING = (*RUNNING, "backbone")


def _commands() -> Any:
    from natpn_head.cli import commands

    return commands


def _fitting() -> Any:
    from natpn_head.cli import fitting

    return fitting


def _settings(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        example = """'{"max_new_tokens": 20}'"""
        raise ValueError(f"--generation is not JSON ({error}). Write it as {example}.") from error


@app.command()
@with_flags(*LABELLED, *NAMING, *RUNNING)
def fit(
    flags: Flags,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub name or a model's folder.")],
    out: Annotated[Path, typer.Option(metavar="HEAD", help="The folder to save the head in.")],
    data: OptionalData = None,
    task: Task = "classification",
    keep_classifier: Annotated[
        bool, typer.Option("--keep-classifier", help="Keep the model's own predictions.")
    ] = False,
    cache_dir: Annotated[Path | None, typer.Option(help="Lets a killed fit resume.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Words to put before every text.")] = None,
    max_length: Annotated[int | None, typer.Option(help="The most tokens in one pass.")] = None,
    long_texts: Annotated[
        str, typer.Option(help='"truncate", or "chunk" to read all of a text in windows.')
    ] = "truncate",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of MODEL.")] = None,
    generation: Annotated[
        str | None, typer.Option(metavar="JSON", help="For answers, the decoding settings.")
    ] = None,
    set_aside: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="Calibrate on this share of the rows. [default: 0.25 with any of the next three]",
        ),
    ] = None,
    false_alarm: Annotated[
        float | None, typer.Option(help="The most familiar inputs to flag. [default: 0.05]")
    ] = None,
    max_error: Annotated[float | None, typer.Option(help="The most errors among accepted.")] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An HTML page on the rows set aside.")
    ] = None,
    early_exit: Annotated[
        bool, typer.Option("--early-exit", help="Let sure and familiar inputs skip later blocks.")
    ] = False,
) -> None:
    """Fit a head on a model and save it."""
    check_choice("task", task, TASKS)
    check_choice("long_texts", long_texts, LONG_TEXTS)
    check_shares(set_aside=set_aside, false_alarm=false_alarm, max_error=max_error)
    options: dict[str, Any] = {
        "task": task,
        "keep_classifier": keep_classifier,
        "revision": revision,
        "early_exit": early_exit,
    }
    texts = {"prompt": prompt, "max_length": max_length, "long_texts": long_texts}
    if generation is not None:
        options["generation"] = _settings(generation)
    promise = _fitting().Promise(set_aside, false_alarm, max_error, report)
    _fitting().fit(model, data, flags, out, options | texts, cache_dir, promise)


@app.command()
@with_flags(*TABLE, "label_column", "group_column", "order", *RUNNING)
def compare(
    flags: Flags,
    data: Data,
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Hub names or folders. [default: a short list]"),
    ] = None,
    task: Task = "classification",
    out: Annotated[
        Path | None, typer.Option(metavar="HEAD", help="A folder to save the best head in.")
    ] = None,
) -> None:
    """Rank several backbones on your own labelled rows."""
    check_choice("task", task, TASKS)
    _fitting().compare(data, models or [], flags, task, out)


@app.command()
@with_flags(*LABELLED, *NAMING, *OPENING)
def update(
    flags: Flags,
    head: Head,
    data: OptionalData = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would change; save nothing.")
    ] = False,
) -> None:
    """Teach a head more rows or new classes, or a table from review or audit, in place."""
    _fitting().update(head, data, flags, dry_run)


@app.command()
@with_flags(*LABELLED, *OPENING)
def calibrate(
    flags: Flags,
    head: Head,
    data: Data,
    false_alarm: Annotated[float, typer.Option(help="The most familiar inputs to flag.")] = 0.05,
    max_error: Annotated[float | None, typer.Option(help="The most errors among accepted.")] = None,
) -> None:
    """Set a head's thresholds on fresh rows, in place."""
    check_shares(false_alarm=false_alarm, max_error=max_error)
    _commands().calibrate(head, data, flags, false_alarm, max_error)


@app.command()
@with_flags(*TABLE, "id_column", *OPENING)
def predict(
    flags: Flags,
    head: Head,
    data: Data,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .csv, .tsv, .jsonl or .xlsx to write.")
    ] = None,
    mark_truncated: Annotated[
        bool, typer.Option("--mark-truncated", help="Add a column that tells which texts were cut.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each decision's reason and nearest rows.")
    ] = False,
    maps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each picture's anomaly map there.")
    ] = None,
) -> None:
    """Write one row per input; as JSON lines on standard output unless --out is given."""
    _commands().predict(head, data, flags, out, mark_truncated, explain, maps)


@app.command()
@with_flags(*TABLE, "label_column", "id_column", *OPENING)
def report(
    flags: Flags,
    head: Head,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML page to write.")],
    unfamiliar: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Inputs that the head should flag.")
    ] = None,
) -> None:
    """Evaluate a head on labelled rows, as one HTML page."""
    _commands().report(head, data, flags, unfamiliar, out)


@app.command()
@with_flags("backbone")
def export(
    flags: Flags,
    head: Head,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .onnx file to write.")],
) -> None:
    """Export backbone, head and thresholds as one ONNX graph."""
    _commands().export(head, out, flags.backbone)


@app.command()
@with_flags(*TABLE, "backbone")
def audit(
    flags: Flags,
    head: Head,
    out: Sheet,
    data: Annotated[
        Path | None, typer.Argument(metavar="[DATA]", help="The training data, to show its inputs.")
    ] = None,
) -> None:
    """Write the training rows that look wrong, for update to take back."""
    from natpn_head.cli.review import audit

    audit(head, data, flags, out)
