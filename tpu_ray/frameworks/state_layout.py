"""Whether a checkpoint holds the arrays that a state needs."""

from collections.abc import Iterable, Mapping

from tpu_ray.errors import InputError

_MOST_DIFFERENCES = 3


def array_kind(dtype: object, shape: Iterable[int]) -> str:
    """'float32[8, 2]'. JAX's checkpoints store this."""
    return f"{dtype}{list(shape)}"


def require_same_arrays(location: str, saved: Mapping[str, str], wanted: Mapping[str, str]) -> None:
    """Both have each array's kind, by name."""
    differences = [
        f"{name} is {saved.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
        for name in sorted({*saved, *wanted})
        if saved.get(name) != wanted.get(name)
    ]
    if differences:
        more = f"; and {len(differences) - _MOST_DIFFERENCES} more" if len(differences) > _MOST_DIFFERENCES else ""
        raise InputError(f"{location} holds another kind of state: {'; '.join(differences[:_MOST_DIFFERENCES])}{more}")


def is_hyperparameter(name: str) -> bool:
    """By a scalar's path in the state. `optax.inject_hyperparams` keeps its own under `hyperparams`."""
    *parents, last = name.split("/")
    return last in ("lr", "learning_rate") or "hyperparams" in parents
