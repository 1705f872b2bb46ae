"""Which model to serve, and on what. The command and a Serve config file both come through here."""

from dataclasses import dataclass
from pathlib import Path

from pipelines.serving.hosted import OnCpu, OnSlice
from pipelines.serving.loading import StoredModel
from tpu_ray.app import GangSpec, SliceShape, fetch_model, model_name, resolve_slice
from tpu_ray.core import InputError, Timeouts


@dataclass(frozen=True)
class ModelSource:
    """The arguments that `serve` and `build_app` share. Bad ones are refused before there is a cluster."""

    model: str
    tracking_uri: str | None = None
    slice: str | None = None
    env: dict[str, str] | None = None
    skip_checks: list[str] | None = None
    timeouts: dict[str, float] | None = None

    def __post_init__(self) -> None:
        if shape := self.shape:
            GangSpec(shape, env=self.env or {}, skip_checks=self.skip_checks or (), timeouts=Timeouts.of(self.timeouts))
        elif self.env or self.skip_checks or self.timeouts:
            raise InputError("--env, --skip-check and --timeout are for a slice's runtimes, so they need --slice.")

    @property
    def shape(self) -> SliceShape | None:
        return None if self.slice is None else resolve_slice(self.slice)

    @property
    def names(self) -> list[str]:
        return [model_name(self.model), self.model]

    def fetch(self, scratch: Path) -> "Fetched":
        model = StoredModel.open(fetch_model(self.model, self.tracking_uri, scratch).location)
        if self.slice and model.why_not_jax:
            raise InputError(f"{model.why_not_jax} So it is served only on the CPU. Leave out --slice.")
        model = model.readable(scratch)
        return Fetched(self, model, is_a_copy=Path(model.location).is_relative_to(scratch))

    def load(self, scratch: Path) -> OnCpu | OnSlice:
        return self.fetch(scratch).load(scratch)


@dataclass(frozen=True)
class Fetched:
    """A model whose files this node can read."""

    source: ModelSource
    model: StoredModel
    is_a_copy: bool

    def load(self, scratch: Path) -> OnCpu | OnSlice:
        source = self.source
        if source.slice is None:
            return OnCpu(self.model)
        options = {"env": source.env, "skip_checks": source.skip_checks or (), "timeouts": source.timeouts}
        return OnSlice(self.model, source.slice, options, ship=self.is_a_copy)
