"""Checks an export on the host that wrote it, as far as its form is known. Files of any other form pass."""

import json
import sys
import zipfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np

from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.frameworks.stored import safetensors_header

# What transformers and peft write beside a model's weights.
_MARKS_OF_A_MODEL = ("tokenizer_config.json", "adapter_config.json", "generation_config.json")
_BESIDE_WEIGHTS = (
    "*config.json",
    "*.index.json",
    "*token*",
    "vocab.*",
    "merges.txt",
    "*.jinja",
    "*.md",
    "*piece*.model",
)
_ARCHIVES = (".npz", ".pt", ".pth", ".bin", ".zip", ".keras")


def find_export_problem(folder: Path) -> str | None:
    return next(_problems(folder), None)


def broken_export(problem: str, evidence: str = "") -> GangError:
    summary = f"what the workload exported is not a whole model: {problem}"
    fix = "Correct the workload's `export`, and resume the run. No step has to be trained again."
    return GangError(Diagnosis(Cause.USER_ERROR, summary, fix, evidence=evidence))


def _problems(folder: Path) -> Iterator[str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    if files and not any(path.stat().st_size for path in files):
        yield "every file is empty"
    for path in files:
        try:
            _check_file(path)
        except (OSError, EOFError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
            yield f"{path.relative_to(folder)}: {error}"
    describes_model = any(path.name in _MARKS_OF_A_MODEL or _model_config(path) for path in files)
    if describes_model and all(any(fnmatch(path.name, own) for own in _BESIDE_WEIGHTS) for path in files):
        yield "it has a Hugging Face model's config or tokenizer, but no weights"
    for path in files:
        if config := _model_config(path):
            yield from _loading_problems(path.parent, config)


def _check_file(path: Path) -> None:
    if path.suffix == ".safetensors":
        safetensors_header(str(path))
    elif fnmatch(path.name, "*model*.index.json"):
        shards = set(json.loads(path.read_bytes())["weight_map"].values())
        if missing := sorted(shard for shard in shards if not path.with_name(shard).is_file()):
            raise ValueError(f"it lists {missing[0]}, which is missing")
    elif path.suffix == ".npy" and not _holds_objects(path):
        np.load(path, mmap_mode="r")
    elif path.suffix in _ARCHIVES:
        with path.open("rb") as file:
            # torch's older format, and whatever else is called .bin, is no archive.
            if path.suffix == ".npz" or file.read(4) == b"PK\3\4" or not path.stat().st_size:
                with zipfile.ZipFile(file) as archive:
                    if not archive.namelist():
                        raise ValueError("it holds nothing")


def _holds_objects(path: Path) -> bool:
    """Those are pickled, so their length says nothing."""
    with path.open("rb") as file:
        return b"'|O'" in file.readline(2**16)


def _model_config(path: Path) -> dict[str, Any] | None:
    try:
        config = json.loads(path.read_bytes()) if path.name == "config.json" else None
    except ValueError:
        return None
    return config if isinstance(config, dict) and "transformers_version" in config else None


def _loading_problems(folder: Path, config: dict[str, Any]) -> Iterator[str]:
    """transformers would fill in a weight that it does not find with random numbers, and only warn."""
    is_plain = not {"auto_map", "quantization_config"} & config.keys() and any(folder.glob("model*.safetensors"))
    if not (is_plain and config.get("architectures") and {"transformers", "torch"} <= sys.modules.keys()):
        return
    if model_class := getattr(sys.modules["transformers"], config["architectures"][0], None):
        try:
            _, loading = model_class.from_pretrained(folder, local_files_only=True, output_loading_info=True)
        except Exception as error:  # The errors of transformers share no base class.
            yield f"transformers can't load it: {type(error).__name__}: {error}"
        else:
            if missing := sorted(loading["missing_keys"]):
                yield f"it lacks {len(missing)} of the weights of {model_class.__name__}, such as {missing[0]}"
