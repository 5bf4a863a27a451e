"""Tells a model that failed on one request from one that can no longer answer any."""

import logging
from typing import Any

import torch

from natpn_head.predictor import Predictor
from natpn_head.serving.answers import Answer, Question, is_bad_input

log = logging.getLogger("uvicorn.error")


class Health:
    """Checks the model after each failure. Call its methods from the thread that predicts.

    After an assert on a GPU, for one, every call fails until the process is restarted.
    """

    def __init__(self, model: Predictor, device: torch.device) -> None:
        self._model, self._device = model, device
        self._good_input: list[Any] = []
        self.is_broken = False

    def observe(self, questions: list[Question], answers: list[Answer | Exception]) -> None:
        """Keeps an input that was answered in this round, and checks the model if it failed."""
        for question, found in zip(questions, answers, strict=True):
            if isinstance(found, Answer):
                self._good_input, self.is_broken = question.inputs[:1], False
        if any(isinstance(found, Exception) and not is_bad_input(found) for found in answers):
            self.check()

    def check(self) -> None:
        """Sets `is_broken` if the device fails, or the model does on an input that it once took."""
        try:
            torch.ones(1, device=self._device).item()
            if self._good_input:
                self._model.predict(self._good_input, progress=False)
        except Exception:
            if not self.is_broken:
                log.exception("The model no longer answers. Restart the server.")
            self.is_broken = True
        else:
            self.is_broken = False
