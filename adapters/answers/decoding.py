"""Runs `generate` untouched, and hears at each step what the layers and the logits were."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from natpn_adapters.answers.summaries import DEPTHS, Tokens, at_depths, distributions, stacked
from natpn_adapters.hooked import repeated_blocks
from natpn_adapters.taps import first_tensor


class Decoded(NamedTuple):
    """An answer's token ids, without its end mark. `tokens` has a row for that too, if it came."""

    ids: list[int]
    tokens: Tokens
    # (4, W): the means over the prompt, or over the encoder's positions.
    inputs: Tensor


class Decoder:
    """Generates with a model, or follows it through given tokens, and reads the same in both."""

    def __init__(self, model: Any, settings: Mapping[str, Any]) -> None:
        self.model, self.settings = model, settings
        self.has_encoder: bool = model.config.is_encoder_decoder
        parts = (model.get_encoder(), model.get_decoder()) if self.has_encoder else (model, model)
        found = [repeated_blocks(part) for part in parts]
        if not all(found):
            raise ValueError(f"A {type(model).__name__} has no chain of blocks that could be read.")
        self.reading, self.writing = map(at_depths, found)

    def setting(self, name: str) -> Any:
        """The user's setting, or else the model's own."""
        return self.settings.get(name, getattr(self.model.generation_config, name, None))

    @property
    def end_marks(self) -> list[int]:
        marks = self.setting("eos_token_id")
        return [marks] if isinstance(marks, int) else list(marks or [])

    def generate(self, batch: Mapping[str, Tensor], **more: Any) -> list[Decoded]:
        """The model's answers to a batch. Without an encoder, it must be padded on the left."""
        from transformers import LogitsProcessorList

        steps = _Steps(self, len(next(iter(batch.values()))), batch.get("attention_mask"))
        with steps.listening():
            options = {"logits_processor": LogitsProcessorList([steps]), **more, **self.settings}
            if self.settings.get("max_new_tokens"):  # which wins, but with a notice in each batch
                options["max_length"] = None
            output = self.model.generate(**batch, **options)
        found = []
        for row, ids in enumerate(getattr(output, "sequences", output).tolist()):
            start = steps.starts[row]
            ids = ids[len(start) :] if ids[: len(start)] == start else ids  # Whisper cuts it itself
            ids = ids[: next((i for i, x in enumerate(ids) if x in self.end_marks), len(ids))]
            padding = options.get("pad_token_id", self.setting("pad_token_id"))
            while self.setting("stop_strings") and ids[-1:] == [padding]:
                ids.pop()
            own = steps.decoded(row, ids)
            if own is None:  # as when Whisper starts again at a timestamp
                one = {name: x[row : row + 1] for name, x in batch.items()}
                if not self.has_encoder:
                    start = start[-int(one["attention_mask"].sum()) :]
                own = self.follow(one, start, ids)
            found.append(own)
        return found

    def follow(self, one: Mapping[str, Tensor], start: list[int], ids: list[int]) -> Decoded:
        """Reads a given answer in one pass. `start` is the prompt, or the decoder's first tokens."""
        most = self.setting("max_new_tokens")
        ends = self.counts_end(ids) and not (most and len(ids) == most)
        count, limit = len(ids) + ends, getattr(self.model.config, "max_target_positions", None)
        count = min(count, limit - len(start) + 1) if limit else count
        given = torch.tensor([start + ids[: count - 1]], device=self.model.device)
        arguments: dict[str, Any] = {"input_ids": given}
        if self.has_encoder:
            arguments = {**one, "decoder_input_ids": given}
        elif "logits_to_keep" in signature(self.model.forward).parameters:
            arguments["logits_to_keep"] = count
        inputs, states = [given] * len(DEPTHS), [given] * len(DEPTHS)

        def on_input(place: int, output: Tensor) -> None:
            own = output if self.has_encoder else output[:, : len(start)]
            inputs[place] = _mean(own, one.get("attention_mask") if self.has_encoder else None)

        def on_answer(place: int, output: Tensor) -> None:
            states[place] = output[0, -count:].clone()

        with hearing(self.reading, on_input), hearing(self.writing, on_answer):
            logits = self.model(**arguments, use_cache=False).logits[0, -count:]
        log_probs, numbers = distributions(logits)
        chosen = torch.tensor(ids[:count], dtype=torch.long, device=logits.device)
        numbers[:, 0] = log_probs[:, self.end_marks].logsumexp(1)
        numbers[: len(chosen), 0] = log_probs.gather(1, chosen[:, None])[:, 0]
        tokens = Tokens(stacked(states).to(numbers.device), numbers)
        return Decoded(ids, tokens, stacked(inputs)[0])

    def counts_end(self, ids: list[int]) -> bool:
        """Whether the end mark is a token of this answer. A stop string ends one without a mark."""
        return not ids or bool(self.end_marks and not self.setting("stop_strings"))


