"""A Hugging Face model's own tokenizer. Read with `tokenizers`, since importing `transformers` imports frameworks."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pipelines.data.chat import ChatTemplate
from pipelines.data.pretrained import CONFIG, Pretrained
from tpu_ray.core import InputError

_FILE = "tokenizer.json"
_SETTINGS, _GENERATION = "tokenizer_config.json", "generation_config.json"
_TEMPLATE_FILE = "chat_template.jinja"


class PretrainedTokenizer:
    """A pretrained model's own tokenizer, behind the `Tokenizer` protocol."""

    def __init__(self, model: Pretrained) -> None:
        from tokenizers import Tokenizer  # Not at the top, since most runs never need it.

        if _FILE not in model.files:
            raise InputError(
                f"The model {model.name} has no {_FILE}. Put it in a folder, and add one with "
                "AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
            )
        content = model.read(_FILE)
        try:
            self._tokenizer = Tokenizer.from_buffer(content)
        except Exception as error:  # It raises plain Exception.
            raise InputError(f"The {_FILE} of {model.name} can't be read: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.name = f"tokenizers:{hashlib.sha256(content).hexdigest()}"
        self.vocab_size: int = max(self._tokenizer.get_vocab().values(), default=0) + 1
        self.end_of_document = self._end_token(model)
        self.template = self._template(model)
        added = self._tokenizer.encode("a")
        self.start: list[int] = added.ids[: added.special_tokens_mask.index(0) if 0 in added.special_tokens_mask else 0]
        """What the tokenizer puts before a text."""

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.uint32)

    def encode_spans(self, text: str, spans: Sequence[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and for each whether it has a part in one of these spans of characters."""
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoded.offsets, np.int64).reshape(-1, 2).T
        inside = np.zeros(len(starts), bool)
        for start, end in spans:
            inside |= (starts < end) & (ends > start)
        return np.array(encoded.ids, np.uint32), inside

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=skip_special_tokens))

    def end_tokens(self, model: Pretrained) -> list[int]:
        """The model's own, and those with which training ends a text and an assistant's turn.

        A base model's config may well lack the last, though its template has it.
        """
        stated = (model.settings(_GENERATION) or model.settings(CONFIG)).get("eos_token_id")
        ends = [*(stated if isinstance(stated, list) else [stated]), self.end_of_document]
        if self.template:
            with suppress(InputError):
                turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
                tokens, counted = self.encode_spans(*self.template.with_answers(turns, None))
                closing = [own for own in tokens[counted].tolist() if self.decode([own]) in self.template.turn_ends]
                ends += closing[-1:]
        return [end for end in dict.fromkeys(ends) if end is not None]

    def _end_token(self, model: Pretrained) -> int:
        token = _content(model.settings(_SETTINGS).get("eos_token"))
        found = self._tokenizer.token_to_id(token) if token else model.settings(CONFIG).get("eos_token_id")
        found = found[0] if isinstance(found, list) and found else found
        if not isinstance(found, int) or not 0 <= found < self.vocab_size:
            raise InputError(f"{model.name} has no token that ends a text. Is it a causal language model?")
        return found

    def _template(self, model: Pretrained) -> ChatTemplate | None:
        settings = model.settings("special_tokens_map.json") | model.settings(_SETTINGS)
        source = model.read(_TEMPLATE_FILE).decode() if _TEMPLATE_FILE in model.files else settings.get("chat_template")
        if isinstance(source, list):
            source = next((own["template"] for own in source if own["name"] == "default"), None)
        if not source:
            return None
        named = {name: _content(token) for name, token in settings.items() if name.endswith("_token")}
        special = [token.content for token in self._tokenizer.get_added_tokens_decoder().values() if token.special]
        ends = (self.decode([self.end_of_document]), *(token for token in special if token in source))
        return ChatTemplate(source, {name: token for name, token in named.items() if isinstance(token, str)}, ends)


def settings_as_trained(model: Pretrained) -> dict[str, dict[str, Any]]:
    """JSON files for a tuned model, by name, so that other programs tokenize and stop as it has learnt to."""
    return {
        # transformers 5 builds a named class's rules anew, and they may differ from those of tokenizer.json.
        _SETTINGS: model.settings(_SETTINGS) | {"tokenizer_class": "PreTrainedTokenizerFast"},
        _GENERATION: model.settings(_GENERATION) | {"eos_token_id": PretrainedTokenizer(model).end_tokens(model)},
    }


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
