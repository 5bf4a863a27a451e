"""The pooling and the length limit of a sentence-transformers model, from its files."""

from natpn_adapters import hub

# In the order in which that library joins them: its old flag, its new name, and ours.
MODES = (
    ("pooling_mode_cls_token", "cls", "cls"),
    ("pooling_mode_max_tokens", "max", "max"),
    ("pooling_mode_mean_tokens", "mean", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_length"),
    ("pooling_mode_weightedmean_tokens", "weightedmean", "weighted_mean"),
    ("pooling_mode_lasttoken", "lasttoken", "last"),
)


def own_pooling(name: str) -> list[str]:
    """Empty for any other model."""
    stages = hub.read_json(name, "modules.json") or []
    folder = next((stage["path"] for stage in stages if stage["type"].endswith("Pooling")), None)
    settings = folder and hub.read_json(name, f"{folder}/config.json")
    if not settings:
        return []
    if "pooling_mode" not in settings:
        return [ours for flag, _, ours in MODES if settings.get(flag)]
    modes, known = settings["pooling_mode"], {theirs: ours for _, theirs, ours in MODES}
    modes = [modes] if isinstance(modes, str) else modes
    if unknown := [mode for mode in modes if mode not in known]:
        raise ValueError(f"This model's pooling {unknown} is unknown; choose one with pooling=.")
    return [known[mode] for mode in modes]


def own_max_length(name: str) -> int | None:
    length = (hub.read_json(name, "sentence_bert_config.json") or {}).get("max_seq_length")
    return int(length) if length else None
