"""Keeps secrets out of logs, reports and artifacts."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

MASK = "***"

_URI_PASSWORD = re.compile(r"(://[^\s/:@]*:)([^\s/]+)(@)")
_QUERY_SECRET = re.compile(r"([?&;][\w-]{0,40}(?:password|pwd|token|secret|key|sig)\w{0,20}=)([^\s&;'\"]+)", re.I)
_SECRET_NAME = re.compile(r"(?:^|[_.-])(?:\w*token|\w*secret|\w*passw(?:or)?d|pass|apikey|auth)(?:$|[_.-])|_key$", re.I)
_ORDINARY_SETTING = re.compile(
    r"(?:label|target|text|input|image|data|run|sort|cache|rng)_key$|(?:pad|eos|bos|unk|mask)_token"
)
_TUNING_VARIABLE = re.compile(r"(?:JAX|XLA|TPU|LIBTPU|PJRT|MEGASCALE|OMP|TF_CPP)_|(?:LD_LIBRARY_|PYTHON)?PATH$")

# Masking a shorter value wherever it occurs would shred the log.
_SHORTEST_NAMED_SECRET = 4
_SHORTEST_POSSIBLE_SECRET = 8

_known: set[str] = set()


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_credential_name(name: str) -> bool:
    """Narrower, for config keys: `label_key` and `pad_token` are ordinary settings."""
    return is_secret_name(name) and not _ORDINARY_SETTING.search(name)


def remember(value: str) -> None:
    """Masks this value wherever `redact` meets it from now on."""
    _known.update(line for line in (value, *value.splitlines()) if len(line) >= _SHORTEST_NAMED_SECRET)


def remember_uri(uri: str) -> None:
    for match in (*_URI_PASSWORD.finditer(uri), *_QUERY_SECRET.finditer(uri)):
        remember(match[2])
        remember(unquote(match[2]))


def remember_env(env: Mapping[str, str]) -> None:
    """Any variable may be a secret, whatever its name, except the frameworks' own settings."""
    for name, value in env.items():
        remember_uri(value)
        if is_secret_name(name) or (len(value) >= _SHORTEST_POSSIBLE_SECRET and not _TUNING_VARIABLE.match(name)):
            remember(value)


def redact(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return _QUERY_SECRET.sub(rf"\1{MASK}", _URI_PASSWORD.sub(rf"\1{MASK}\3", text))


def redact_tree(value: Any) -> Any:
    """`redact` for every string in nested dicts and lists. Do this before escaping them as JSON or YAML."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, Mapping):
        return {key: redact_tree(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_tree(item) for item in value]
    return value
