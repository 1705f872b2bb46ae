"""How a gang tells its owner what is going on. Methods may be called from any thread, and must be quick."""

import logging
import re
import threading
from collections.abc import Sequence
from typing import Any

from tpu_ray.cluster.ray_internals import ray_prints_actor_output
from tpu_ray.core.errors import Diagnosis
from tpu_ray.core.messages import DeviceMemory
from tpu_ray.core.text import name_hosts
from tpu_ray.gang.output import thin

_log = logging.getLogger("tpu_ray")
_WARNING_WAIT_S = 0.5
# Gloo's greetings, the informational lines of XLA's native logger, and survivors' complaints about a peer.
_NOISE = re.compile(
    r"\[Gloo\]|I\d{4} [\d:.]+ +\d+ \S+\.(?:cc|h):|WARNING: All log messages before absl|.*connected peer ranks"
    r"|[EF]\d{4} .*coordination service|Additional GRPC error information|:UNKNOWN:Error received from peer"
    r"|.*GSPMD sharding propagation is going to be deprecated|.*\[c10d\] The hostname of the client socket cannot"
)


def is_noise(line: str) -> bool:
    return bool(_NOISE.match(line))


def marked(ranks: list[int], line: str) -> str:
    return f"[{name_hosts(ranks)}] {line}"


def worth_showing(lines: list[tuple[list[int], str]]) -> list[str]:
    return [marked(*line) for line in thin([(ranks, line) for ranks, line in lines if not is_noise(line)])]


class Observer:
    """As it is, it suits a script or a notebook."""

    def status(self, text: str) -> None:
        _log.warning("%s", text)

    def warning(self, diagnosis: Diagnosis) -> None:
        # This may be the watchdog's thread, which a paused terminal must not stop.
        thread = threading.Thread(target=_log.warning, args=["Warning: %s", diagnosis], daemon=True)
        thread.start()
        thread.join(_WARNING_WAIT_S)

    def output(self, lines: list[tuple[list[int], str]]) -> None:
        """Lines that runtimes printed, each with the ranks that printed it. This one may block."""
        shown = worth_showing(lines)
        if shown and not ray_prints_actor_output():
            print("\n".join(shown), flush=True)

    def memory(self, readings: Sequence[DeviceMemory]) -> None:
        """New readings, of some devices or of all."""

    def event(self, name: str, **fields: Any) -> None:
        """`runtime_started` (rank, pid), `report` (rank, step, metrics), `preflight` (variables, all_variables)."""
        if name == "preflight":
            _log.info("Variables by host:\n%s", fields["variables"])
