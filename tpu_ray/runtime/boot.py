"""Run as a file by the runtime's Python, which need not have tpu_ray or cloudpickle installed."""

import json
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _Borrowed:
    """Finds a few pure-Python packages in the actor's environment, without exposing the rest of it."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


if __name__ == "__main__":
    sys.meta_path.insert(0, _Borrowed(json.loads(sys.argv[2])))

    from tpu_ray.runtime.fork_server import main

    main(int(sys.argv[1]))
