"""From a model's folder to what generates its text. A framework is imported only once the weights are wanted."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipelines.data.pretrained import CONFIG, Pretrained
from pipelines.serving.batching import Decoder, first_step
from pipelines.serving.stored import HUGGING_FACE, Manifest
from pipelines.serving.vocabulary import Bytes, OwnTokenizer, Vocabulary
from pipelines.serving.weights import reference_weights
from pipelines.workloads.hf_architecture import stored_weights, transformer_config
from tpu_ray.core import InputError, files


@dataclass(frozen=True)
class StoredModel:
    """A folder that has been found fit to serve."""

    location: str
    manifest: Manifest
    why_not_jax: str | None = None
    """Then transformers runs it, on the CPU."""

    @classmethod
    def open(cls, location: str) -> "StoredModel":
        model = cls(location, Manifest.find(location))
        if not model.is_hugging_face:
            return model
        found = replace(Pretrained.find(location), name="The model")
        try:
            config = transformer_config(found)
            OwnTokenizer(found)
        except InputError as error:
            if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
                raise InputError(f'{error} So it needs torch and transformers: pip install ".[torch]"') from None
            return replace(model, why_not_jax=str(error))
        stored_weights(replace(found, name=location), config)
        return model

    @property
    def is_hugging_face(self) -> bool:
        return self.manifest.kind == HUGGING_FACE

    def readable(self, scratch: Path) -> "StoredModel":
        """Only safetensors that JAX loads are read from a bucket in parts. Any other model is copied from it."""
        if not files.is_remote(self.location) or (self.is_hugging_face and not self.why_not_jax):
            return self
        try:
            with files.as_os_error(self.location):
                files.cloud().get(f"{self.location}/", f"{scratch}/model/", recursive=True)
        except OSError as error:
            raise InputError(f"Can't copy {self.location} to {scratch}: {files.reason(error)}.") from None
        return replace(self, location=str(scratch / "model"))

    def vocabulary(self) -> Vocabulary:
        return OwnTokenizer(Pretrained.find(self.location)) if self.is_hugging_face else Bytes()

    def on_devices(self, devices: Sequence[Any]) -> Decoder:
        from pipelines.serving.jax_decoder import JaxDecoder

        if not self.is_hugging_face:
            return JaxDecoder(*reference_weights(Path(self.location), self.manifest), devices)
        model = Pretrained.find(self.location)
        settings = model.settings(CONFIG)
        # A CPU computes bfloat16 no faster, and less exactly.
        is_narrow = (settings.get("dtype") or settings.get("torch_dtype")) != "float32" and devices[0].platform != "cpu"
        config = replace(transformer_config(model), compute_dtype="bfloat16" if is_narrow else "float32")
        return JaxDecoder(config, stored_weights(model, config), devices)

    def in_this_process(self) -> tuple[Vocabulary, Decoder]:
        """Compiled already, so that no request waits for that."""
        vocabulary, decoder = self._load()
        decoder.advance(first_step(self.manifest.context))
        return vocabulary, decoder

    def _load(self) -> tuple[Vocabulary, Decoder]:
        if self.why_not_jax:
            from pipelines.serving.torch_decoder import TorchDecoder

            both = TorchDecoder(self.location)
            return both, both
        import jax

        return self.vocabulary(), self.on_devices(jax.local_devices()[:1])
