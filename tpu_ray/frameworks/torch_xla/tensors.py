"""Tensors as NumPy, for a driver that may have no torch."""

import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Bits:
    """Unpickles as an array of a type that only ml_dtypes has, which a runtime's Python may lack."""

    array: Any
    dtype: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _reinterpret, (self.array, self.dtype)


def _reinterpret(array: Any, dtype: str) -> Any:
    import ml_dtypes

    return array.view(getattr(ml_dtypes, dtype))


def without_torch(value: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(value, torch.device | torch.dtype):
        return str(value)
    if isinstance(value, torch.Size):
        return tuple(value)
    if not isinstance(value, torch.Tensor):
        return value
    tensor = getattr(value, "global_tensor", value).detach().cpu().to_dense()
    if tensor.dtype.is_floating_point and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int8)
        return _Bits(bits.numpy(), str(tensor.dtype).removeprefix("torch."))
    return tensor.numpy(force=True)


def to_numpy(tensor: Any) -> Any:
    converted = without_torch(tensor)
    return _reinterpret(converted.array, converted.dtype) if isinstance(converted, _Bits) else converted


def from_numpy(array: Any) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))
