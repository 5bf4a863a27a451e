"""Real transformers classes with shrunken configs and random weights, and inputs for them."""

import copy
from typing import Any

import torch
import transformers

AUTO_CLASSES = {
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
    "image": transformers.AutoModelForImageClassification,
    "audio": transformers.AutoModelForAudioClassification,
    "segmentation": transformers.AutoModelForSemanticSegmentation,
}
LABELS, VOCABULARY, MAX_PARAMETERS = 3, 120, 90_000_000
SHALLOW = dict.fromkeys(
    ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers"),
    2,
) | {"num_decoder_layers": 2, "num_encoder_layers": 2}
NARROW = (
    dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embedding_size"), 32)
    | dict.fromkeys(("word_embed_proj_dim", "pooler_hidden_size", "d_embed"), 32)
    | dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "d_inner"), 48)
    | dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 48)
    | dict.fromkeys(("shared_expert_intermediate_size", "ffn_hidden_size"), 48)
    | dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 2)
    | dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2)
    | dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4)
    | {"num_key_value_heads": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "depth": 2}
)
HEAD_WIDTHS = {"head_dim": 16, "d_kv": 16, "d_head": 16, "rotary_dim": 8}
# Some default configs leave these unset, or tie them to the depth.
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok")
REPAIRS = {
    "attention_types": [[["global", "local"], 1]],
    "attention_layers": ["global", "local"],
    "attn_layer_offset": 1,
    "default_language": "en_XX",
    "entity_vocab_size": 10,
    "d_latents": 32,
}
TAKES_FOUR_STAGES = ("beit", "data2vec-vision")
SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def model_types(kind: str) -> list[str]:
    return sorted(AUTO_CLASSES[kind]._model_mapping._model_mapping)


def tiny_model(kind: str, model_type: str) -> tuple[Any, list[dict[str, torch.Tensor]]] | None:
    """A model that runs on its own, with 24 inputs; None if no shrinking achieves that."""
    for sizes in (SHALLOW | NARROW | HEAD_WIDTHS, SHALLOW | NARROW, NARROW, SHALLOW, {}):
        try:
            default = transformers.AutoConfig.for_model(model_type)
            config = _shrunk(default, sizes)
            config.num_labels = LABELS
            config.architectures = config.architectures or []
            if hasattr(config, "out_indices") and model_type in TAKES_FOUR_STAGES:
                config.out_indices = [3, 5, 7, 11]
            with torch.device("meta"):
                size = AUTO_CLASSES[kind].from_config(copy.deepcopy(config)).num_parameters()
            if size > MAX_PARAMETERS:
                continue
            torch.manual_seed(0)
            model = AUTO_CLASSES[kind].from_config(config).float().eval()
            rows = _inputs(model, kind)
            with torch.no_grad():
                if all(own_logits(model, row).isfinite().all() for row in rows[:2]):
                    return model, rows
        except Exception:  # the model's own failure, before we are involved
            continue
    return None


def own_logits(model: Any, row: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**{name: tensor[None] for name, tensor in row.items()}).logits[0]


def _shrunk(config: Any, sizes: dict[str, int]) -> Any:
    settings = config.to_dict()
    for name, value in list(settings.items()):
        inner = vars(config).get(name)
        if isinstance(inner, transformers.PreTrainedConfig):
            settings[name] = _shrunk(inner, sizes).to_dict()
        elif name in sizes and isinstance(value, int):
            settings[name] = min(value, sizes[name]) if value > 0 else value
        elif name in sizes and value is None and name in NEEDED:
            settings[name] = sizes[name]
        elif "num_layers" in sizes and name in REPAIRS:
            settings[name] = REPAIRS[name]
        elif "num_layers" in sizes and name in ("layer_types", "mlp_layer_types") and value:
            settings[name] = [value[0], value[-1]]
    if "vocab_size" in settings:
        settings |= {"vocab_size": VOCABULARY, **SPECIAL_TOKENS}
        settings |= {"decoder_start_token_id": 1} if config.is_encoder_decoder else {}
    return type(config).from_dict(settings)


def _inputs(model: Any, kind: str) -> list[dict[str, torch.Tensor]]:
    config, random = model.config, torch.Generator().manual_seed(0)
    if kind in ("sequence", "token"):
        words = [torch.randint(5, 100, (5 + i % 7,), generator=random) for i in range(24)]
        return [{"input_ids": torch.cat([ids, torch.tensor([2])])} for ids in words]
    if kind != "audio":
        size = getattr(getattr(config, "vision_config", config), "image_size", None) or 64
        shape = (3, size, size) if isinstance(size, int) else (3, *size[-2:])
        return [
            {"pixel_values": torch.randn(shape, generator=random) * (1 + i % 3)} for i in range(8)
        ]
    shapes = [(3200 + 400 * (i % 3),) for i in range(12)]
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shapes = [(config.num_mel_bins, 2 * config.max_source_positions)] * 8
    elif hasattr(config, "num_mel_bins"):
        shapes = [(config.max_length, config.num_mel_bins)] * 8
    elif hasattr(config, "feature_projection_input_dim"):
        shapes = [(40, config.feature_projection_input_dim)] * 8
    return [{model.main_input_name: torch.randn(shape, generator=random)} for shape in shapes]
