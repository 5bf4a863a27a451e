"""What a user might run in place of an answers head. All scores are higher for surer answers.

lm-polygraph pins other versions of our dependencies, so install it alone:

    pip install --no-deps lm-polygraph
"""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from answer_tasks import TASKS, answers_of, attached, rows_of
from features import CACHE
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

# Columns of an answer's own scores, each with its sign.
OWN = {
    "probability": (0, 1),
    "mean log probability": (3, -1),
    "least probability": (4, -1),
    "mean entropy": (6, -1),
    "greatest entropy": (7, -1),
}
SUMMARIES, SAMPLES, SAMPLED_ROWS = 9, 5, 300
ENTAILMENT = "facebook/bart-large-mnli"


def calibrator(scores: np.ndarray, right: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """A logistic regression on summaries of the tokens' probabilities."""
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    return model.fit(scores[:, :SUMMARIES], right).decision_function(queries[:, :SUMMARIES])


def probe(layers: np.ndarray, right: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """A logistic regression on one of (N, 4, W) layers. Cross-validation chooses it and the penalty."""
    options = {"Cs": np.logspace(-4, -1, 4), "cv": 3, "scoring": "neg_log_loss", "max_iter": 200}
    models = [
        make_pipeline(StandardScaler(), LogisticRegressionCV(**options)).fit(layers[:, view], right)
        for view in range(layers.shape[1])
    ]
    best = np.argmax([next(iter(x[-1].scores_.values())).mean(0).max() for x in models])
    return models[best].decision_function(queries[:, best])


def polygraph(module: str) -> Any:
    """One of its estimators' modules, without the packages above it, which import all that it has."""
    root = Path(next(iter(importlib.util.find_spec("lm_polygraph").submodule_search_locations)))
    for name in ("", ".utils", ".estimators"):
        package = types.ModuleType(f"lm_polygraph{name}")
        package.__path__ = [str(root / name[1:])]
        package.__spec__ = importlib.machinery.ModuleSpec(package.__name__, None, is_package=True)
        package.__spec__.submodule_search_locations = package.__path__
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(f"lm_polygraph.estimators.{module}")


def cached(name: str, what: str, run: Callable[[], Any]) -> Any:
    if not (path := CACHE / f"{what}-{name.replace(':', '-')}.pt").exists():
        with torch.no_grad(), torch.autocast("cpu", enabled=TASKS[name].autocast):
            torch.save(run(), path)
    return torch.load(path)


def attention(data: Path, name: str) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
    """By row: each token's log probability, and the (layers, heads, T, T) attention in the answer."""

    def run() -> dict:
        kind, found = attached(name)._adapter.kind, {}
        model, rows = kind.model, rows_of(data, name)
        for part in (model, model.get_decoder()):
            part.set_attn_implementation("eager")
        for row in rows.index[(rows["split"] == "test") | (not TASKS[name].set_aside)]:
            prompt = kind.encode(rows["input"][row]).tensors["input_ids"][None]
            text = answers_of(data, name)[row].answer.value
            ids = kind.processor(text, add_special_tokens=False).input_ids
            ids += kind.decoder.end_marks[: len(ids) < kind.settings["max_new_tokens"]]
            target = torch.tensor([ids])
            if model.config.is_encoder_decoder:
                output = model(prompt, labels=target, output_attentions=True)
            else:
                given = torch.cat([prompt, target[:, :-1]], 1)
                output = model(given, output_attentions=True, logits_to_keep=len(ids))
            weights = torch.cat(output.get("decoder_attentions") or output.attentions)
            chances = output.logits[0].float().log_softmax(-1)[range(len(ids)), ids]
            found[int(row)] = chances, weights[..., -len(ids) :, -len(ids) :].half().clone()
        return found

    return cached(name, "attention", run)


def rauq(data: Path, name: str) -> dict[int, float]:
    """By test row. The alpha is the one that lm-polygraph sets for instruction-tuned models."""
    rows, found = rows_of(data, name), {}
    for row, (chances, weights) in attention(data, name).items():
        if rows["split"][row] == "test":
            sizes = {"n_layers": weights.shape[0], "n_heads": weights.shape[1]}
            estimator = polygraph("rauq").RAUQ(instruct=True, **sizes)
            # As it files them: step j's attention to the tokens before it stands in row j.
            shifted = weights.float().roll(-1, -1).tril(-1).flatten(0, 1).numpy()
            stats = {"attention_all": [shifted], "greedy_log_likelihoods": [chances.numpy()]}
            found[row] = -float(estimator(stats)[0])
    return found


@functools.cache
def _entailment() -> tuple[Any, Any]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENTAILMENT)
    return model, transformers.AutoTokenizer.from_pretrained(ENTAILMENT)


def _meanings(texts: list[str]) -> list[int]:
    """For each text, the first one that it entails and is entailed by."""
    model, tokenizer = _entailment()
    found: list[int] = []
    for place, text in enumerate(texts):
        if text in texts[:place]:
            found.append(found[texts.index(text)])
            continue
        firsts, same = sorted(set(found)), []
        if firsts:
            others = [texts[first] for first in firsts]
            pairs = (others + [text] * len(others), [text] * len(others) + others)
            said = model(**tokenizer(*pairs, padding=True, return_tensors="pt")).logits.argmax(1)
            same = (said == model.config.label2id["entailment"]).view(2, -1).all(0).tolist()
        found.append(next((x for x, is_same in zip(firsts, same, strict=True) if is_same), place))
    return found


def semantic_entropy_of(kind: Any, item: Any) -> float:
    """Minus the entropy over the meanings of sampled answers to one input."""
    prompt = kind.encode(item).tensors["input_ids"][None]
    options = {"do_sample": True, "num_return_sequences": SAMPLES, "output_scores": True}
    output = kind.model.generate(prompt, return_dict_in_generate=True, **options, **kind.settings)
    ids = output.sequences[:, -len(output.scores) :]
    chances = (
        torch.stack(output.scores, 1).float().log_softmax(-1).gather(2, ids[..., None])[..., 0]
    )
    ends = torch.isin(ids, torch.tensor(kind.decoder.end_marks)).int()
    totals = torch.where(ends.cumsum(1) - ends == 0, chances, 0).sum(1).tolist()
    texts = kind.processor.batch_decode(ids, skip_special_tokens=True)
    meanings = np.unique(_meanings(texts), return_inverse=True)[1]
    members = [np.flatnonzero(meanings == x).tolist() for x in range(meanings.max() + 1)]
    classes = {"class_to_sample": [members], "sample_to_class": [meanings]}
    stats = {"sample_log_probs": [totals], "sample_texts": [texts]}
    estimator = polygraph("semantic_entropy").SemanticEntropy()
    return -float(estimator(stats | {"semantic_classes_entail": classes})[0])


def semantic_entropy(data: Path, name: str) -> dict[int, float]:
    """By row, for the first test rows alone, since it is slow."""

    def run() -> dict:
        torch.manual_seed(0)
        kind, rows = attached(name)._adapter.kind, rows_of(data, name).query("split == 'test'")
        inputs = rows["input"][:SAMPLED_ROWS].items()
        return {int(row): semantic_entropy_of(kind, item) for row, item in inputs}

    return cached(name, "entropy", run)
