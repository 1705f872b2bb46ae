"""Lets paths, URIs and variables be typed as they are, although Hydra's grammar gives their characters meanings."""

import re

_TEXT_KEYS = re.compile(
    r"\+{0,2}(data\.(path|eval_path|cache_dir|text_field)|checkpoint\.dir|train\.init_from|resume|mlflow\.\w+"
    r"|runtime\.python|hydra\.run\.dir|cluster)"
)
_OPEN_KEYS = re.compile(r"\+{0,2}((?:runtime\.env|timeouts|extra)\.[\w.]+)")
_SWEEP_FLAGS = {"-m", "--multirun"}


def _quoted(value: str) -> str:
    # Backslashes are special only before a quote.
    return "'" + re.sub(r"(\\*)('|$)", lambda found: 2 * found[1] + (r"\'" if found[2] else ""), value) + "'"


def as_hydra_takes_them(arguments: list[str]) -> list[str]:
    sweeping = bool(_SWEEP_FLAGS & set(arguments))
    rewritten = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        is_open = _OPEN_KEYS.fullmatch(key)
        is_text = _TEXT_KEYS.fullmatch(key) or (is_open and is_open[1].startswith("runtime."))
        left_to_hydra = value == "null" or re.fullmatch(r"(['\"]).*\1", value) or (sweeping and "," in value)
        if equals and is_text and not left_to_hydra:
            value = _quoted(value)
        rewritten.append(f"{'++' + is_open[1] if is_open else key}{equals}{value}")
    # Hydra refuses the overrides that follow a flag, if others came before it.
    return sorted(rewritten, key=lambda argument: argument not in _SWEEP_FLAGS)
