"""How the devices of one or more slices form a mesh, and how an array lies on it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from numbers import Integral

from tpu_ray.core.errors import InputError
from tpu_ray.core.settings import setting

DATA, FSDP, TENSOR = "data", "fsdp", "tensor"

Spec = tuple[tuple[str, ...], ...]
"""For each dimension of an array, the axes that split it."""

# Below this size, gathering an array costs more than its copies do.
_MIN_SHARDED = 2**10
# JAX gives the last axes the nearest devices, so those that talk most come last.
_ORDER = {DATA: -2, FSDP: -1, TENSOR: 1}


@dataclass(frozen=True)
class Layout:
    """A mesh's axes, and which of them split the rows and the state."""

    axes: Mapping[str, int]
    """Their sizes, over all slices. The first is `data`, and only that one reaches from slice to slice."""
    state_axis: str | None = None
    """It splits the arrays that have no spec of their own."""
    num_slices: int = 1
    is_chosen: bool = False
    """The user gave the axes."""

    @classmethod
    def of(cls, mesh: Mapping[str, int] | None, sharded: bool, devices: int, num_slices: int = 1) -> "Layout":
        """`devices` are those of one slice. `sharded` counts only without a mesh."""
        if mesh is None:
            return cls({DATA: devices * num_slices}, DATA if sharded else None, num_slices)
        fixed, is_open = prod(size for size in mesh.values() if size > 0), -1 in mesh.values()
        if devices % fixed or not (is_open or fixed == devices):
            fix = "Set one axis to -1 for the rest" if devices % fixed == 0 else f"The sizes must multiply to {devices}"
            raise InputError(
                f"{setting('mesh')} is {shown_axes(mesh)}, which can't be made of a slice's {devices} devices. {fix}."
            )
        axes = {DATA: 1} | {name: devices // fixed if size < 0 else size for name, size in mesh.items()}
        axes[DATA] *= num_slices
        ordered = {name: axes[name] for name in sorted(axes, key=lambda name: _ORDER.get(name, 0))}
        return cls(ordered, FSDP if FSDP in axes else None, num_slices, is_chosen=True)

    def __str__(self) -> str:
        return shown_axes(self.axes)

    @property
    def row_axes(self) -> tuple[str, ...]:
        return tuple(name for name in (DATA, FSDP) if name in self.axes)

    @property
    def row_parts(self) -> int:
        return self.parts(self.row_axes)

    @property
    def shards_state(self) -> bool:
        return self.state_axis is not None or self.row_parts < self.parts(self.axes)

    def parts(self, axes: Iterable[str]) -> int:
        return prod(self.axes[name] for name in axes)

    def default_spec(self, shape: tuple[int, ...]) -> Spec:
        """The state's axis splits the longest dimension that it divides."""
        axis, longest = self.state_axis, None
        if axis is None:
            return ((),) * len(shape)
        if prod(shape) >= _MIN_SHARDED:
            divisible = [at for at, length in enumerate(shape) if length % self.axes[axis] == 0]
            longest = max(divisible, key=shape.__getitem__, default=None)
        return tuple((axis,) if at == longest else () for at in range(len(shape)))

    def require_even_batch(self, batch_size: int, slice_name: str) -> None:
        if batch_size % (parts := self.row_parts):
            below = batch_size // parts * parts
            over = shown_axes({name: self.axes[name] for name in self.row_axes})
            among = f"{parts} parts of {over} on" if self.is_chosen else f"{parts} devices of"
            raise InputError(
                f"{setting('batch_size')} is {batch_size}, which does not divide among the {among} {slice_name}. "
                f"Use {f'{below} or ' if below else ''}{below + parts}."
            )


@dataclass(frozen=True)
class PlacedArray:
    """One array of the state, with its spec."""

    name: str
    shape: tuple[int, ...]
    spec: Spec
    num_bytes: int
    bytes_per_device: int


def checked_mesh(mesh: object) -> dict[str, int]:
    """What can be said of a mesh without knowing the slice."""
    if not isinstance(mesh, Mapping) or not mesh:
        example = setting('{"fsdp": -1, "tensor": 2}')
        raise InputError(f"{setting('mesh')} gives each axis's size, as in {example}, not {mesh!r}.")
    for name, size in mesh.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise InputError(f"{setting('mesh')} has an axis called {name!r}. Use letters, digits and '_'.")
        if isinstance(size, bool) or not isinstance(size, Integral) or not (int(size) > 0 or size == -1):
            raise InputError(f"{setting('mesh')}: the axis {name} needs a size above 0, or -1, not {size!r}.")
    if len(open_axes := [name for name, size in mesh.items() if size == -1]) > 1:
        raise InputError(f"{setting('mesh')}: only one axis can be -1, not {' and '.join(open_axes)}.")
    return {name: int(size) for name, size in mesh.items()}


def shown_axes(axes: Mapping[str, int]) -> str:
    return " x ".join(f"{name}={size}" for name, size in axes.items())


def plain_spec(spec: Spec) -> tuple[str | tuple[str, ...] | None, ...]:
    """As the frameworks write one."""
    return tuple(axes[0] if len(axes) == 1 else axes or None for axes in spec)
