"""Serves an exported head with onnxruntime, without torch.

python serve_onnx.py HEAD.onnx TEXT_OR_IMAGE...
"""

import json
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports to Microsoft

import numpy as np
import onnxruntime

if len(sys.argv) < 3:
    sys.exit(__doc__)
session = onnxruntime.InferenceSession(sys.argv[1])
stored = {
    name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()
}
recipe, items = stored["preprocessing"], sys.argv[2:]


def tokens(text: str) -> dict[str, np.ndarray]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(recipe["tokenizer"]))
    tokenizer.no_padding()
    tokenizer.enable_truncation(recipe["max_length"])
    text = recipe.get("prompt", "") + text
    row = tokenizer.encode(text.lower() if recipe.get("lower_case") else text)
    columns = {
        "input_ids": row.ids,
        "attention_mask": row.attention_mask,
        "token_type_ids": row.type_ids,
    }
    return {name: np.array([values]) for name, values in columns.items()}


def pixels(path: str) -> dict[str, np.ndarray]:
    """timm's preprocessing: resize the short side (or squash both), crop the centre, normalise."""
    from PIL import Image, ImageOps

    settings, image = recipe["images"], ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    size = settings["input_size"][-1]
    scaled = int(size / settings["crop_pct"])
    sides = [int(side * scaled / min(image.size)) for side in image.size]
    if settings.get("crop_mode") == "squash":
        sides = [scaled, scaled]
    resized = np.asarray(image.resize(sides, Image.Resampling[settings["interpolation"].upper()]))
    left, top = (round((side - size) / 2) for side in sides)
    crop = (resized[top : top + size, left : left + size] / 255 - settings["mean"]) / settings[
        "std"
    ]
    return {"input": crop.transpose(2, 0, 1)[None].astype(np.float32)}


for item in items:
    inputs = tokens(item) if "tokenizer" in recipe else pixels(item)
    feed = {argument.name: inputs[argument.name] for argument in session.get_inputs()}
    names = [output.name for output in session.get_outputs()]
    row = {name: batch[0] for name, batch in zip(names, session.run(names, feed), strict=True)}
    value = row.get("value")  # a head for anomalies has none
    if classes := stored["classes"]:
        value = (
            [classes[index] for index in np.flatnonzero(value)] if value.ndim else classes[value]
        )
    result = {
        "value": value,
        "familiarity": float(row["familiarity"]),
        "decision": stored["decisions"][row["decision"]],
    }
    print(json.dumps(result, default=lambda array: array.tolist()))
