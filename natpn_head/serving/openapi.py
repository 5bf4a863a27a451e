"""Describes /predict for OpenAPI. Its inputs are those of the model that is served."""

from typing import Any

from natpn_head.calibration import DECISIONS
from natpn_head.serving.body import MAX_GROUP_LENGTH
from natpn_head.serving.inputs import Kind

FIELDS = {
    "value": "The label, labels, mean or answer. A head for anomalies has none, nor entropies.",
    "confidence": "The probability that the value is right; not for numbers.",
    "familiarity": "A p-value: about 5% of familiar inputs are at or under 0.05.",
    "decision": f"One of {', '.join(DECISIONS)}.",
    "log_evidence": "Higher is more familiar.",
    "aleatoric": "The entropy of the target's own noise.",
    "epistemic": "The entropy of the posterior.",
    "reason": "With explain: why the input got its decision.",
    "signals": "With explain: per signal, the share of familiar inputs that score as low.",
    "neighbours": "With explain: the id, label and similarity of the nearest training rows.",
    "location": "Of a span: its first character, and the one after its last.",
    "items": "An answer's entities, words or boxes: each one's value, location, confidence and "
    "decision. With explain, per token or pixel: each one's location, reason, signals, neighbours.",
    "truncated": "Only if Natpn-Truncated cannot list all cut inputs: whether this one was cut.",
}
REVIEW_FIELDS = {
    "id": "What /feedback and /forget know this input by.",
    "version": "The head that answered, as in the header Natpn-Version.",
}
REFUSALS = {
    401: "The token is missing or wrong.",
    408: "The body stalled.",
    413: "The body is too large, or has too many inputs.",
    422: "The body or one of its inputs cannot be read.",
    429: "The queue is full.",
    500: "The model or its back end failed.",
}


def describe_predict(kind: Kind, is_reviewed: bool) -> dict[str, Any]:
    group = {"type": ["string", "number", "null"], "maxLength": MAX_GROUP_LENGTH}
    asked = {
        "inputs": {"type": "array", "items": kind.schema, "description": f"The {kind.name}."},
        "explain": {"type": "boolean", "default": False},
        "group": {
            **group,
            "default": None,
            "description": "The user or conversation that all these inputs come from. The test "
            "for drift does not take the inputs of one group to be independent.",
        },
        "groups": {
            "type": ["array", "null"],
            "items": group,
            "default": None,
            "description": "In place of group: one per input.",
        },
    }
    request = {"type": "object", "properties": asked, "required": ["inputs"]}
    meanings = FIELDS | (REVIEW_FIELDS if is_reviewed else {})
    fields = {name: {"description": meaning} for name, meaning in meanings.items()}
    records = {"type": "array", "items": {"type": "object", "properties": fields}}
    refusal = {"type": "object", "properties": {"detail": {"type": "string"}}}
    responses = {"200": {"description": "One record per input, in order.", **_json(records)}}
    for status, meaning in REFUSALS.items():
        responses[str(status)] = {"description": meaning, **_json(refusal)}
    return {"requestBody": {"required": True, **_json(request)}, "responses": responses}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
