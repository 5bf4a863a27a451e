"""The commands and their flags."""

from pathlib import Path
from typing import Annotated, Any

import typer

from natpn_head.cli.layout import Layout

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
TextColumn = Annotated[
    str | None,
    typer.Option(
        help='The column of texts or of image paths, or a,b,c for features. [default: "text", '
        '"image", or the columns that the head was fitted on]'
    ),
]
LabelColumn = Annotated[
    str | None,
    typer.Option(help='The column of labels, or x,y,z for several numbers. [default: "label"]'),
]
PairColumn = Annotated[
    str | None, typer.Option(help='The column of second texts. [default: "text_pair", if any]')
]
GroupColumn = Annotated[
    str | None, typer.Option(help="The column that tells which rows share a user or a document.")
]
IdColumn = Annotated[str | None, typer.Option(help="The column that identifies each row.")]
Backbone = Annotated[
    str | None, typer.Option(metavar="MODEL", help="Where the head's backbone is, if it has moved.")
]
Encoding = Annotated[str | None, typer.Option(help="The table's encoding, if it is misjudged.")]
Decimal = Annotated[str | None, typer.Option(help='The decimal mark of numbers: "." or ",".')]
BatchSize = Annotated[int, typer.Option(min=1, help="Inputs per pass of the backbone.")]
Sheet = Annotated[
    Path, typer.Option(metavar="FILE", help="The .xlsx, .csv, .tsv or .jsonl to write.")
]
Device = Annotated[str, typer.Option(help='Where the model runs, such as "cuda".')]
Backend = Annotated[
    str | None,
    typer.Option(help="torch, onnx or onnx-int8. [default: the head's own; for fit, torch]"),
]


def _commands() -> Any:
    from natpn_head.cli import commands

    return commands


@app.command()
def fit(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub name or a model's folder.")],
    data: Data,
    out: Annotated[Path, typer.Option(metavar="HEAD", help="The folder to save the head in.")],
    task: Annotated[
        str,
        typer.Option(
            help="classification, multilabel, regression, count, angle, direction or anomaly."
        ),
    ] = "classification",
    keep_classifier: Annotated[
        bool, typer.Option("--keep-classifier", help="Keep the model's own predictions.")
    ] = False,
    cache_dir: Annotated[Path | None, typer.Option(help="Lets a killed fit resume.")] = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    batch_size: BatchSize = 32,
    device: Device = "cpu",
    backend: Backend = None,
    prompt: Annotated[str | None, typer.Option(help="Words to put before every text.")] = None,
    max_length: Annotated[int | None, typer.Option(help="The most tokens in one pass.")] = None,
    long_texts: Annotated[
        str, typer.Option(help='"truncate", or "chunk" to read all of a text in windows.')
    ] = "truncate",
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of MODEL.")] = None,
    pair_column: PairColumn = None,
    group_column: GroupColumn = None,
    id_column: IdColumn = None,
) -> None:
    """Fit a head on a model and save it."""
    layout = Layout(
        text_column, label_column, encoding, decimal, pair_column, group_column, id_column
    )
    options = {"task": task, "keep_classifier": keep_classifier, "revision": revision}
    options |= {"backend": backend or "torch"}
    texts = {"prompt": prompt, "max_length": max_length, "long_texts": long_texts}
    _commands().fit(model, data, layout, out, options | texts, cache_dir, batch_size, device)


@app.command()
def update(
    head: Head,
    data: Data,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    batch_size: BatchSize = 32,
    device: Device = "cpu",
    backend: Backend = None,
    pair_column: PairColumn = None,
    group_column: GroupColumn = None,
    id_column: IdColumn = None,
    backbone: Backbone = None,
) -> None:
    """Teach a head more rows or new classes, or a table from review or audit, in place."""
    layout = Layout(
        text_column, label_column, encoding, decimal, pair_column, group_column, id_column
    )
    _commands().update(head, data, layout, batch_size, device, backend, backbone)


