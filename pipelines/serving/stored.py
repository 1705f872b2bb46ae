"""The folder of a stored language model. Imports neither MLflow nor a framework."""

import json
import platform
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from tpu_ray.core import InputError, newer_format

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
    def read(cls, folder: Path) -> "Manifest":
        try:
            stored = json.loads((folder / MANIFEST).read_bytes())
            if (version := stored["version"]) <= FORMAT_VERSION:
                architecture = stored["architecture"] and Architecture(**stored["architecture"])
                return cls(stored["kind"], stored["context"], architecture)
        except FileNotFoundError:
            hint = " For a model in one of MLflow's flavors, use `mlflow models serve`." * (folder / MLMODEL).exists()
            raise InputError(
                f"This is not a language model that the register stage stored: it has no {MANIFEST}.{hint}"
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"The model's {MANIFEST} is damaged ({type(error).__name__}: {error}).") from None
        raise newer_format("The model", version, FORMAT_VERSION)

    @classmethod
    def of_hugging_face(cls, folder: Path) -> "Manifest | None":
        """None unless `save_pretrained` has put a causal language model and its tokenizer there."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            config = json.loads((folder / "config.json").read_bytes())
            is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config["architectures"])
            if is_causal and any(folder.glob("*.safetensors")) and (folder / "tokenizer_config.json").exists():
                context = config.get("max_position_embeddings") or config.get("n_positions") or _CONTEXT_IF_UNSTATED
                return cls(HUGGING_FACE, int(context))
        return None

    def write(self, folder: Path) -> None:
        """Makes the folder, which has the weights already, an MLflow model."""
        (folder / MANIFEST).write_text(json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")
        python = platform.python_version()
        # Listed, since MLflow's way to find them is to load the model in another process.
        packages = ["mlflow", *(["torch", "transformers"] if self.kind == HUGGING_FACE else ["jax", "numpy"])]
        note = "# Also install tpu_ray, from its source: pip install ."
        if not (requirements := folder / "requirements.txt").exists():  # An export may bring its own.
            requirements.write_text("\n".join([note, *map(_pinned, packages), ""]))
        pyfunc = {"loader_module": _LOADER, "python_version": python}
        signature = {"inputs": _TEXT, "outputs": _TEXT, "params": _PARAMS}
        model: dict[str, Any] = {
            "flavors": {"python_function": pyfunc},
            "signature": {part: json.dumps(schema) for part, schema in signature.items()},
        }
        (folder / MLMODEL).write_text(yaml.safe_dump(model))


def mlflow_model_problem(folder: Path) -> str | None:
    """If it has an MLmodel, that must be readable, and the files that it names must be there."""
    if not (folder / MLMODEL).exists():
        return None
    try:
        flavors = yaml.safe_load((folder / MLMODEL).read_bytes())["flavors"].values()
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
