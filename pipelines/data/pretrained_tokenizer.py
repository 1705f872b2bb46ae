"""A Hugging Face model's own tokenizer. Read with `tokenizers`, since importing `transformers` imports frameworks."""

import hashlib
from pathlib import Path

import numpy as np

from pipelines.data.pretrained import INSTALL, Pretrained
from tpu_ray.core import InputError

_FILE = "tokenizer.json"


class PretrainedTokenizer:
    """A pretrained model's own tokenizer, behind the `Tokenizer` protocol."""

    def __init__(self, model: Pretrained) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise InputError(f"Tokenizing for {model.name} needs tokenizers on the driver: {INSTALL}") from None
        if _FILE not in model.files:
            raise InputError(
                f"The model {model.name} has no {_FILE}. Put it in a folder, and add one with "
                "AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
            )
        content = Path(model.folder, _FILE).read_bytes()
        try:
            self._tokenizer = Tokenizer.from_buffer(content)
        except Exception as error:  # It raises plain Exception.
            raise InputError(f"The {_FILE} of {model.name} can't be read: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.name = f"tokenizers:{hashlib.sha256(content).hexdigest()}"
        self.vocab_size: int = max(self._tokenizer.get_vocab().values(), default=0) + 1
        self.end_of_document = self._end_token(model)

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.uint32)

    def _end_token(self, model: Pretrained) -> int:
        token = model.settings("tokenizer_config.json").get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        found = self._tokenizer.token_to_id(token) if token else model.settings("config.json").get("eos_token_id")
        found = found[0] if isinstance(found, list) and found else found
        if not isinstance(found, int) or not 0 <= found < self.vocab_size:
            raise InputError(f"{model.name} has no token that ends a text. Is it a causal language model?")
        return found


def require_context(model: Pretrained, seq_len: int) -> None:
    """XLA clamps a position that is out of range, so a longer row would train without an error."""
    config = model.settings("config.json")
    most = config.get("max_position_embeddings") or config.get("n_positions")
    if isinstance(most, int) and seq_len > most:
        raise InputError(f"{model.name} takes at most {most} tokens a row, but seq_len is {seq_len}.")
