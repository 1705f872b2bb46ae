"""Pickles so that unpickling starts no backend: a framework's arrays travel as NumPy."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

from tpu_ray import frameworks
from tpu_ray.runtime.context import this_runtime

Reducer = Callable[[Any], Any]


def unchanged(value: Any) -> Any:
    return value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, special: Reducer | None) -> None:
        super().__init__(file, protocol=5)
        self._special = special
        self._converters = frameworks.converters()

    def reducer_override(self, value: Any) -> Any:
        if self._special and (reduced := self._special(value)):
            return reduced
        for convert in self._converters:
            if (portable := convert(value)) is not value:
                return unchanged, (portable,)
        return super().reducer_override(value)


def dumps(value: Any, special: Reducer | None = None) -> bytes:
    """`special` may give a `__reduce__` value for objects that stand for something on the host."""
    file = io.BytesIO()
    _Pickler(file, special).dump(value)
    return file.getvalue()


def attachment(index: int) -> Any:
    return pickle.loads(this_runtime().attachments[index])


def spawned(key: int) -> Any:
    return this_runtime().objects[key]


def spawn(key: int, cls: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    this_runtime().objects[key] = cls(*args, **kwargs)


def call_method(instance: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(instance, name)(*args, **kwargs)
