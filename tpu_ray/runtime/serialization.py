"""Pickles so that unpickling starts no backend: a framework's arrays travel as NumPy."""

import builtins
import io
import linecache
import marshal
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from tpu_ray import frameworks
from tpu_ray.runtime.context import this_runtime

Reducer = Callable[[Any], Any]


def unchanged(value: Any) -> Any:
    return value


def _source_of(code: CodeType) -> dict[int, str]:
    return {line: linecache.getline(code.co_filename, line) for _, _, line in code.co_lines() if line}


def _code_with_source(marshalled: bytes, source: dict[int, str]) -> CodeType:
    """cloudpickle drops a function's file name, and no host has a notebook's cells. Tracebacks need both."""
    code: CodeType = marshal.loads(marshalled)
    lines = linecache.getlines(code.co_filename)
    lines += ["\n"] * (max(source, default=0) - len(lines))
    for number, text in source.items():
        lines[number - 1] = text
    linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, but with source lines for tracebacks, and NumPy for a framework's arrays."""

    def __init__(self, file: io.BytesIO, special: Reducer | None) -> None:
        super().__init__(file, protocol=5)
        self._special = special
        self._converters = frameworks.converters()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return _code_with_source, (marshal.dumps(value), _source_of(value))
        if value is print:  # Ray replaces it in a driver, with a function that would import Ray on the host.
            return getattr, (builtins, "print")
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
