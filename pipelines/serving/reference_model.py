"""A stored jax_lm or torch_lm model, on one device or sharded over a slice."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from pipelines.data.tokenizer import ByteTokenizer
from pipelines.serving.decoding import PROMPT_BLOCK, decode
from pipelines.serving.request import Completion, Request
from pipelines.serving.stored import Manifest
from pipelines.serving.weights import read_weights
from tpu_ray.frameworks.jax.mesh import DATA_AXIS, data_mesh

_WHOLE, _BY_COLUMN = jax.P(), jax.P(None, None, DATA_AXIS)


class ReferenceModel:
    """Generates text from the stored weights of `jax_lm` or `torch_lm`, with JAX."""

    def __init__(self, folder: Path, devices: Sequence[Any]) -> None:
        manifest, mesh = Manifest.read(folder), data_mesh(devices)
        assert manifest.architecture
        self._context, self._length = manifest.context, -(-manifest.context // PROMPT_BLOCK) * PROMPT_BLOCK
        self._everywhere = NamedSharding(mesh, _WHOLE)
        self.weights, specs = {}, {}
        for name, array in read_weights(folder, manifest):
            if name in ("embedding", "output"):  # Any further rows are padding, and stand for no text.
                array = array[: ByteTokenizer.vocab_size]
            if not name.endswith("_scale"):
                array = array.astype(jnp.dtype(manifest.architecture.compute_dtype), copy=False)
            specs[name] = _BY_COLUMN if array.ndim == 3 and array.shape[2] % mesh.size == 0 else _WHOLE
            self.weights[name] = _placed(array, NamedSharding(mesh, specs[name]))
        program = jax.shard_map(
            partial(decode, manifest.architecture, {name for name in specs if specs[name] == _BY_COLUMN}),
            mesh=mesh,
            in_specs=(specs, _WHOLE, _WHOLE, _WHOLE),
            out_specs=_WHOLE,
            check_vma=False,
        )
        self._decode = jax.jit(program).lower(self.weights, *self._inputs(b"", 0)).compile()

    def generate(self, request: Request) -> Completion:
        prompt = request.prompt.encode()
        count = request.new_tokens(len(prompt), self._context)
        tokens = np.asarray(self._decode(self.weights, *self._inputs(prompt, count)).addressable_data(0))
        new = tokens[len(prompt) : len(prompt) + count].astype(np.uint8).tobytes()
        text, ended, _ = new.partition(bytes([ByteTokenizer.end_of_document]))
        return Completion(text.decode(errors="replace"), len(text), "stop" if ended else "length")

    def _inputs(self, prompt: bytes, count: int) -> list[jax.Array]:
        values = (list(prompt.ljust(self._length, b"\0")), len(prompt), len(prompt) + count)
        return [_placed(np.array(value, np.int32), self._everywhere) for value in values]


def _placed(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Each host fills its own devices, with no collective."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index or ()])
