"""Inherited variables that break `torch_xla.launch`.

Each of its children fills in only those that are unset, so an inherited one gives them all the same chip or port.
"""

import os
import re
from collections.abc import Collection

from tpu_ray.frameworks.protocol import RuntimeConfig

# With the variable, if any, that tells the same about a whole host and that `launch` builds on.
PER_PROCESS = {
    "TPU_PROCESS_BOUNDS": "TPU_HOST_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "TPU_CHIPS_PER_HOST_BOUNDS",
    "CLOUD_TPU_TASK_ID": "TPU_WORKER_ID",
    "TPU_PROCESS_ADDRESSES": "TPU_WORKER_HOSTNAMES",
    "TPU_PROCESS_PORT": None,
    "TPU_VISIBLE_CHIPS": None,
}


class Inherited:
    """Never clears what the user gave, or what the script has changed since."""

    def __init__(self, config: RuntimeConfig) -> None:
        names = (PER_PROCESS.keys() & os.environ.keys()) - config.user_variables
        self._values = {name: os.environ[name] for name in names}
        # A script that stays one process needs these. A list of chips gets here only if the slice is part of a VM.
        self._needed = {"TPU_VISIBLE_CHIPS"}
        if config.shape.generation.name == "tpu7x":
            self._needed |= {"TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT"}

    def clear_for_script(self) -> None:
        self._clear(self._values.keys() - self._needed)

    def clear_for_launch(self) -> None:
        self._clear(self._values)

    def _clear(self, names: Collection[str]) -> None:
        for name in names:
            if os.environ.get(name) != self._values[name]:
                continue
            value = os.environ.pop(name)
            # Without metadata, it may be all that the host knows of its slice.
            if (for_host := PER_PROCESS[name]) and value and os.environ.get("TPU_SKIP_MDS_QUERY"):
                os.environ.setdefault(for_host, re.sub(r":\d+(?=,|$)", "", value))
