"""The model card of a saved head."""

import html
import json
import re

from natpn_head.saving import schema

SHOWN_CLASSES = 200
PURPOSES = {
    "anomaly": "It says when an input is unlike its good examples.",
    "answers": "It says how likely each of its backbone's own answers is to be right.",
}


def model_card(saved: schema.Saved, family: str, guarantees: dict[str, float | None] | None) -> str:
    members = saved.members if isinstance(saved, schema.Ensemble) else []
    first = saved.members[0] if isinstance(saved, schema.Ensemble) else saved
    backbone = "none: it takes features"
    if isinstance(first, schema.Model):
        backbone = first.backbone.name or first.backbone.class_name
    facts = {
        "Task": saved.task,
        "Target family": family,
        "Members": len(members) or None,
        "Backbone": backbone,
        "Thresholds": "guaranteed by calibrate" if guarantees else "approximate",
        "False alarms, at most": guarantees and guarantees["false_alarm"],
        "Errors among accepted inputs, at most": guarantees and guarantees["max_error"],
    }
    lines = [
        f"---\nlibrary_name: natpn-head\n{_base_models(members or [first])}"
        "tags:\n- uncertainty\n- out-of-distribution-detection\n---",
        "# A Natural Posterior Network head",
        PURPOSES.get(
            saved.task,
            "It gives a prediction for each input, and says when the input is unfamiliar.",
        ),
        "\n".join(
            f"- {name}: {_as_text(fact)}" for name, fact in facts.items() if fact is not None
        ),
        "```python\nimport natpn_head as natpn\n\nmodel = natpn.load(path)\n"
        "print(model.predict(inputs))\n```",
        "The `memory-*.safetensors` file holds latents, labels and ids of training rows, from which the "
        "rows can be partly recovered. Only the verbs that refit, evaluate or review need it, so "
        "it may be deleted before sharing. The head's bank holds such latents too.",
    ]
    if classes := first.head.labels.classes:
        # JSON on one indented line is a code block whatever the labels hold.
        shown = json.dumps(classes[:SHOWN_CLASSES], ensure_ascii=False)
        shown = re.sub(r"[<>`\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", shown)
        lines += [f"## Classes ({len(classes)})", f"    {shown}"]
    return "\n\n".join(lines).encode(errors="replace").decode() + "\n"


def _base_models(members: list[schema.Head]) -> str:
    """The card's `base_model` lines. The Hub refuses any that is not one of its own names."""
    names = [m.backbone.name or "" for m in members if isinstance(m, schema.Model)]
    on_hub = [name for name in dict.fromkeys(names) if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)]
    shown = json.dumps(on_hub[0] if len(on_hub) == 1 else on_hub)
    return f"base_model: {shown}\nbase_model_relation: adapter\n" if on_hub else ""


def _as_text(fact: object) -> str:
    return re.sub(r"([\\`*\[\]!])", r"\\\1", html.escape(" ".join(str(fact).split()), quote=False))
