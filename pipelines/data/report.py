"""Tells the user what was read, so that a misreading shows before the slice is paid for."""

import json
from collections.abc import Callable, Sequence
from itertools import groupby

from pipelines.data.sources import SourceFile
from pipelines.data.splits import Splits, root_of
from tpu_ray.core.files import shown

_FILES_NAMED = 4
_PARTS_SHOWN = 4
_PART_CHARACTERS = 240


def describe_files(splits: Splits, how: str) -> list[str]:
    root = root_of([*splits.train, *splits.held_out, *splits.left_out])

    def named(sources: list[SourceFile]) -> str:
        more = f" and {len(sources) - _FILES_NAMED:,} more" * (len(sources) > _FILES_NAMED)
        return ", ".join(shown(own.location.removeprefix(root)) for own in sources[:_FILES_NAMED]) + more

    others = {"Held out": splits.held_out, "Left out": splits.left_out}
    lines = [f"  {title}: {named(sources)}" for title, sources in others.items() if sources]
    return [f"Data: {named(splits.train)} in {shown(root)}, read as {shown(how)}", *lines]


def describe_example(tokens: Sequence[int], counted: Sequence[bool], decode: Callable[[Sequence[int]], str]) -> str:
    parts, end = [], 0
    for is_counted, run in groupby(counted):
        start, end = end, end + len(list(run))
        text = decode(tokens[start:end])
        if len(text) > _PART_CHARACTERS:
            text = f"{text[: _PART_CHARACTERS // 2]} ... {text[-_PART_CHARACTERS // 2 :]}"
        text = json.dumps(text, ensure_ascii=False)[1:-1]  # On one line, with no control character.
        parts.append(f"[[{text}]]" if is_counted else text)
    more = " ..." * (len(parts) > _PARTS_SHOWN)
    return (
        f"  The loss counts the {sum(counted)} of {len(tokens)} tokens in [[ ]]: {''.join(parts[:_PARTS_SHOWN])}{more}"
    )
