"""What one training step needs on each device of a slice, against what the device has."""

from dataclasses import dataclass, fields
from typing import Any

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.settings import setting
from tpu_ray.core.text import size
from tpu_ray.slices.layout import DATA, FSDP, shown_axes
from tpu_ray.slices.shape import SliceShape


@dataclass(frozen=True)
class Fit:
    """All bytes are per device."""

    shape: SliceShape
    num_slices: int
    batch_size: int
    sharded: bool
    fits: bool
    bytes_needed: int
    """The compiler's peak or, when it refuses the step, the figure in its error."""
    bytes_limit: int
    parameter_bytes: int
    optimizer_bytes: int
    other_state_bytes: int
    batch_bytes: int
    flops_per_step: float | None = None
    """In matrix products and convolutions, over all devices, with what is computed again for the backward pass."""
    flops_lower_bound: bool = False
    """The step has a loop whose length depends on data; it is counted once."""
    lower_bound: bool = False
    """No step was compiled: `bytes_needed` leaves out temporaries, and `fits` only means 'not ruled out'."""
    compiler_error: str = ""
    mesh: dict[str, int] | None = None
    """Its axes over all slices, if the user chose one."""

    @property
    def devices(self) -> int:
        return self.shape.devices * self.num_slices

    @property
    def state_bytes(self) -> int:
        return self.parameter_bytes + self.optimizer_bytes + self.other_state_bytes

    @property
    def temporary_bytes(self) -> int | None:
        """The rest of the peak: gradients, activations, gathered weights and padding."""
        return None if self.lower_bound else max(0, self.bytes_needed - self.state_bytes - self.batch_bytes)

    def to_json(self) -> dict[str, Any]:
        own = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "shape"}
        return {"slice": self.shape.name, "devices": self.devices, **own, "temporary_bytes": self.temporary_bytes}

    def __str__(self) -> str:
        verdict = "does not fit" if not self.fits else "may fit" if self.lower_bound else "fits"
        return f"A batch of {self.batch_size} {verdict} on {self._where}: {self._needs}."

    def table(self) -> str:
        parts = {
            "Parameters": self.parameter_bytes,
            "Optimizer state": self.optimizer_bytes,
            "Other state": self.other_state_bytes,
            "Batch": self.batch_bytes,
            "Temporaries": self.temporary_bytes,
            "Needed, at least" if self.lower_bound else "Needed": self.bytes_needed,
            "Usable HBM": self.bytes_limit,
        }
        lines = [
            f"{self._where}, {self.devices} device{'s' * (self.devices > 1)}, "
            f"{'sharded' if self.sharded else 'replicated'} state{f', {shown_axes(self.mesh)}' if self.mesh else ''}",
            f"{'':<16}{'per device':>13}{'of HBM':>9}",
        ]
        for name, num_bytes in parts.items():
            share = "" if num_bytes is None else f"{num_bytes / self.bytes_limit:.1%}"
            lines.append(f"{name:<16}{size(num_bytes):>13} {share:>8}".rstrip())
        if self.flops_per_step is not None:
            seconds = self.flops_per_step / (self.shape.peak_flops * self.num_slices)
            count = f"{'at least ' * self.flops_lower_bound}{self.flops_per_step:.3g}"
            lines.append(f"FLOPs per step: {count}, or {seconds:.2g} s at the chips' peak rate")
        if self.lower_bound:
            lines.append("This is a lower bound: no step was compiled, so temporaries are not counted.")
        return "\n".join(lines)

    def diagnosis(self) -> Diagnosis | None:
        if self.fits:
            return None
        return Diagnosis(Cause.HBM_EXHAUSTED, summary=str(self), fix=self._fix(), evidence=self.compiler_error)

    @property
    def _where(self) -> str:
        return self.shape.name if self.num_slices == 1 else f"{self.num_slices} x {self.shape.name}"

    @property
    def _needs(self) -> str:
        needed = f"{'at least ' * self.lower_bound}{size(self.bytes_needed)}"
        return f"each device needs {needed} of its {size(self.bytes_limit)}"

    def _fix(self) -> str:
        # Names searches and not numbers: a number is worth suggesting only once it has been compiled.
        fixes = []
        if self.state_bytes >= self.bytes_limit:
            fixes.append(f"The state alone takes {size(self.state_bytes)} a device, so no batch is small enough.")
        if self.mesh and self.mesh[DATA] > self.num_slices:
            fixes.append(f"Give the devices of the axis data to fsdp, in `{setting('mesh')}`.")
        elif not self.mesh and not self.sharded and self.devices > 1:
            fixes.append(f"Split the state over the devices with `{setting('sharding=fsdp')}`.")
        if self.lower_bound:
            return " ".join([*fixes, "Otherwise use a larger slice, a smaller model or a smaller batch."])
        least_rows = self.mesh[DATA] * self.mesh.get(FSDP, 1) if self.mesh else self.devices
        if self.state_bytes < self.bytes_limit and self.batch_size > least_rows:
            fixes.append(f"Lower `{setting('batch_size')}`: `{setting('largest_batch')}` finds the largest that fits.")
        return " ".join([*fixes, f"`{setting('smallest_slices')}` finds the smallest slice that fits."])
