"""What Hugging Face's `datasets` notes about the columns of a Parquet file."""

import json
from typing import Any


def class_names(schema: Any, column: str) -> list[str] | None:
    """The names that a column's numbers stand for, if its Arrow schema has any."""
    notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = notes.get("info", {}).get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    return feature.get("names") if feature.get("_type") == "ClassLabel" else None
