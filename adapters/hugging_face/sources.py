"""Opens, describes and rebuilds transformers models and their processors."""

import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from natpn_adapters.hooked import unwrapped
from natpn_adapters.hub import HubError, Location
from natpn_adapters.hugging_face import origins, sentences
from natpn_adapters.hugging_face.origins import Origin
from natpn_head.basics.notices import listed, require

CLASSIFIER_MARKS = ("Classification", "ForSemanticSegmentation")
PROCESSOR_CLASS = "natpn_processor.json"
# Checkpoints often lack these, and the latent does not depend on them.
UNUSED_WEIGHTS = re.compile(r"masked_spec_embed|mask_token|num_batches_tracked")
UNUSED_IF_BARE = re.compile(r"(^|\.)pooler\.|^decoder\.")
PROCESSORS = {
    "text": "AutoTokenizer",
    "image": "AutoImageProcessor",
    "audio": "AutoFeatureExtractor",
    # It pairs any two parts. AutoProcessor gives the tokenizer alone if the files name no class.
    "picture and text": "TrOCRProcessor",
    "sound and text": "AutoProcessor",
}
PEFT_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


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


def open_model(root: Location, dtype: Any) -> Any:
    """With its classifier if the checkpoint has one, else the bare model. None if there is none."""
    config = root.read_json("config.json") or {}
    root, modules = root.pinned("config.json"), []
    unanswered = None
    if not any(map(is_classifier, config.get("architectures") or [])):
        try:
            modules = sentences.modules_of(root)
        except HubError as error:
            unanswered = error
    root = root.pinned("modules.json")
    location = sentences.transformer_of(root, modules)
    is_plain = not modules or sentences.is_plain(root, modules)
    if not is_plain and not sentences.is_left_bare(root, modules):
        if sentences.starts_with_transformer(modules):
            open_checkpoint(location, root, dtype)  # that library would not miss any weights
        with quietly():
            whole = sentences.open_with_library(root, dtype)
        if sentences.has_plain_transformer(whole):
            origins.note(whole[0].auto_model, Origin(location, root))
        return whole
    model = open_checkpoint(location, root, dtype)
    if unanswered and model is None:
        raise unanswered
    if model is not None:
        sentence = sentences.from_files(root, modules, whole=is_plain)
        sentence = replace(sentence, unanswered=str(unanswered or ""))
        vars(unwrapped(model))[sentences.ATTRIBUTE] = sentence
    return model


def open_checkpoint(location: Location, root: Location, dtype: Any, whole: bool = False) -> Any:
    """Loads one checkpoint. `whole` keeps the layers of its task, whichever that is."""
    config = location.read_json("config.json") or {}
    if "model_type" not in config:
        adaptation = location.read_json("adapter_config.json")
        return adaptation and _open_adapted(
            location.pinned("adapter_config.json"), adaptation, dtype
        )
    stated = next(iter(config.get("architectures") or []), "")
    has_own_code = any(name.startswith("AutoModel") for name in config.get("auto_map") or {})
    if has_own_code and not hasattr(library(), stated):
        raise ValueError(
            f"{location.name} is a {stated or 'model'} with code of its own, which attach does not "
            "run. Load it yourself, with trust_remote_code=True, and attach the model."
        )
    is_kept = whole or is_classifier(stated) or stated.endswith(("EncoderModel", "WithProjection"))
    kind = (getattr(library(), stated, None) if is_kept else None) or library().AutoModel
    model = _with_all_weights(kind, location, dtype, whole=whole)
    origins.note(model, Origin(location, root))
    return model


