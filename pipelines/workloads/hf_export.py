"""Writes a fine-tuned model from the devices as a Hugging Face folder, with no more than one file in memory."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import NamedSharding, PartitionSpec

from pipelines.data.pretrained import CONFIG, Pretrained
from pipelines.data.pretrained_tokenizer import settings_as_trained
from pipelines.workloads.hf_architecture import INDEX, SINGLE_FILE, stored_name
from pipelines.workloads.hf_config import ADAPTER_FOLDER, FineTuning
from pipelines.workloads.transformer_config import TransformerConfig

# A tensor that is larger has a file to itself.
MAX_FILE_BYTES = 2**30

_COPIED = ("tokenizer.", "vocab.", "merges.", "chat_template.", "special_tokens_map.", "added_tokens.")

Tensor = tuple[str, int | None]
"""A weight's path, and which of its layers."""


class HuggingFaceExport:
    """The `ShardedExport` of `Finetune`. Its weights have the type that they were computed in, with LoRA merged."""

    def __init__(
        self,
        model: Pretrained,
        config: TransformerConfig,
        settings: FineTuning,
        weights: dict[str, jax.Array],
        adapter: dict[str, jax.Array],
    ) -> None:
        self._model, self._config, self._settings, self._weights, self._adapter = (
            model,
            config,
            settings,
            weights,
            adapter,
        )
        everywhere = NamedSharding(weights["embedding"].sharding.mesh, PartitionSpec())  # type: ignore[attr-defined]
        self._gather = jax.jit(partial(_one_tensor, config.lora_scale), static_argnums=0, out_shardings=everywhere)
        self._shards = self._plan_shards()
        self.num_bytes = sum(self._bytes_of(tensor) for shard in self._shards.values() for tensor in shard)
        self.weight_files = [*self._shards, *[f"{ADAPTER_FOLDER}/adapter_model.safetensors"] * bool(adapter)]

    def gather(self, file: str, keep: bool) -> Callable[[], bytes]:
        tensors = {}
        for name, array in self._of_shard(file) if file in self._shards else self._of_adapter():
            array.block_until_ready()  # So that the devices hold one whole tensor at a time.
            if keep:
                # safetensors takes the bytes as they lie, and a TPU may keep a matrix by column.
                tensors[name] = np.array(array.addressable_data(0), order="C")
        return partial(safetensors.numpy.save, tensors, {"format": "pt"})

    def other_files(self) -> dict[str, bytes]:
        model, dtype = self._model, self._config.compute_dtype
        described = settings_as_trained(model)
        if len(self._shards) > 1:
            where = {stored_name(*tensor): file for file, shard in self._shards.items() for tensor in shard}
            described[INDEX] = {"metadata": {"total_size": self.num_bytes}, "weight_map": where}
        if self._adapter:
            described[f"{ADAPTER_FOLDER}/adapter_config.json"] = self._adapter_config()
        described[CONFIG] = model.settings(CONFIG) | {"dtype": dtype, "torch_dtype": dtype}
        copied = {name: model.read(name) for name in model.files if name.startswith(_COPIED)}
        return copied | {name: json.dumps(own, indent=2).encode() + b"\n" for name, own in described.items()}

    def _of_shard(self, file: str) -> Iterator[tuple[str, jax.Array]]:
        for path, layer in self._shards[file]:
            module = path.removesuffix("/kernel")
            update = [self._adapter[f"{module}/{part}"] for part in "ab" if f"{module}/{part}" in self._adapter]
            yield stored_name(path, layer), self._gather(self._config.compute_dtype, self._weights[path], layer, update)

    def _of_adapter(self) -> Iterator[tuple[str, jax.Array]]:
        for path, array in self._adapter.items():
            for layer in range(len(array)):
                name = stored_name(path, layer).replace(".weight", f".lora_{path[-1].upper()}.weight")
                yield f"base_model.model.{name}", self._gather("float32", array, layer, [])

    def _adapter_config(self) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._model.name,
            "r": self._settings.lora_rank,
            "lora_alpha": self._settings.alpha,
            "target_modules": list(self._config.projections),
            "inference_mode": True,
        }

    def _bytes_of(self, tensor: Tensor) -> int:
        path, layer = tensor
        return prod(self._config.shapes[path][layer is not None :]) * jnp.dtype(self._config.compute_dtype).itemsize

    def _plan_shards(self) -> dict[str, list[Tensor]]:
        paths, layers = self._config.shapes, range(self._config.num_layers)
        tensors: list[Tensor] = [(path, None) for path in paths if not path.startswith("layers/")]
        tensors += [(path, layer) for layer in layers for path in paths if path.startswith("layers/")]
        shards: list[list[Tensor]] = []
        room = 0
        for tensor in tensors:
            if self._bytes_of(tensor) > room:
                shards.append([])
                room = MAX_FILE_BYTES
            shards[-1].append(tensor)
            room -= self._bytes_of(tensor)
        if len(shards) == 1:
            return {SINGLE_FILE: tensors}
        return {f"model-{number:05}-of-{len(shards):05}.safetensors": own for number, own in enumerate(shards, 1)}


def _one_tensor(lora_scale: float, dtype: str, array: jax.Array, layer: int | None, update: list[jax.Array]) -> Any:
    if layer is None:
        return array.astype(dtype)
    tensor = array[layer]
    if update:
        tensor += lora_scale * jnp.matmul(update[0][layer], update[1][layer], precision="highest")
    return tensor.T.astype(dtype)
