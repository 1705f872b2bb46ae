"""How messages spell a setting.

The library writes its own Python arguments, such as `checkpoint_dir`. An application whose users type something else
gives its spellings once, and the runtimes get them when they start.
"""

import re
from collections.abc import Mapping

OPTION_SPELLINGS = {
    "env=": "--env",
    "python=": "--python",
    "tpu_ray.emulate()": "--cluster emulate",
}
"""For the commands that take options."""

_spellings: dict[str, str] = {}


def setting(name: str) -> str:
    return _spellings.get(name, name)


def respelled(text: str) -> str:
    """For advice that is written before the application is known. Its settings stand in backticks."""
    return re.sub(r"`([^`]+)`", lambda quoted: f"`{setting(quoted[1])}`", text)


def spellings() -> dict[str, str]:
    return dict(_spellings)


def use_spellings(by_name: Mapping[str, str]) -> None:
    global _spellings
    _spellings = dict(by_name)
