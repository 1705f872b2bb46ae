"""The options shared by commands that use a slice."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tpu_ray.core.errors import InputError

if TYPE_CHECKING:
    from tpu_ray.gang.spec import GangSpec


def _pairs(items: list[str] | None, option: str) -> dict[str, str]:
    # The item is not quoted back, since it may be a secret that lost its name.
    if any("=" not in item for item in items or []):
        raise InputError(f"Each {option} takes NAME=VALUE.")
    return dict(item.split("=", 1) for item in items or [])


@dataclass(frozen=True)
class SliceOptions:
    """Those options as they were typed."""

    slice_name: str
    cluster: str
    framework: str | None
    env: list[str] | None
    python: str | None
    skip_checks: list[str] | None
    timeouts: list[str] | None
    num_slices: int = 1

    def spec(self, **default_timeouts: float) -> "GangSpec":
        from tpu_ray.core.timeouts import Timeouts
        from tpu_ray.gang.spec import GangSpec
        from tpu_ray.slices.shape import resolve_slice

        given = _pairs(self.timeouts, "--timeout")
        try:
            timeouts = default_timeouts | {name: float(seconds) for name, seconds in given.items()}
        except ValueError as error:
            raise InputError(f"A --timeout takes a number of seconds: {error}.") from None
        skipped = [name for names in self.skip_checks or [] for name in names.split(",")]
        shape, env = resolve_slice(self.slice_name), _pairs(self.env, "--env")
        return GangSpec(shape, self.framework, env, self.python, self.num_slices, skipped, Timeouts.of(timeouts))
