"""A stored Hugging Face causal language model, on the CPU."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from pipelines.serving.request import Completion, Request
from pipelines.serving.stored import Manifest
from tpu_ray.core import InputError


class HuggingFaceModel:
    """Generates text from an exported transformers model, on the CPU."""

    def __init__(self, folder: Path) -> None:
        self._context = Manifest.read(folder).context
        safely: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, **safely)
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True, **safely)
        stored = self._model.generation_config
        ends = stored.eos_token_id
        # The rest of what is stored, such as a repetition penalty, would change the greedy choice.
        kept: dict[str, Any] = {"eos_token_id": ends, "pad_token_id": stored.pad_token_id}
        self._model.generation_config = GenerationConfig(**kept)  # type: ignore[no-untyped-call]
        self._ends = [end for end in (ends if isinstance(ends, list) else [ends]) if end is not None]

    def generate(self, request: Request) -> Completion:
        prompt = self._tokenizer.encode(request.prompt, verbose=False)
        if not prompt:
            raise InputError("The model's tokenizer finds no token in the prompt.")
        count = request.new_tokens(len(prompt), self._context)
        inputs = torch.tensor([prompt])
        tokens = self._model.generate(
            inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, do_sample=False, num_beams=1
        )[0].tolist()
        ended = tokens[-1] in self._ends
        # Decoded with the prompt, since some tokenizers drop the space that a text begins with.
        whole, before = (
            self._tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for part in (tokens[:-1] if ended else tokens, prompt)
        )
        return Completion(whole[len(before) :], len(tokens) - len(prompt) - ended, "stop" if ended else "length")
