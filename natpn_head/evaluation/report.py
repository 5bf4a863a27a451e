"""The HTML report. Jinja escapes every value, so users' text stays text."""

import base64
import io
from importlib import resources
from pathlib import Path

import jinja2
from PIL import Image, ImageOps

from natpn_head.basics.files import write_atomically
from natpn_head.basics.text_table import format_value
from natpn_head.evaluation.details import Details
from natpn_head.evaluation.plots import plots_of

THUMBNAIL = 96
IN_UNITS = ("rmse", "mae", "width_90")
MEANINGS = {
    "rows": "Familiar rows evaluated",
    "accuracy": "Share predicted exactly",
    "ece": "Gap between confidence and accuracy",
    "brier": "Squared error of the probabilities",
    "aurc": "Area under risk against coverage; lower is better",
    "aurc_own": "The same by the model's own probability",
    "auroc_errors": "Separation of right answers from wrong ones by the confidence",
    "auroc_errors_own": "The same by the model's own probability",
    "rmse": "Root mean squared error",
    "mae": "Mean absolute error",
    "weighted_kappa": "Kappa, with quadratic weights",
    "coverage_90": "Share of targets inside the 90% set or interval",
    "set_size_90": "Mean labels in a 90% set",
    "width_90": "Mean width of a 90% interval",
    "log_loss": "Of the predictive distribution; lower is better",
    "accepted": "Share of rows accepted",
    "false_alarms": "Share called unfamiliar or shifted",
    "accepted_error": "Error rate among accepted rows",
    "unfamiliar_rejected": "Share of unfamiliar inputs not accepted",
    "auroc": "Separation of unfamiliar inputs by our evidence",
    "auroc_max_softmax": "The same by the top softmax probability",
    "auroc_mahalanobis": "The same by Mahalanobis++",
    "auroc_energy": "The same by the logsumexp of a linear probe",
    "auroc_nnguide": "The same by NNGuide",
    "auroc_vim": "The same by virtual-logit matching",
    "auroc_fdbd": "The same by the distance to the decision boundaries",
    "auroc_relative_mahalanobis": "The same by relative Mahalanobis++",
    "auroc_multi_mahalanobis": "The same by Mahalanobis++ over several layers",
    "auroc_knn": "The same by the nearest training row",
}


def write_report(path: Path, metrics: dict[str, float], verdict: str, details: Details) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"value": format_value, "thumbnail": _thumbnail}
    template = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    plots = [(*words, data_url("image/svg+xml", svg)) for *words, svg in plots_of(details)]
    unit = f", in {details.unit}" if details.unit else ""
    audit = None if details.findings.audit is None else details.findings.audit()
    meanings = MEANINGS | {name: MEANINGS[name] + unit for name in IN_UNITS}
    meanings |= {f"item_{name}": f"{x}, for items" for name, x in meanings.items()}
    environment.globals |= {"verdict": verdict, "metrics": metrics, "meanings": meanings}
    page = environment.from_string(template).render(plots=plots, details=details, audit=audit)
    write_atomically(path, page.encode(errors="replace"))


def _thumbnail(image: Image.Image, side: int = THUMBNAIL) -> str:
    jpeg = io.BytesIO()
    ImageOps.pad(image, (side, side), color="white").save(jpeg, "JPEG", quality=88)
    return data_url("image/jpeg", jpeg.getvalue())


def data_url(kind: str, contents: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"
