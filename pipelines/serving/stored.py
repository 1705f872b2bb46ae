"""The folder of a stored language model. Imports neither MLflow nor a framework."""

import json
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from pipelines.data.pretrained import CONFIG, Pretrained
from pipelines.workloads.hf_architecture import transformer_config
from tpu_ray.core import InputError, newer_format
from tpu_ray.core.files import Folder, as_os_error, write_file

FORMAT_VERSION = 1
MANIFEST = "tpu_ray_model.json"
WEIGHTS = "weights.npz"
MLMODEL = "MLmodel"
HUGGING_FACE = "huggingface"

# Every stored model names this module, so it can never move.
_LOADER = "pipelines.serving.pyfunc"
_CONTEXT_IF_UNSTATED = 2048
_FILES_OF_A_FLAVOR = ("data", "model_data", "model_path", "pickled_model", "python_model")
_TEXT = [{"type": "string", "required": True}]
_PARAMS = [{"name": "max_new_tokens", "type": "long", "default": 0, "shape": None}]


class _NoManifest(InputError):
    """The folder is not one that the register stage has described."""


@dataclass(frozen=True)
class Architecture:
    """What the reference transformer's weights don't say by their shapes."""

    num_layers: int
    num_heads: int
    num_kv_heads: int
    rope_base: float
    compute_dtype: str


@dataclass(frozen=True)
class Manifest:
    """The file that says what kind of model a stored folder holds."""

    kind: str
    """jax_lm, torch_lm or huggingface: how the weights are stored."""
    context: int
    """The most tokens of a prompt and its continuation together."""
    architecture: Architecture | None = None

    @classmethod
    def read(cls, location: Path | str) -> "Manifest":
        folder = Folder(str(location))
        try:
            with as_os_error(folder.location):
                stored = json.loads(folder.read(MANIFEST))
            if (version := stored["version"]) <= FORMAT_VERSION:
                architecture = stored["architecture"] and Architecture(**stored["architecture"])
                return cls(stored["kind"], stored["context"], architecture)
        except FileNotFoundError:
            hint = " For a model in one of MLflow's flavors, use `mlflow models serve`." * folder.exists(MLMODEL)
            raise _NoManifest(
                f"This is not a language model that can be served: it has no {MANIFEST} from the register stage, "
                f"and no causal model's config.json with safetensors and a tokenizer.{hint}"
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"The model's {MANIFEST} is damaged ({type(error).__name__}: {error}).") from None
        raise newer_format("The model", version, FORMAT_VERSION)

    @classmethod
    def find(cls, location: str) -> "Manifest":
        """A plain Hugging Face folder needs none of its own."""
        try:
            return cls.read(location)
        except _NoManifest:
            if manifest := cls.of_hugging_face(location):
                return manifest
            raise

    @classmethod
    def of_hugging_face(cls, location: Path | str) -> "Manifest | None":
        """None unless `save_pretrained` has put a causal language model and its tokenizer there."""
        with suppress(InputError, KeyError, TypeError):
            model = Pretrained.find(Folder(str(location)).location)
            names = model.settings(CONFIG)["architectures"]
            is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
            if is_causal and {"tokenizer_config.json", "tokenizer.json"} & model.files.keys():
                return cls(HUGGING_FACE, model.context or _CONTEXT_IF_UNSTATED)
        return None

    def write(self, location: Path | str, *, needs_torch: bool = False) -> None:
        """Makes the folder, which has the weights already, an MLflow model."""
        folder = Folder(str(location))
        # Listed, since MLflow's way to find them is to load the model in another process.
        packages = ["mlflow", *(["torch", "transformers"] if needs_torch else ["jax", "numpy"])]
        note = "# Also install tpu_ray, from its source: pip install ."
        pyfunc = {"loader_module": _LOADER, "python_version": platform.python_version()}
        signature = {"inputs": _TEXT, "outputs": _TEXT, "params": _PARAMS}
        model: dict[str, Any] = {
            "flavors": {"python_function": pyfunc},
            "signature": {part: json.dumps(schema) for part, schema in signature.items()},
        }
        with as_os_error(folder.location):
            write_file(folder.path(MANIFEST), json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")
            if not folder.exists("requirements.txt"):  # An export may bring its own.
                write_file(folder.path("requirements.txt"), "\n".join([note, *map(_pinned, packages), ""]))
            write_file(folder.path(MLMODEL), yaml.safe_dump(model))


def describe_export(location: str) -> bool:
    """True if it is a language model that can be served. One that is an MLflow model of its own stays as it is."""
    folder = Folder(location)
    is_foreign = folder.exists(MLMODEL) and not folder.exists(MANIFEST)
    if is_foreign or not (manifest := Manifest.of_hugging_face(location)):
        return False
    try:
        transformer_config(Pretrained.find(folder.location))
    except InputError:
        manifest.write(location, needs_torch=True)
    else:
        manifest.write(location)
    return True


def mlflow_model_problem(folder: Path, *, needs_signature: bool = False) -> str | None:
    """If it has an MLmodel, that must be readable, and the files that it names must be there."""
    if not (folder / MLMODEL).exists():
        return None
    try:
        described = yaml.safe_load((folder / MLMODEL).read_bytes())
        flavors = described["flavors"].values()
        if needs_signature and flavors and not (described.get("signature") or {}).get("outputs"):
            return f"its {MLMODEL} has no signature with inputs and outputs, which Unity Catalog needs"
        named = [flavor[key] for flavor in flavors for key in _FILES_OF_A_FLAVOR if isinstance(flavor.get(key), str)]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        return f"its {MLMODEL} can't be read ({type(error).__name__}: {error})"
    return next(
        (f"its {MLMODEL} names {name}, which is missing" for name in named if not (folder / name).exists()), None
    )


def _pinned(package: str) -> str:
    try:
        return f"{package}=={metadata.version(package).partition('+')[0]}"
    except metadata.PackageNotFoundError:  # Only the runtimes' Python has it.
        return package
