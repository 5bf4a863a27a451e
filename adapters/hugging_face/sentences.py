"""What a sentence-transformers model adds to its transformer.

The commonest kind, a transformer and a pooling, is read from its files, so that it needs no extra.
Any other is opened by that library.
"""

import copy
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub

from natpn_adapters.hub import HubError, Location
from natpn_adapters.hugging_face import origins
from natpn_adapters.hugging_face.texts import NO_LIMIT
from natpn_head.basics.notices import require, warn

ATTRIBUTE = "natpn_sentence"
# In the order in which that library joins them: its old flag, its new name, and ours.
MODES = (
    ("pooling_mode_cls_token", "cls", "cls"),
    ("pooling_mode_max_tokens", "max", "max"),
    ("pooling_mode_mean_tokens", "mean", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_length"),
    ("pooling_mode_weightedmean_tokens", "weightedmean", "weighted_mean"),
    ("pooling_mode_lasttoken", "lasttoken", "last"),
)
CONFIG_FILES = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# A transformer's settings that we follow, or that `encode` does not use.
FOLLOWED = ("max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length")
PLAIN = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}


@dataclass(frozen=True)
class Sentence:
    """How a sentence-transformers model reads a text and pools its tokens.

    `stages` are the library's modules after the transformer, where `pooling` cannot stand in.
    `unanswered` says why the Hub could not tell whether this is such a model at all.
    """

    pooling: list[str] = field(default_factory=list)
    pools_prompt: bool = True
    stages: list[Any] = field(default_factory=list)
    width: int | None = None
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    prompts: Mapping[str, str] = field(default_factory=dict)
    tokenizer: Any = None
    unanswered: str = ""


def modules_of(root: Location) -> list[dict[str, Any]]:
    """The entries of a sentence encoder's modules.json; empty for any other kind of model."""
    modules = root.read_json("modules.json") or []
    kind = modules and _general(root).get("model_type", "SentenceTransformer")
    return modules if kind == "SentenceTransformer" else []


def transformer_of(root: Location, modules: list[dict[str, Any]]) -> Location:
    return root.inside(modules[0]["path"]) if starts_with_transformer(modules) else root


def starts_with_transformer(modules: list[dict[str, Any]]) -> bool:
    return bool(modules) and _kind(modules[0]["type"]) == "Transformer"


def is_plain(root: Location, modules: list[dict[str, Any]]) -> bool:
    """Whether `from_files` follows everything that the files say."""
    kinds = [_kind(module["type"]) for module in modules]
    if kinds[kinds[0] == "Transformer" :] not in (["Pooling"], ["Pooling", "Normalize"]):
        return False
    settings = _transformer_settings(transformer_of(root, modules))
    return all(
        name in FOLLOWED or not value or PLAIN.get(name) == value
        for name, value in settings.items()
    )


def is_left_bare(root: Location, modules: list[dict[str, Any]]) -> bool:
    """Whether to read only the transformer and its pooling, for lack of that library. Warns if so."""
    kinds = [_kind(module["type"]) for module in modules]
    if importlib.util.find_spec("sentence_transformers") or kinds[:2] != ["Transformer", "Pooling"]:
        return False
    warn(
        f"Only the pooling and the length limit of {root.name} are used, so its latent is not that "
        "of its encode. For the rest, install natpn-head with its [sentence-transformers] extra."
    )
    return True


def from_files(root: Location, modules: list[dict[str, Any]], whole: bool) -> Sentence:
    """Reads a sentence model's settings. Unless `whole`, only its pooling and its length limit."""
    if not modules:
        return Sentence()
    folder = next((x["path"] for x in modules if _kind(x["type"]) == "Pooling"), None)
    pooling = {} if folder is None else root.inside(folder).read_json("config.json")
    if pooling is None:
        raise ValueError(f"{root.name} lacks {folder}/config.json, which has its pooling. Copy it.")
    own = _transformer_settings(transformer_of(root, modules))
    general = _general(root) if whole else {}
    prompts = general.get("prompts") or {}
    return Sentence(
        pooling=_modes(pooling),
        pools_prompt=pooling.get("include_prompt", True),
        width=general.get("truncate_dim"),
        max_length=own.get("max_seq_length"),
        lower_case=whole and own.get("do_lower_case", False),
        prompt=prompts.get(general.get("default_prompt_name")) or "",
        prompts=prompts,
    )