class _Steps:
    """A logits processor that changes nothing, and files each step under the tokens that led to it.

    Beam search moves its rows about, so an answer's steps are looked up afterwards by its prefixes.
    Only the last step's whole distribution is held.
    """

    def __init__(self, decoder: Decoder, inputs: int, mask: Tensor | None) -> None:
        self.decoder, self.count, self.mask = decoder, inputs, mask
        self.starts: list[list[int]] = []
        self.is_broken = False
        self.inputs: dict[int, Tensor] = {}
        self.latest: dict[int, Tensor] = {}
        self.logits: Tensor | None = None
        self.log_probs = torch.zeros(0)
        # Per step: each row's states, and its numbers with the log probability of an end mark.
        self.steps: list[Tokens] = []
        # By input and hash of a prefix: the row that had it, and its last token's log probability.
        self.rows: dict[tuple[int, int], int] = {}
        self.chances: dict[tuple[int, int], float] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        def on_input(place: int, output: Tensor) -> None:
            if place not in self.inputs:
                self.inputs[place] = _mean(output[:: len(output) // self.count], self.mask)

        def on_answer(place: int, output: Tensor) -> None:
            self.latest[place] = output[:, -1].clone()

        def on_logits(_: int, output: Tensor) -> None:
            self.logits = output[:, -1].clone()

        decoder = self.decoder
        with (
            hearing(decoder.reading, on_input),
            hearing(decoder.writing, on_answer),
            hearing([decoder.model], on_logits),
        ):
            yield

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        beams, logits, self.logits = max(len(ids) // self.count, 1), self.logits, None
        self.starts = self.starts or ids[::beams].tolist()
        start = len(self.starts[0])
        self.is_broken |= logits is None or ids.shape[1] != start + len(self.steps)
        if logits is None or self.is_broken:
            return scores
        prefixes = ids[:, start:].tolist()
        keys = [_key(row // beams, own) for row, own in enumerate(prefixes)]
        if self.steps:
            parents = [self.rows[_key(row // beams, x[:-1])] for row, x in enumerate(prefixes)]
            chances = self.log_probs[parents, ids[:, -1].to(self.log_probs.device)]
            self.chances |= zip(keys, chances.tolist(), strict=True)
        self.rows |= {key: row for row, key in enumerate(keys)}
        self.log_probs, numbers = distributions(logits)
        numbers[:, 0] = self.log_probs[:, self.decoder.end_marks].logsumexp(1)
        states = stacked([self.latest[place] for place in range(len(DEPTHS))])
        self.steps.append(Tokens(states.to(numbers.device), numbers))
        return scores

    def decoded(self, owner: int, ids: list[int]) -> Decoded | None:
        """What was heard of this input's answer; None if some of its steps were not."""
        keys = [_key(owner, ids[:length]) for length in range(len(ids) + 1)]
        if self.is_broken or not all(key in self.rows for key in keys[:-1]):
            return None
        if ids and len(ids) == len(self.steps):
            self.chances[keys[-1]] = float(self.log_probs[self.rows[keys[-2]], ids[-1]])
        if ids and keys[-1] not in self.chances:
            return None
        ends = keys[-1] in self.rows and self.decoder.counts_end(ids)
        rows = [self.rows[key] for key in keys[: len(ids) + ends]]
        own = [(x.states[row], x.numbers[row]) for x, row in zip(self.steps, rows, strict=False)]
        states, numbers = map(torch.stack, zip(*own, strict=True))
        numbers[: len(ids), 0] = numbers.new_tensor([self.chances[key] for key in keys[1:]])
        inputs = stacked([self.inputs[place][owner] for place in range(len(DEPTHS))])
        return Decoded(ids, Tokens(states, numbers), inputs)


@contextmanager
def hearing(modules: Sequence[nn.Module], take: Callable[[int, Tensor], None]) -> Iterator[None]:
    """Hands each module's place and output to `take`, whenever it runs in this thread."""
    thread = threading.get_ident()

    def hook(place: int, _: nn.Module, __: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            found = first_tensor(getattr(output, "logits", output))
            assert found is not None
            take(place, found)

    with ExitStack() as hooks:
        for place, module in enumerate(modules):
            hooks.enter_context(module.register_forward_hook(partial(hook, place)))
        yield


def _key(owner: int, prefix: list[int]) -> tuple[int, int]:
    return owner, hash(tuple(prefix))


def _mean(output: Tensor, mask: Tensor | None) -> Tensor:
    """The (B, W) mean direction of the real positions. A sound's mask has more frames than they."""
    exact = torch.promote_types(output.dtype, torch.float32)
    weights: Tensor = 1 / output.norm(dim=-1, dtype=exact)
    if mask is not None:
        real = functional.adaptive_max_pool1d(mask[None].to(weights), output.shape[1])[0]
        weights = weights * real
    return (weights[..., None] * output).nan_to_num_().sum(1)


def check_generation(model: Any, settings: Mapping[str, Any], more: Sequence[str] = ()) -> None:
    """Raises at a setting that `generate` lacks, or under which it would not give one answer."""
    from transformers import GenerationConfig

    known = {*vars(GenerationConfig()), *vars(model.generation_config), *more}
    if unknown := [name for name in settings if name not in known]:
        raise ValueError(f"generation= has {unknown[0]!r}, which is no setting of generate.")
    count = settings.get("num_return_sequences", model.generation_config.num_return_sequences)
    if count not in (None, 1):
        raise ValueError(
            'A head judges one answer per input. Pass generation={"num_return_sequences": 1}, '
            'and score any others as {"prompt": ..., "answer": ...}.'
        )
    if kept := [x for x in settings if x.startswith(("output_", "return_")) and settings[x]]:
        raise ValueError(f"generation= has {kept[0]}, but only the text is given back. Drop it.")
