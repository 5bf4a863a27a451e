"""The models and data of answers.py, and a cache of what each model answered.

python benchmarks/answer_tasks.py DATA [--only TASK ...]

That fills the cache. A model from `replayed` then does all that a real one does, but look its
answers up.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from features import CACHE
from tables import arguments

import natpn_head as natpn
from natpn_adapters.answers.kind import Answered
from natpn_head.data.answers import packed_answers, unpacked_answers
from natpn_head.encoding.batches import Pass, encoded_batches
from natpn_head.encoding.reading import precision

# WNUT-17's types that CoNLL-2003, and so the tagger, also has.
WNUT_TYPES = {"person": "PER", "location": "LOC", "corporation": "ORG", "group": "ORG"}
SPANS, TAGGER = "distilbert/distilbert-base-cased-distilled-squad", "dslim/bert-base-NER"


class Task(NamedTuple):
    """`rows` gives a frame of input, reference, group and split; `sizes` are the rows to use.

    A task that is `set_aside` played no part in the choice of the method or its constants.
    `autocast` runs the model in bfloat16, as that setting of `HeadConfig` does.
    """

    model: str
    rows: Callable[[Path], pd.DataFrame]
    sizes: tuple[int, int] = (1300, 950)
    options: dict[str, Any] | None = None
    set_aside: bool = False
    autocast: bool = True


def _frame(table: pd.DataFrame, inputs: Any, references: Any, groups: Any = None) -> pd.DataFrame:
    groups = range(len(table)) if groups is None else groups
    columns = {"input": inputs, "reference": references, "group": groups, "split": table["split"]}
    return pd.DataFrame({name: list(column) for name, column in columns.items()})


def _lines(data: Path, name: str) -> pd.DataFrame:
    return pd.read_json(data / name / f"{name}.jsonl", lines=True)


def passages(name: str, as_prompts: bool, data: Path) -> pd.DataFrame:
    table = _lines(data, name)
    inputs = table[["question", "context"]].to_dict("records")
    if as_prompts:
        inputs = ["{context}\n\nQuestion: {question}\nAnswer:".format(**x) for x in inputs]
    return _frame(table, inputs, table["answers"], table["context"].factorize()[0])


def cities(data: Path) -> pd.DataFrame:
    table = pd.read_csv(data / "cities" / "cities.csv", keep_default_na=False)
    return _frame(table, "In which country is the city of " + table["name"] + "?", table["country"])


def webquestions(data: Path) -> pd.DataFrame:
    table = _lines(data, "webquestions")
    chats = [[{"role": "user", "content": f"Answer briefly: {x}"}] for x in table["question"]]
    return _frame(table, chats, table["answers"])


def tagged(name: str, data: Path) -> pd.DataFrame:
    table = _lines(data, name).sample(frac=1, random_state=0)
    if name == "wnut17":
        table["tags"] = [
            [x if x == "O" else x[:2] + WNUT_TYPES.get(x[2:], "MISC") for x in tags]
            for tags in table["tags"]
        ]
    else:
        table["split"] = table["split"].replace("dev", "train")
    return _frame(table, table["tokens"], table["tags"])


def speech(data: Path) -> pd.DataFrame:
    table = pd.read_parquet(data / "speechocean" / "speechocean.parquet")
    return _frame(table, table["audio"], table["text"], table["speaker"])


def photographs(data: Path) -> pd.DataFrame:
    table = pd.read_parquet(data / "coco_val" / "coco_val.parquet")
    references = [
        [
            {"label": label, "box": box}
            for label, box, is_crowd in zip(*own, strict=True)
            if not is_crowd
        ]
        for own in zip(table["labels"], table["boxes"], table["crowd"], strict=True)
    ]
    return _frame(table, table["image"], references)


def _writing(tokens: int, **more: Any) -> dict[str, Any]:
    return {"generation": {"max_new_tokens": tokens}, **more}


P = functools.partial
ENGLISH = {"generation": {"max_new_tokens": 40, "language": "en"}}
TASKS = {
    "flan-t5-small:reddit": Task(
        "google/flan-t5-small",
        P(passages, "squadshifts_reddit", True),
        options=_writing(16, max_length=2048),
    ),
    "flan-t5-base:cities": Task("google/flan-t5-base", cities, options=_writing(8), autocast=False),
    "smollm2:webquestions": Task(
        "HuggingFaceTB/SmolLM2-135M-Instruct", webquestions, options=_writing(20), set_aside=True
    ),
    "distilbert:squad": Task(SPANS, P(passages, "squad", False)),
    "distilbert:reddit": Task(SPANS, P(passages, "squadshifts_reddit", False), set_aside=True),
    "bert-ner:wnut17": Task(TAGGER, P(tagged, "wnut17"), (1800, 1287), autocast=False),
    "bert-ner:conll2003": Task(TAGGER, P(tagged, "conll2003"), (900, 1200), set_aside=True),
    "whisper-tiny:speechocean": Task("openai/whisper-tiny", speech, options=ENGLISH),
    "wav2vec2:speechocean": Task("facebook/wav2vec2-base-960h", speech, set_aside=True),
    "detr:coco": Task("facebook/detr-resnet-50", photographs, autocast=False),
}


@functools.cache
def rows_of(data: Path, name: str) -> pd.DataFrame:
    """The task's training rows and then its test rows, numbered from 0."""
    table, sizes = TASKS[name].rows(data), zip(("train", "test"), TASKS[name].sizes, strict=True)
    parts = [table[table["split"] == split][:size] for split, size in sizes]
    return pd.concat(parts, ignore_index=True)


