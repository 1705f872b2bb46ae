"""The pipeline's stages. Each takes the job, makes gang calls, and returns a line for the terminal."""

from collections.abc import Callable
from pkgutil import resolve_name

from pipelines.job import Job
from pipelines.recipe import require_module
from tpu_ray.core import InputError

Stage = Callable[[Job], object]

_OWN = {
    "preflight": "checks:preflight",
    "init": "checks:init",
    "memory": "checks:memory",
    "train": "training:train",
    "evaluate": "training:evaluate",
    "register": "register:register",
    "fit": "fit:fit",
    "assumptions": "assumptions:assumptions",
}


def find_stage(name: str) -> Stage:
    if name not in _OWN:
        if "." not in name:
            raise InputError(f"There is no stage {name!r}. Use {', '.join(_OWN)}, or your own as module.function.")
        require_module(name, "A stage")
    try:
        stage: Stage = resolve_name(f"{__name__}.{_OWN[name]}" if name in _OWN else name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"The stage {name} can't be loaded: {error}") from None
    return stage
