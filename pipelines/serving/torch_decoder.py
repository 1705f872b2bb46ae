"""A Hugging Face causal language model of any other architecture, with transformers on the CPU."""

from collections.abc import Sequence
from typing import Any

import jinja2
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipelines.data.chat import Messages
from pipelines.serving.batching import Feed, Step
from pipelines.serving.vocabulary import NO_TEMPLATE
from tpu_ray.core import InputError


class TorchDecoder:
    """A `Decoder`, and its `Vocabulary`. Requests take turns token by token, each with a forward pass of its own."""

    def __init__(self, folder: str) -> None:
        safely: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, **safely)
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True, **safely)
        ends = self._model.generation_config.eos_token_id
        self.ends = ends if isinstance(ends, list) else [ends]
        self._slots: dict[int, tuple[list[int], Any]] = {}

    def encode(self, prompt: str) -> list[int]:
        return list(self._tokenizer.encode(prompt, verbose=False))

    def encode_chat(self, messages: Messages) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InputError(NO_TEMPLATE)
        try:
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise InputError(f"the model's chat template refuses these messages: {str(error)[:300]}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def advance(self, step: Step) -> list[int]:
        self._slots = {feed.slot: self._slots[feed.slot] for feed in step.feeds if feed.start}
        return [self._next_token(feed) for feed in step.feeds]

    @torch.inference_mode()
    def _next_token(self, feed: Feed) -> int:
        """A model that gives no cache reads all of its text again."""
        before, cache = self._slots.get(feed.slot, ([], None))
        tokens, given = before + feed.tokens, {} if cache is None else {"past_key_values": cache}
        mask = torch.ones(1, len(tokens), dtype=torch.long)
        outputs = self._model(
            torch.tensor([feed.tokens if given else tokens]), attention_mask=mask, use_cache=True, **given
        )
        self._slots[feed.slot] = tokens, outputs.get("past_key_values")
        return feed.choose(outputs.logits[0, -1].float().numpy())
