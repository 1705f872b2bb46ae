"""Makes the numbers in an optimizer's update inputs of the program, and sends each once for all the weights.

torch_xla builds a 0 or a 1 into the program, and merges equal numbers. So it would compile again when the learning rate
is 0, or when Adam's bias correction reaches 1, hundreds of steps in. With that turned off, it sends a number each time
that it is used. Here numbers are merged only if they also have the same place in the updates of like weights.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch_xla
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from tpu_ray.frameworks.torch_xla.shards import replicate
from tpu_ray.frameworks.torch_xla.state import State, optimizers

_XLA = torch_xla._XLAC
# By name, without underscores. These take a tensor wherever they take a number.
_SCALING = frozenset({"mul", "rmul", "div", "truediv", "rdiv"})
_PLAIN = _SCALING | {"lerp", "pow", "clamp", "gt", "lt", "eq"}
_ADDING = frozenset({"add", "radd", "sub", "rsub"})
_FUSED: dict[str, Callable[..., torch.Tensor]] = {"addcmul": torch.mul, "addcdiv": torch.div}


@contextmanager
def settings_as_inputs(state: State) -> Iterator[None]:
    updates: list[ExitStack] = []  # One optimizer's step may call another's.

    def begin(optimizer: Optimizer, *_: Any) -> None:
        updates.append(hooks.enter_context(ExitStack()))
        updates[-1].enter_context(_folding(False))
        updates[-1].enter_context(_SharedNumbers(optimizer))

    with ExitStack() as hooks:
        for optimizer in optimizers(state):
            hooks.enter_context(optimizer.register_step_pre_hook(begin))
            hooks.enter_context(optimizer.register_step_post_hook(lambda *_: updates.pop().close()))
        yield


@contextmanager
def _folding(folds: bool) -> Iterator[None]:
    special, equal = _XLA._get_xla_handle_special_scalars(), _XLA._get_xla_enable_device_data_cache()
    _XLA._set_xla_handle_special_scalars(folds)
    _XLA._set_xla_enable_device_data_cache(folds)
    try:
        yield
    finally:
        _XLA._set_xla_handle_special_scalars(special)
        _XLA._set_xla_enable_device_data_cache(equal)


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and not value.ndim and value.is_floating_point() and not value.requires_grad
    return isinstance(value, int | float)


def _is_known(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Not the old forms that have the factor first, nor operands of mixed types, where the rounding would change."""
    is_sum = name in _ADDING and len(args) == 2 and not (name == "rsub" and "alpha" in kwargs)
    if not (args and (name in _PLAIN or is_sum or (name in _FUSED and len(args) == 3))):
        return False
    first, arrays = args[0], [own for own in args if isinstance(own, torch.Tensor) and own.ndim]
    is_lazy = isinstance(first, torch.Tensor) and first.device.type == "xla" and first.is_floating_point()
    return is_lazy and all(own.dtype == first.dtype for own in arrays)


class _SharedNumbers(TorchFunctionMode):
    """Puts tensors in place of numbers. An operation that it does not know runs as it is, and sends its own."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._owners: dict[int, tuple[int, Hashable]] = {}
        """For a weight, its gradient and its state: the weight, and what it shares with like weights."""
        for index, group in enumerate(optimizer.param_groups):
            for weight in group["params"]:
                own = optimizer.state.get(weight, {})
                steps = float(own["step"]) if _is_number(own.get("step")) else None
                tensors = [each for each in (weight, weight.grad, *own.values()) if isinstance(each, torch.Tensor)]
                self._owners |= dict.fromkeys(map(id, tensors), (id(weight), (index, steps)))
        self._updating: tuple[int, Hashable] = (0, None)
        self._used: Counter[int] = Counter()
        self._sent: dict[Hashable, torch.Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "").strip("_")
        if not _is_known(name, args, kwargs):
            return func(*args, **kwargs)
        first = args[0]
        self._updating = next((self._owners[id(own)] for own in args if id(own) in self._owners), self._updating)
        for own in args:
            # One that the optimizer has made itself is still a number until its first use, and must not be folded.
            if isinstance(own, torch.Tensor) and own.device.type == "xla" and not own.ndim:
                torch.isnan(own)
        # A product is worked out in float32 at least, and a narrower number would lose its last digits.
        dtype = torch.promote_types(first.dtype, torch.float32) if name in _SCALING and first.ndim else first.dtype
        args = [self._shared(own, dtype) for own in args]
        kwargs = {key: self._shared(own, dtype) for key, own in kwargs.items()}
        # All numbers that are left are torch_xla's own, such as an alpha of 1, and never change.
        with _folding(True):
            factor = kwargs.pop("value" if name in _FUSED else "alpha", None)
            if name in _FUSED:
                func = torch.Tensor.add_ if func.__name__.endswith("_") else torch.add
                args = [first, _FUSED[name](*args[1:])]
            if factor is not None:
                args[1] = args[1] * factor
            return func(*args, **kwargs)

    def _shared(self, value: Any, dtype: torch.dtype) -> Any:
        if not _is_number(value):
            return value
        weight, kind = self._updating
        self._used[weight] += 1
        key = kind, self._used[weight], float(value).hex(), dtype
        if key not in self._sent:
            self._sent[key] = replicate(torch.tensor(float(value), dtype=dtype, device="cpu"))
        return self._sent[key]
