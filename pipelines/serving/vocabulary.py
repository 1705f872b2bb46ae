"""A served model's text as tokens and back."""

from collections.abc import Collection, Sequence
from typing import Protocol

from pipelines.data.chat import Messages
from pipelines.data.pretrained import Pretrained
from pipelines.data.pretrained_tokenizer import PretrainedTokenizer
from pipelines.data.tokenizer import ByteTokenizer
from tpu_ray.core import InputError

NO_TEMPLATE = "This model has no chat template. Use /v1/completions."


class Vocabulary(Protocol):
    """The side of a model that needs no device."""

    @property
    def ends(self) -> Collection[int]:
        """The tokens that end a text."""

    def encode(self, prompt: str) -> list[int]: ...

    def encode_chat(self, messages: Messages) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens."""


class Bytes:
    """Of `jax_lm` and `torch_lm`."""

    ends = (ByteTokenizer.end_of_document,)

    def encode(self, prompt: str) -> list[int]:
        return list(prompt.encode())

    def encode_chat(self, messages: Messages) -> list[int]:
        raise InputError(NO_TEMPLATE)

    def decode(self, tokens: Sequence[int]) -> str:
        return ByteTokenizer().decode(tokens)


class OwnTokenizer:
    """The tokenizer and the chat template that fine-tuning uses."""

    def __init__(self, model: Pretrained) -> None:
        self._tokenizer = PretrainedTokenizer(model)
        self.ends = self._tokenizer.end_tokens(model)

    def encode(self, prompt: str) -> list[int]:
        return [*self._tokenizer.start, *self._tokenizer.encode(prompt).tolist()]

    def encode_chat(self, messages: Messages) -> list[int]:
        if self._tokenizer.template is None:
            raise InputError(NO_TEMPLATE)
        return list(self._tokenizer.encode(self._tokenizer.template.prompt(messages)).tolist())

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)
