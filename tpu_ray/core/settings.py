"""How messages spell a setting.

The library writes its own Python arguments, such as `checkpoint_dir`. An application whose users type something else
gives its spellings once, and the runtimes get them when they start.
"""

from collections.abc import Mapping

_spellings: dict[str, str] = {}


def setting(name: str) -> str:
    return _spellings.get(name, name)


def spellings() -> dict[str, str]:
    return dict(_spellings)


def use_spellings(by_name: Mapping[str, str]) -> None:
    global _spellings
    _spellings = dict(by_name)
