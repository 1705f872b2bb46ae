"""Where a run's time went."""

import time
from typing import Literal, get_args

Use = Literal["training", "startup", "compiling", "saving", "snapshots", "recovering", "repeated", "evaluating"]


class Goodput:
    """Adds up seconds by what they were used for."""

    def __init__(self) -> None:
        self.seconds: dict[Use, float] = dict.fromkeys(get_args(Use), 0.0)
        self._booked_until = time.monotonic()

    def book(self, use: Use) -> None:
        """All the time since the last booking. Only afterwards is it known whether a wait ended in a step."""
        now = time.monotonic()
        self.seconds[use] += max(0, now - self._booked_until)
        self._booked_until = max(now, self._booked_until)

    def book_part(self, use: Use, seconds: float) -> None:
        """Time that the hosts have measured, which is taken out of the next booking."""
        self.seconds[use] += seconds
        self._booked_until += seconds

    def metrics(self) -> dict[str, float]:
        total_s = sum(self.seconds.values())
        parts = {f"goodput/{use}_s": seconds for use, seconds in self.seconds.items()}
        return parts | {"goodput/fraction": self.seconds["training"] / total_s if total_s else 0.0}
