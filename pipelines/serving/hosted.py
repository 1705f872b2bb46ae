"""A model as a replica holds it: in its own process, or on a slice. Neither blocks the event loop once it is made."""

import asyncio
import shutil
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tpu_ray
from pipelines.data.pretrained import Pretrained
from pipelines.serving.batching import Decoder, Step, first_step
from pipelines.serving.loading import StoredModel
from pipelines.serving.stored import WEIGHTS
from tpu_ray.core import Timeouts
from tpu_ray.core.transfer import File, Run, folder_on_this_host, upload

# Long enough for a failed replica to let go of the slice, and short enough for someone who is waiting at a prompt.
SLICE_BUSY_S = 30


class OnCpu:
    """Runs each step in the replica's own process."""

    def __init__(self, model: StoredModel) -> None:
        self.context = model.manifest.context
        self.vocabulary, self._decoder = model.in_this_process()

    async def advance(self, step: Step) -> list[int]:
        return await asyncio.to_thread(self._decoder.advance, step)

    def check_health(self) -> None:
        """It lives as long as the replica's process does."""

    def close(self) -> None:
        """It holds nothing else."""


class OnSlice:
    """Runs each step as a gang call on a slice that it has reserved."""

    def __init__(self, model: StoredModel, slice_name: str, options: dict[str, Any], *, ship: bool) -> None:
        """Unless `ship`, hosts that all see a Hugging Face model's folder read their parts of it there."""
        timeouts = {"slice_busy_s": SLICE_BUSY_S, **(options.get("timeouts") or {})}
        self._timeouts, self.context, self.vocabulary = (
            Timeouts.of(timeouts),
            model.manifest.context,
            model.vocabulary(),
        )
        first = first_step(self.context)
        self._compiled = {_programs(first)}
        self._gang = tpu_ray.reserve(slice_name, **{**options, "timeouts": timeouts})
        try:
            run = partial(self._gang.run, timeout_s=self._timeouts.slow_phase_s)
            copy = _deliver(model, run, ship=ship)
            self._decoder = self._gang.spawn(_load_shards, model, copy, timeout_s=self._timeouts.slow_phase_s)
            run(_advance, self._decoder, first)  # This also connects the hosts.
        except BaseException:
            self._gang.close()
            raise

    async def advance(self, step: Step) -> list[int]:
        is_compiled = any(_programs(step) <= known for known in self._compiled)
        timeout_s = self._timeouts.stall_s if is_compiled else self._timeouts.slow_phase_s
        self._compiled.add(_programs(step))
        pending = await asyncio.to_thread(self._gang.submit, _advance, self._decoder, step, timeout_s=timeout_s)
        tokens: list[int] = (await pending)[0]
        return tokens

    def check_health(self) -> None:
        self._gang.check_health()

    def close(self) -> None:
        self._gang.close()


def _programs(step: Step) -> frozenset[tuple[int, int, bool]]:
    return frozenset((step.slots, step.length, len(feed.tokens) > 1) for feed in step.feeds)


def _deliver(model: StoredModel, run: Run, *, ship: bool) -> str:
    if model.is_hugging_face:
        return Pretrained.find(model.location).deliver(run, ship=ship)
    folder, copy = Path(model.location), f"model-{uuid.uuid4().hex}"
    upload("The model", [File.at(folder / WEIGHTS, folder)], copy, run)
    return copy


# The rest runs on the hosts.


def _load_shards(model: StoredModel, copy: str) -> Decoder:
    import jax

    folder = folder_on_this_host(copy)
    try:
        return replace(model, location=folder).on_devices(jax.devices())
    finally:
        if folder != copy:  # It was shipped, and is not the model's own folder.
            shutil.rmtree(folder)


def _advance(decoder: Decoder, step: Step) -> list[int]:
    return decoder.advance(step)
