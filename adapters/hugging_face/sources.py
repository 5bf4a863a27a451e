"""Opens, describes and rebuilds transformers models and their processors."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from natpn_adapters import hub
from natpn_adapters.hooked import unwrapped

CLASSIFIER_MARKS = ("Classification", "ForSemanticSegmentation")
PROCESSOR_CLASS = "natpn_processor.json"


def library() -> Any:
    import transformers

    return transformers


def is_classifier(class_name: str) -> bool:
    return any(mark in class_name for mark in CLASSIFIER_MARKS)


@contextmanager
def quietly() -> Iterator[None]:
    """Hides reports of weights that are missing or unused, where we know that they are."""
    logging = library().utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def open_model(name: str) -> Any:
    """With its classifier if the checkpoint has one, else the bare model."""
    config = hub.read_json(name, "config.json")
    if not config or "model_type" not in config:
        return None
    stated = next(iter(config.get("architectures") or []), "")
    is_kept = is_classifier(stated) or stated.endswith(("EncoderModel", "WithProjection"))
    kind = getattr(library(), stated, None) if is_kept else None
    with quietly():
        return (kind or library().AutoModel).from_pretrained(_resolved(name))


def describe(backbone: Any) -> dict[str, Any] | None:
    model = unwrapped(backbone)
    if getattr(library(), type(model).__name__, None) is not type(model):
        return None
    name = _resolved(model.name_or_path) or None
    source = {
        "name": name,
        "revision": getattr(model.config, "_commit_hash", None)
        or (name and hub.cached_revision(name, "config.json")),
        "class": type(model).__name__,
        "config_class": type(model.config).__name__,
        "config": json.loads(model.config.to_json_string(use_diff=False)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "has_pooler": getattr(model.base_model, "pooler", True) is not None,
    }
    if model is not backbone:
        settings = backbone.active_peft_config.to_dict()
        source["peft"] = json.loads(json.dumps(settings, default=sorted))
    return source


def rebuild(source: Mapping[str, Any], download: bool) -> Any:
    kind = getattr(library(), source["class"])
    with tempfile.TemporaryDirectory() as folder, quietly():
        path = Path(folder) / "config.json"
        path.write_text(json.dumps(source["config"]))
        config = getattr(library(), source["config_class"]).from_json_file(path)
        if not source["name"]:
            model = kind(config)
        else:
            if Path(source["name"]).is_absolute() and not Path(source["name"]).is_dir():
                raise FileNotFoundError("That folder does not exist.")
            model = kind.from_pretrained(
                source["name"],
                config=config,
                revision=source["revision"],
                dtype=source["dtype"],
                local_files_only=not download,
                ignore_mismatched_sizes=True,
            )
    if not source["has_pooler"]:
        model.base_model.pooler = None
    if "peft" in source:
        import peft

        model = peft.get_peft_model(model, peft.get_peft_config(dict(source["peft"])))
    return model


def find_processor(name: str, modality: str) -> Any:
    """None where the model's source has none."""
    auto = {"text": "AutoTokenizer", "image": "AutoImageProcessor", "audio": "AutoFeatureExtractor"}
    try:
        with quietly():
            found = getattr(library(), auto[modality]).from_pretrained(name) if name else None
    except (OSError, ValueError, TypeError):
        return None
    # Without its files a tokenizer still loads, and then turns every word into "unknown".
    is_empty = (
        modality == "text" and found is not None and len(found) <= len(found.all_special_ids) + 1
    )
    return None if is_empty else found


def save_processor(processor: Any, folder: Path) -> bool:
    if processor is None:
        return True
    if not hasattr(processor, "save_pretrained") or not hasattr(
        library(), type(processor).__name__
    ):
        return False
    processor.save_pretrained(folder)
    (folder / PROCESSOR_CLASS).write_text(json.dumps({"class": type(processor).__name__}))
    return True


def load_processor(folder: Path) -> Any:
    if not (folder / PROCESSOR_CLASS).exists():
        return None
    with quietly():
        name = json.loads((folder / PROCESSOR_CLASS).read_text())["class"]
        return getattr(library(), name).from_pretrained(folder)


def _resolved(name: str) -> str:
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name
