"""Decides how a model reads texts, from what the caller and the model's own files say."""

from numbers import Integral
from typing import Any

from natpn_adapters.hub import HubError
from natpn_adapters.hugging_face import origins, sentences, texts
from natpn_adapters.hugging_face.sentences import Sentence
from natpn_head.basics.notices import warn

LONG_TEXTS = ("truncate", "chunk")


def sentence_of(model: Any, origin: origins.Origin | None, has_pooling: bool) -> Sentence:
    """For a model that was loaded by the caller, as a bare transformer."""
    if origin is None:
        return Sentence()
    modules = []
    try:
        modules = sentences.modules_of(origin.root)
        return sentences.from_files(origin.root, modules, whole=False)
    except HubError as error:
        if modules and not has_pooling:
            raise
        warn_of_unknown_pooling(error)
        return Sentence()


def warn_of_unknown_pooling(error: HubError) -> None:
    """Not an error: most models have none, and transformers never caches the answer."""
    warn(
        f"{error} If this is a sentence-transformers model, its own pooling and length limit are "
        "not used."
    )


def text_plan(
    model: Any,
    tokenizer: Any,
    sentence: Sentence,
    prompt: str | None = None,
    max_length: int | None = None,
    long_texts: str = "truncate",
) -> dict[str, Any]:
    """What is saved with the head. Defaults are left out, as older heads lack them."""
    most = texts.positions_of(model)
    if long_texts not in LONG_TEXTS:
        raise ValueError(f"long_texts={long_texts!r} is unknown; use one of {LONG_TEXTS}.")
    if not isinstance(prompt, str | None):
        raise ValueError(f"prompt is a {type(prompt).__name__}; give the text to put first.")
    if max_length is not None and not (isinstance(max_length, Integral) and 0 < max_length <= most):
        raise ValueError(
            f"max_length={max_length!r} is not valid: this model takes up to {most:,} tokens. To read "
            'more of a text, use long_texts="chunk".'
        )
    if prompt and sentence.prompts.get(prompt):
        warn(
            f"prompt={prompt!r} is put before each text as it stands. For this model's prompt of "
            f"that name, pass prompt={sentence.prompts[prompt]!r}."
        )
    own = sentence.max_length or getattr(tokenizer, "model_max_length", most)
    chosen = {
        "prompt": sentence.prompt if prompt is None else prompt,
        "chunks": long_texts == "chunk",
        "lower_case": sentence.lower_case,
    }
    limit = int(max_length or min(most, own if own > 0 else most))
    if chosen["chunks"] and limit == texts.NO_LIMIT:
        raise ValueError("This model states no length limit. Give the windows' size: max_length=.")
    return {"max_length": limit} | {name: value for name, value in chosen.items() if value}
