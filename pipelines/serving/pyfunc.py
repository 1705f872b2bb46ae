"""Loads a stored model into this process. `mlflow.pyfunc.load_model` comes here."""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from pipelines.serving.batching import Batcher
from pipelines.serving.loading import StoredModel
from pipelines.serving.request import Completion, Request


class LanguageModel:
    """Answers one request at a time, with no server."""

    def __init__(self, model: StoredModel) -> None:
        self._context, self._lock = model.manifest.context, threading.Lock()
        self._vocabulary, self._decoder = model.in_this_process()

    def generate(self, request: Request) -> Completion:
        batcher, generation = Batcher(self._context), request.generation(self._vocabulary, self._context)
        batcher.add(generation)
        with self._lock:  # MLflow's server calls from several threads, and there is one cache.
            while step := batcher.next_step():
                batcher.take(step, self._decoder.advance(step))
        return Completion.of(generation)


def load(folder: Path) -> LanguageModel:
    return LanguageModel(StoredModel.open(str(folder.absolute())))


class _Predictor:
    """The object that MLflow's pyfunc flavor calls."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[str]:
        # MLflow fills in the signature's default, 0, which stands for none given.
        most = int((params or {}).get("max_new_tokens", 0)) or None
        # The signature has one column. Given in a dict, it may arrive as a list in a single cell.
        prompts = [prompt for cell in np.asarray(model_input, object).flat for prompt in np.asarray(cell, object).flat]
        return [self._model.generate(Request(prompt, most)).text for prompt in prompts]


def _load_pyfunc(path: str) -> _Predictor:
    return _Predictor(load(Path(path)))
