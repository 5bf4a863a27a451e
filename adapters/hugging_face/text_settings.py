"""Decides how a model reads texts, from what the caller and the model's own files say."""

from numbers import Integral
from typing import Any

from natpn_adapters.hub import HubError
from natpn_adapters.hugging_face import origins, sentences, texts
from natpn_adapters.hugging_face.sentences import Sentence
from natpn_head.basics.choices import LONG_TEXTS, check_choice
from natpn_head.basics.notices import warn


def sentence_of(origin: origins.Origin | None, has_pooling: bool) -> Sentence:
    """The pooling and length limit of a transformer that the caller loaded, from its files."""
    if origin is None:
        return Sentence()
    modules = []
    try:
        modules = sentences.modules_of(origin.root)
        return sentences.from_files(origin.root, modules, whole=False)
    except HubError as error:
        if modules and not has_pooling:
            raise
        return Sentence(unanswered=str(error))


def check_unknown_pooling(model: Any, origin: origins.Origin | None, cause: str) -> None:
    """Refuses to guess the pooling of what may be a sentence-transformers model.

    That library saves a bare transformer, so a checkpoint with an output layer is not one of its.
    """
    stated = next(iter(model.config.architectures or []), "")
    has_output_layer = "For" in stated or "LMHead" in stated
    # Some sentence encoders kept the stated class of the language model that they started from.
    if stated.endswith(("ForMaskedLM", "ForCausalLM")) and origin is not None:
        has_output_layer = not origins.is_saved_bare(origin.weights, model.base_model_prefix)
    if not has_output_layer:
        raise HubError(
            f"{cause} It is unknown whether this is a sentence-transformers model with a "
            'pooling of its own. To go on without the Hub, say which: pooling="mean", "cls" or "last".'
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
    check_choice("long_texts", long_texts, LONG_TEXTS)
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