def attached(name: str, exact: bool = False) -> natpn.NatPNModel:
    """The task's model; in float32 if `exact`."""
    task = TASKS[name]
    config = natpn.HeadConfig(autocast=task.autocast and not exact)
    return natpn.attach(task.model, task="answers", config=config, **task.options or {})


@functools.cache
def answers_of(data: Path, name: str) -> list[Answered]:
    """What the model answered to each of the task's rows, and what was read as it did."""
    path = CACHE / f"answers-{name.replace(':', '-')}.pt"
    if not path.exists():
        model, found = attached(name), {}
        adapter, inputs = model._adapter, list(rows_of(data, name)["input"])
        run = Pass(32 if adapter.lookahead > 1 else 4, False)
        for batch in encoded_batches(adapter, model._encoder().source(inputs, None), run):
            with torch.no_grad(), precision(adapter, TASKS[name].autocast):
                answered = adapter.kind.answer(batch.rows)
            for index, own in zip(batch.indices, answered, strict=True):
                tensors = (packed_answers([own.answer]), own.inputs, own.layers, own.scores)
                found[index] = [x.clone() for x in tensors]
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save([found[index] for index in range(len(found))], path)
    return [Answered(unpacked_answers(packed)[0], *rest) for packed, *rest in torch.load(path)]


def replayed(data: Path, *names: str, exact: bool = False) -> natpn.NatPNModel:
    """The first task's model. It takes the very objects that `rows_of` holds for these tasks."""
    model = attached(names[0], exact)
    answers = [x for name in names for x in answers_of(data, name)]
    inputs = [x for name in names for x in rows_of(data, name)["input"]]
    kind = model._adapter.kind

    def key(item: Any) -> Any:
        return repr(item) if isinstance(item, str | dict) else id(item)

    places = {key(x): place for place, x in enumerate(inputs)}

    def encode(item: Any) -> natpn.Encoded:
        return natpn.Encoded({"place": torch.tensor([places[key(item)]])})

    kind.encode, kind.batch_key = encode, lambda row: None
    kind.answer = lambda rows: [answers[int(row.tensors["place"])] for row in rows]
    return model


def live(model: natpn.NatPNModel) -> natpn.NatPNModel:
    """Makes a `replayed` model run its backbone from now on."""
    kind = model._adapter.kind
    del kind.encode, kind.batch_key, kind.answer
    return model


if __name__ == "__main__":
    given = arguments(__doc__, TASKS)
    for task in given.only:
        print(task, len(answers_of(given.data, task)), flush=True)
