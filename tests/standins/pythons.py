"""A second Python environment, made in a moment from links to this one's packages."""

import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def python_with_only(folder, *names):
    """It has these distributions and what they require."""
    venv.create(folder, symlinks=True)
    [packages] = Path(folder).glob("lib/*/site-packages")
    waiting, seen = list(names), set()
    while waiting:
        found = distribution(waiting.pop())
        if found.name in seen:
            continue
        seen.add(found.name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
        required = map(Requirement, found.requires or ())
        waiting += [each.name for each in required if not each.marker or each.marker.evaluate({"extra": ""})]
    return str(Path(folder, "bin/python"))