def _with_all_weights(
    kind: Any, location: Location, dtype: Any, bare: bool = False, whole: bool = False
) -> Any:
    """transformers only logs the weights that it cannot find, and leaves them random."""
    with quietly():
        model, report = kind.from_pretrained(
            location.name,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=False,
            **location.arguments(),
        )
    missing = sorted(name for name in report["missing_keys"] if not UNUSED_WEIGHTS.search(name))
    if whole:
        missing = [name for name in missing if "pooler." not in name]
    elif bare or not is_classifier(type(model).__name__):
        missing = [name for name in missing if not UNUSED_IF_BARE.search(name)]
    if bare:
        missing = [name for name in missing if name.startswith(model.base_model_prefix)]
    if missing:
        others = sorted(report["unexpected_keys"])
        raise ValueError(
            f"{location.name} is missing weights that a {type(model).__name__} needs, which would "
            f"be random: {listed(missing, 2)}."
            + (f" It has {listed(others, 2)} instead." if others else "")
            + " Load it with its own class, and attach the model."
        )
    return model


def _open_adapted(location: Location, settings: Mapping[str, Any], dtype: Any) -> Any:
    """A PEFT adapter, on the base model that it names."""
    peft = require("peft", "peft")
    base = Location.of(
        settings["base_model_name_or_path"], settings.get("revision"), token=location.token
    )
    kind = getattr(library(), PEFT_CLASSES.get(settings.get("task_type") or "", "AutoModel"))
    model = _with_all_weights(kind, base, dtype, bare=True)
    origins.note(model, Origin(base.pinned("config.json"), location))
    given = {name: value for name, value in location.arguments().items() if value}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            return peft.PeftModel.from_pretrained(model, location.name, **given)
    except (RuntimeError, UserWarning) as error:
        raise ValueError(
            f"The adapter {location.name} does not fit {base.name} as it stands ({error!s:.200}). "
            "Load it yourself with peft, and attach the model."
        ) from error


def describe(backbone: Any, origin: Origin | None) -> dict[str, Any] | None:
    model = unwrapped(backbone)
    if getattr(library(), type(model).__name__, None) is not type(model):
        return None
    source = {
        "name": origin and origin.weights.name,
        "revision": origin and origin.weights.revision,
        "subfolder": origin and origin.weights.subfolder,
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


def rebuild(source: Mapping[str, Any], download: bool, token: Any) -> Any:
    kind = getattr(library(), source["class"])
    with tempfile.TemporaryDirectory() as folder, quietly():
        path = Path(folder) / "config.json"
        path.write_text(json.dumps(source["config"]))
        config = getattr(library(), source["config_class"]).from_json_file(path)
        if config.model_type == "timm_wrapper":  # only this reads back its number of classes
            config = type(config).from_dict(json.loads(path.read_text()))
        if not source["name"]:
            model = kind(config)
        else:
            location = Location(
                source["name"], source["revision"], source.get("subfolder") or "", token
            )
            if location.is_local and not Path(location.name).is_dir():
                raise FileNotFoundError("That folder does not exist.")
            model = kind.from_pretrained(
                source["name"],
                config=config,
                dtype=source["dtype"],
                local_files_only=not download,
                ignore_mismatched_sizes=True,
                **location.arguments(),
            )
            origins.note(model, Origin(location, location))
    if not source["has_pooler"]:
        model.base_model.pooler = None
    if "peft" in source:
        import peft

        model = peft.get_peft_model(model, peft.get_peft_config(dict(source["peft"])))
    return model


def find_processor(origin: Origin | None, modality: str) -> Any:
    """None where the model's source has none."""
    places = dict.fromkeys([origin.root, origin.weights] if origin else [])
    return next((x for place in places if (x := _processor_at(place, modality)) is not None), None)


def _processor_at(location: Location, modality: str) -> Any:
    if modality == "text":  # without its settings a tokenizer still loads, but as another one
        location.find("tokenizer_config.json")
    try:
        with quietly():
            found = getattr(library(), PROCESSORS[modality]).from_pretrained(
                location.name, trust_remote_code=False, **location.arguments()
            )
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
    with quietly():
        processor.save_pretrained(folder)
    (folder / PROCESSOR_CLASS).write_text(json.dumps({"class": type(processor).__name__}))
    return True


def load_processor(folder: Path) -> Any:
    if not (folder / PROCESSOR_CLASS).exists():
        return None
    with quietly():
        name = json.loads((folder / PROCESSOR_CLASS).read_text())["class"]
        return getattr(library(), name).from_pretrained(folder)
