"""Tells the user's own frames from those of libraries."""

import re
from itertools import groupby

_INSTALLED = re.compile(r"(?:site|dist)-packages/(\w+)")
_STANDARD = re.compile(r"/lib/python3[\d.]*/|^<frozen ")
_FRAME = re.compile(r'^  File "(.*)", line \d+.*\n(?:    .*\n)*', re.M)
_FRAMES = re.compile(f"(?:{_FRAME.pattern})+", re.M)
_OWN_FRAMES_KEPT = 2


def package_of(path: str) -> str | None:
    """The installed package that a file belongs to."""
    return found[1] if (found := _INSTALLED.search(path)) else None


def is_the_users_file(path: str) -> bool:
    return not _INSTALLED.search(path) and not _STANDARD.search(path)


def condensed(text: str) -> str:
    """Of each traceback in it, only the user's last frames stay; or the very last, if none is the user's."""

    def condense(run: re.Match[str]) -> str:
        frames = list(_FRAME.finditer(run[0]))
        kept = [frame for frame in frames if is_the_users_file(frame[1])][-_OWN_FRAMES_KEPT:] or frames[-1:]
        groups = ((is_kept, list(group)) for is_kept, group in groupby(frames, kept.__contains__))
        return "".join(
            "".join(frame[0] for frame in group)
            if is_kept
            else f"  [{len(group)} more frame{'s' * (len(group) > 1)}]\n"
            for is_kept, group in groups
        )

    return _FRAMES.sub(condense, text)