def open_with_library(root: Location, dtype: Any) -> Any:
    library = require("sentence_transformers", "sentence-transformers")
    name, hub = root.name, {"revision": root.revision, "token": root.token}
    if root.subfolder:  # which that library does not take
        folder = huggingface_hub.snapshot_download(
            name, revision=root.revision, token=root.token, allow_patterns=f"{root.subfolder}/*"
        )
        name, hub = str(Path(folder, root.subfolder)), {}
    model = library.SentenceTransformer(name, device="cpu", model_kwargs={"dtype": dtype}, **hub)
    origins.note(model, origins.Origin(root, root))
    return model


def is_model(module: Any) -> bool:
    """Whether a module is a `SentenceTransformer`, told without importing that library."""
    return any(kind.__name__ == "SentenceTransformer" for kind in type(module).__mro__)


def has_plain_transformer(model: Any) -> bool:
    """Whether a `SentenceTransformer` starts by reading a text's tokens with a transformer."""
    first = model[0]
    if type(first).__name__ != "Transformer":
        return False
    settings = first.get_config_dict()
    text, common = (settings.get("processing_kwargs", {}).get(n, {}) for n in ("text", "common"))
    return all(settings.get(name, value) == value for name, value in PLAIN.items()) and (
        {*text, *common} <= {"max_length", "padding", "truncation", "pad_to_multiple_of"}
    )


def from_object(model: Any) -> Sentence:
    first, *later = model
    while later and type(later[-1]).__name__ in ("Normalize", "Dropout"):
        later.pop()
    is_pooling = [type(module).__name__ for module in later] == ["Pooling"]
    pooling = later[0].get_config_dict() if is_pooling else {}
    options = getattr(first, "processing_kwargs", {})
    limits = {**options.get("text", {}), **options.get("common", {})}
    cuts = limits.get("truncation", True) not in (False, "do_not_truncate")
    return Sentence(
        pooling=_modes(pooling),
        pools_prompt=pooling.get("include_prompt", True),
        stages=[] if is_pooling else copy.deepcopy(later),
        width=model.truncate_dim,
        max_length=(limits.get("max_length") or model.max_seq_length) if cuts else NO_LIMIT,
        lower_case=first.do_lower_case,
        prompt=model.prompts.get(model.default_prompt_name) or "",
        prompts=model.prompts,
        tokenizer=first.tokenizer,
    )


def _kind(class_path: str) -> str:
    """A module's class name without its package, since that library has moved its classes."""
    is_theirs = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_theirs else class_path


def _general(root: Location) -> dict[str, Any]:
    return _settings(root, ["config_sentence_transformers.json"], "default prompt and width")


def _transformer_settings(location: Location) -> dict[str, Any]:
    return _settings(location, CONFIG_FILES, "length limit and casing")


def _settings(location: Location, files: Sequence[str], what: str) -> dict[str, Any]:
    """Reads an optional file of settings, which a cache may lack."""
    try:
        return next((found for file in files if (found := location.read_json(file))), {})
    except HubError as error:
        warn(f"{error} If it sets this model's {what}, they are not used.")
        return {}


def _modes(settings: Mapping[str, Any]) -> list[str]:
    if "pooling_mode" not in settings:
        return [ours for flag, _, ours in MODES if settings.get(flag)]
    modes, known = settings["pooling_mode"], {theirs: ours for _, theirs, ours in MODES}
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := [mode for mode in modes if mode not in known]:
        raise ValueError(f"This model's pooling {unknown} is unknown; choose one with pooling=.")
    return [known[mode] for mode in modes]
