"""The Ray Serve LLM config that hands a Hugging Face folder to vLLM on TPUs. It has never been run."""

import tempfile
from pathlib import Path
from typing import Any

import yaml

from pipelines.data.pretrained import CONFIG, Pretrained
from pipelines.serving.batching import LONGEST_SHARED
from pipelines.serving.source import ModelSource
from pipelines.serving.stored import HUGGING_FACE, Manifest
from tpu_ray.app import fetch_model
from tpu_ray.core import InputError

_BUCKETS = ("gs://", "s3://")
_NOT_RUN = "NOT RUN: this follows Ray's source, but tpu_ray has tried it neither with vLLM nor on a TPU."
_NEEDS = "Deploy it with `serve deploy FILE` on a cluster whose TPU hosts have vLLM's TPU build."


def vllm_config(source: ModelSource) -> str:
    if (shape := source.shape) is None:
        raise InputError("--vllm-config needs --slice, to say which TPUs vLLM is to take.")
    with tempfile.TemporaryDirectory() as scratch:
        fetched = fetch_model(source.model, source.tracking_uri, Path(scratch))
        if (manifest := Manifest.find(fetched.location)).kind != HUGGING_FACE:
            raise InputError(f"vLLM takes a Hugging Face folder, and this model is a {manifest.kind}.")
        heads = Pretrained.find(fetched.location).settings(CONFIG).get("num_attention_heads")
    notes, folder = [_NOT_RUN, _NEEDS], fetched.kept_at
    if not folder.startswith(("/", *_BUCKETS)):
        folder = "gs://BUCKET/FOLDER"
        notes.append("Only MLflow's server has this model. Download it, copy it to a bucket, and name that below.")
    elif folder.startswith("/"):
        notes.append("Every host must see model_source at that path. Otherwise copy it to a bucket.")
    if heads and heads % shape.chips:
        notes.append(f"vLLM may refuse this slice: its {shape.chips} chips do not divide the model's {heads} heads.")
    name = source.names[0]
    model: dict[str, Any] = {
        "model_loading_config": {
            "model_id": name,
            "model_source": {"bucket_uri": folder} if folder.startswith(_BUCKETS) else folder,
        },
        "accelerator_type": f"TPU-{shape.generation.ray_name.upper()}",
        "accelerator_config": {"kind": "tpu", "topology": shape.topology_name},
        "engine_kwargs": {"tensor_parallel_size": shape.chips, "max_model_len": min(manifest.context, LONGEST_SHARED)},
    }
    if shape.hosts > 1:
        model["runtime_env"] = {"env_vars": {"TPU_MULTIHOST_BACKEND": "ray"}}
    application = {"name": name, "route_prefix": f"/{name}", "import_path": "ray.serve.llm:build_openai_app"}
    config = {"applications": [application | {"args": {"llm_configs": [model]}}]}
    return "".join(f"# {note}\n" for note in notes) + yaml.safe_dump(config, sort_keys=False)
