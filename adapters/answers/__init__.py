"""task="answers": transformers models that write, extract, tag, transcribe or detect."""

from natpn_adapters.answers.adapter import AnswerAdapter

__all__ = ["AnswerAdapter"]