@app.command()
def calibrate(
    head: Head,
    data: Data,
    false_alarm: Annotated[float, typer.Option(help="The most familiar inputs to flag.")] = 0.05,
    max_error: Annotated[float | None, typer.Option(help="The most errors among accepted.")] = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    batch_size: BatchSize = 32,
    device: Device = "cpu",
    backend: Backend = None,
    pair_column: PairColumn = None,
    id_column: IdColumn = None,
    backbone: Backbone = None,
) -> None:
    """Set a head's thresholds on fresh rows, in place."""
    layout = Layout(text_column, label_column, encoding, decimal, pair_column, None, id_column)
    _commands().calibrate(
        head, data, layout, false_alarm, max_error, batch_size, device, backend, backbone
    )


@app.command()
def predict(
    head: Head,
    data: Data,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .csv, .tsv, .jsonl or .xlsx to write.")
    ] = None,
    text_column: TextColumn = None,
    encoding: Encoding = None,
    batch_size: BatchSize = 32,
    device: Device = "cpu",
    backend: Backend = None,
    pair_column: PairColumn = None,
    id_column: IdColumn = None,
    backbone: Backbone = None,
    mark_truncated: Annotated[
        bool, typer.Option("--mark-truncated", help="Add a column that tells which texts were cut.")
    ] = False,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each decision's reason and nearest rows.")
    ] = False,
    maps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each picture's anomaly map there.")
    ] = None,
    decimal: Decimal = None,
) -> None:
    """Write one row per input; as JSON lines on standard output unless --out is given."""
    layout = Layout(text_column, None, encoding, decimal, pair_column, None, id_column)
    _commands().predict(
        head,
        data,
        layout,
        out,
        batch_size,
        device,
        backend,
        backbone,
        mark_truncated,
        explain,
        maps,
    )


@app.command()
def report(
    head: Head,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML page to write.")],
    unfamiliar: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Inputs that the head should flag.")
    ] = None,
    text_column: TextColumn = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    batch_size: BatchSize = 32,
    device: Device = "cpu",
    backend: Backend = None,
    pair_column: PairColumn = None,
    id_column: IdColumn = None,
    backbone: Backbone = None,
) -> None:
    """Evaluate a head on labelled rows, as one HTML page."""
    layout = Layout(text_column, label_column, encoding, decimal, pair_column, None, id_column)
    _commands().report(head, data, layout, unfamiliar, out, batch_size, device, backend, backbone)


@app.command()
def export(
    head: Head,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .onnx file to write.")],
    backbone: Backbone = None,
) -> None:
    """Export backbone, head and thresholds as one ONNX graph."""
    _commands().export(head, out, backbone)


@app.command()
def review(
    head: Head,
    data: Data,
    out: Sheet,
    rows: Annotated[int, typer.Option(min=1, help="The most rows to write.")] = 200,
    text_column: TextColumn = None,
    encoding: Encoding = None,
    batch_size: BatchSize = 32,
    device: Device = "cpu",
    backend: Backend = None,
    pair_column: PairColumn = None,
    id_column: IdColumn = None,
    backbone: Backbone = None,
    decimal: Decimal = None,
) -> None:
    """Write the rows of traffic that are worth labelling, for update to take back."""
    from natpn_head.cli.review import review

    layout = Layout(text_column, None, encoding, decimal, pair_column, None, id_column)
    review(head, data, layout, out, rows, batch_size, device, backend, backbone)


@app.command()
def audit(
    head: Head,
    out: Sheet,
    data: Annotated[
        Path | None, typer.Argument(metavar="[DATA]", help="The training data, to show its inputs.")
    ] = None,
    text_column: TextColumn = None,
    encoding: Encoding = None,
    pair_column: PairColumn = None,
    backbone: Backbone = None,
    decimal: Decimal = None,
) -> None:
    """Write the training rows that look wrong, for update to take back."""
    from natpn_head.cli.review import audit

    audit(head, data, Layout(text_column, None, encoding, decimal, pair_column), out, backbone)
