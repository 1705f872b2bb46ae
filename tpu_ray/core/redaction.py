"""Keeps secrets out of logs, reports and artifacts."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

MASK = "***"

_URI_PASSWORD = re.compile(r"(://[^\s/:@]*:)([^\s/]+)(@)")
_QUERY_SECRET = re.compile(r"([?&;][\w-]{0,40}(?:password|pwd|token|secret|key|sig)\w{0,20}=)([^\s&;'\"]+)", re.I)
_SECRET_NAME = re.compile(r"(?:^|[_.-])(?:\w*token|\w*secret|\w*passw(?:or)?d|pass|apikey|auth)(?:$|[_.-])|_key$", re.I)
_ORDINARY_SETTING = re.compile(
    r"(?:label|target|text|input|image|data|run|sort|cache|rng)_key$|(?:pad|eos|bos|unk|mask)_token|token_dtype$"
)
_TUNING_VARIABLE = re.compile(r"(?:JAX|XLA|TPU|LIBTPU|PJRT|MEGASCALE|OMP|TF_CPP)_|(?:LD_LIBRARY_|PYTHON)?PATH$")
# Such as RAY_AUTH_MODE and HF_TOKEN_PATH, which only speak of a secret.
_PLAIN_NAME = re.compile(
    r"(?:^|[_.-])(?:name|project|entity|mode|level|region|zone|bucket|type|address|endpoint)$", re.I
)
_PATH_NAME = re.compile(r"(?:^|[_.-])(?:dir|home|path|file|sock)$", re.I)
_OTHER_SECRET_VARIABLE = re.compile(r"_(?:PAT|PWD|CREDENTIALS?|PASSPHRASE|DSN)$|WEBHOOK|_KEY_(?!ID)", re.I)
_URI = re.compile(r"[a-z][a-z0-9+.-]*://\S*", re.I)
_URI_TOKEN = re.compile(r"https?://([^\s/:@]{16,})@")
_KEY_IN_URL = re.compile(r"[/=]((?=[\w-]*[A-Z\d])[\w:-]{20,})(?=$|[/?&])")
_PATH = re.compile(r"(?:~|\.{0,2})/[a-z.][\w.-]{0,14}(?:/.*)?")
_SWITCH_OR_COUNT = re.compile(r"true|false|none|null|auto|enabled|disabled|\d{1,6}", re.I)
_OPTION = re.compile(r"(-{0,2}|\+{1,2})([A-Za-z][\w.-]*)(?:=(.*))?", re.S)

# Masking a shorter value wherever it occurs would shred the log.
_MIN_NAMED_SECRET = 4
_MIN_GUESSED_SECRET = 6
_MIN_POSSIBLE_SECRET = 8

_known: set[str] = set()


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_credential_name(name: str) -> bool:
    """Narrower, for config keys: `label_key` and `pad_token` are ordinary settings."""
    return is_secret_name(name) and not _ORDINARY_SETTING.search(name)


def remember(value: str) -> None:
    """Masks this value wherever `redact` meets it from now on."""
    _known.update(line for line in (value, *value.splitlines()) if len(line) >= _MIN_NAMED_SECRET)


def remember_all(secrets: Iterable[str]) -> None:
    for secret in secrets:
        remember(secret)


def remember_uri(uri: str) -> None:
    remember_all(secrets_in_uri(uri))


def remember_env(env: Mapping[str, str]) -> None:
    remember_all(secrets_in_env(env))


def secrets_in_uri(uri: str) -> Iterator[str]:
    for match in (*_URI_PASSWORD.finditer(uri), *_QUERY_SECRET.finditer(uri)):
        yield from (match[2], unquote(match[2]))
    yield from _URI_TOKEN.findall(uri)


def secrets_in_env(env: Mapping[str, str]) -> Iterator[str]:
    """Of variables given for the job. Any may be a secret, whatever its name, unless it is plainly something else."""
    for name, value in env.items():
        yield from secrets_in_uri(value)
        yield from _KEY_IN_URL.findall(value) if value.startswith(("http://", "https://")) else ()
        if _names_secret_variable(name):
            if not _SWITCH_OR_COUNT.fullmatch(value) or "pass" in name.lower():
                yield value
        elif len(value) >= _MIN_POSSIBLE_SECRET and not (
            _TUNING_VARIABLE.match(name) or _PLAIN_NAME.search(name) or _is_location(name, value)
        ):
            yield value


def secrets_in_config(tree: Any, name: str = "") -> Iterator[str]:
    """Passwords in URIs, and the values of keys that are named like secrets, wherever they are."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            # Variables have rules of their own.
            yield from (
                secrets_in_env(value) if (name, key) == ("runtime", "env") else secrets_in_config(value, str(key))
            )
    elif isinstance(tree, list):
        for item in tree:
            yield from secrets_in_config(item, name)
    elif isinstance(tree, str):
        yield from secrets_in_uri(tree)
        if is_credential_name(name):
            yield tree


def inherited_secrets(env: Mapping[str, str]) -> Iterator[str]:
    """Of a machine's own variables, most of which are harmless, so that only a name can tell."""
    for name, value in env.items():
        yield from secrets_in_uri(value)
        if _names_secret_variable(name) and _could_be_secret(value):
            yield value


def secrets_in_arguments(arguments: Sequence[str]) -> Iterator[str]:
    """Of a command line, as in `--hf-token VALUE`, `--api_key=VALUE` or `wandb.token=VALUE`."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        yield from secrets_in_uri(argument)
        if option := _OPTION.fullmatch(argument):
            dashes, name, value = option.groups()
            if value is None and dashes and not following.startswith("--"):
                value = following
            name = name.replace("-", "_").lower()
            if (
                value
                and _names_secret_variable(name)
                and not _ORDINARY_SETTING.search(name)
                and _could_be_secret(value)
            ):
                yield value


def _names_secret_variable(name: str) -> bool:
    is_plain = _PLAIN_NAME.search(name) or _PATH_NAME.search(name)
    return bool(is_secret_name(name) or _OTHER_SECRET_VARIABLE.search(name)) and not is_plain


def _is_location(name: str, value: str) -> bool:
    if _URI.fullmatch(value) or _PATH.fullmatch(value) or (_PATH_NAME.search(name) and re.search(r"[/.]", value)):
        return True
    # MLflow also takes `databricks` and `file:./mlruns` for a URI.
    return name.upper().endswith(("_URI", "_URL")) and not any(mark in value for mark in "@=")


def _could_be_secret(value: str) -> bool:
    return len(value) >= _MIN_GUESSED_SECRET and not _SWITCH_OR_COUNT.fullmatch(value)


def redact(text: str) -> str:
    for secret in sorted(_known.copy(), key=len, reverse=True):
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
