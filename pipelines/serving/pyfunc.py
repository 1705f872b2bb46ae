"""Loads a stored model into this process. `mlflow.pyfunc.load_model` comes here."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pipelines.serving.request import Completion, Request
from pipelines.serving.stored import HUGGING_FACE, Manifest


class LanguageModel(Protocol):
    """What serving needs from a loaded model."""

    def generate(self, request: Request) -> Completion: ...


def load(folder: Path) -> LanguageModel:
    if Manifest.read(folder).kind == HUGGING_FACE:
        from pipelines.serving.hf_model import HuggingFaceModel

        return HuggingFaceModel(folder)
    import jax

    from pipelines.serving.reference_model import ReferenceModel

    return ReferenceModel(folder, jax.local_devices()[:1])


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
