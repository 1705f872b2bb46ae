"""What a client may ask on the plain route, and what it gets."""

import json
from dataclasses import dataclass

from pipelines.serving.batching import Generation, Sampling
from pipelines.serving.vocabulary import Vocabulary
from tpu_ray.core import InputError

DEFAULT_NEW_TOKENS = 32
MAX_NEW_TOKENS = 2048
MAX_BODY_BYTES = 2**20

_EXAMPLE = 'Send a JSON object such as {"prompt": "import ", "max_new_tokens": 20}.'


class TooLarge(InputError):
    """A request's body is over the limit."""


@dataclass(frozen=True)
class Completion:
    """The answer to a request."""

    text: str
    """What follows the prompt."""
    tokens: int
    finish_reason: str
    """stop: the model ended the text. length: it was cut off."""

    @classmethod
    def of(cls, generation: Generation) -> "Completion":
        return cls(generation.text, len(generation.new) - generation.ended_itself, str(generation.finish_reason))


@dataclass(frozen=True)
class Request:
    """A prompt to continue, checked."""

    prompt: str
    max_new_tokens: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str) or not self.prompt:
            raise InputError(f"prompt must be a string that is not empty. {_EXAMPLE}")
        if self.max_new_tokens is not None and (type(self.max_new_tokens) is not int or self.max_new_tokens < 1):
            raise InputError("max_new_tokens must be a whole number above 0.")
        try:
            self.prompt.encode()
        except UnicodeEncodeError:
            raise InputError("prompt is not valid Unicode: it holds half of a surrogate pair.") from None

    @classmethod
    def parse(cls, body: bytes) -> "Request":
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError):
            raise InputError(f"The body is not JSON. {_EXAMPLE}") from None
        if not isinstance(fields, dict):
            raise InputError(f"The body is not a JSON object. {_EXAMPLE}")
        if unknown := [name for name in fields if name not in ("prompt", "max_new_tokens")]:
            raise InputError(f"There is no field {unknown[0][:80]!r}. {_EXAMPLE}")
        return cls(fields.get("prompt", ""), fields.get("max_new_tokens"))

    def generation(self, vocabulary: Vocabulary, context: int) -> Generation:
        """It is greedy."""
        if not (prompt := vocabulary.encode(self.prompt)):
            raise InputError("The model's tokenizer finds no token in the prompt.")
        return Generation(vocabulary, prompt, self.new_tokens(len(prompt), context), Sampling())

    def new_tokens(self, prompt_tokens: int, context: int) -> int:
        """How many tokens to generate at most."""
        room = context - prompt_tokens
        if room < 1:
            raise TooLarge(f"The prompt has {prompt_tokens} tokens, and this model takes at most {context - 1}.")
        if (self.max_new_tokens or 0) > room:
            raise TooLarge(
                f"This model's context is {context} tokens and the prompt has {prompt_tokens}, "
                f"so max_new_tokens can be at most {room}."
            )
        if (self.max_new_tokens or 0) > MAX_NEW_TOKENS:
            raise TooLarge(f"max_new_tokens can be at most {MAX_NEW_TOKENS}.")
        return self.max_new_tokens or min(DEFAULT_NEW_TOKENS, room)
