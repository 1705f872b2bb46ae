"""Has the hosts agree on a program and compile it, once for the whole run and for later runs of the same job."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

from tpu_ray.core.errors import Cause, Diagnosis, GangError, Severity
from tpu_ray.core.files import default_cache_dir
from tpu_ray.diagnosis.agreement import diagnose_programs, odd_ones_out
from tpu_ray.diagnosis.memory import diagnose_need
from tpu_ray.gang.calls import per_host
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.slices.shape import SliceShape
from tpu_ray.training.worker import TrainWorker

MAX_BYTES = 2 * 2**30
_DIGEST_BYTES = hashlib.sha256().digest_size


class CompiledPrograms:
    """The driver keeps them, since JAX's own cache is written by one host and hosts share no disk."""

    def __init__(self, gang: GangController, use_cache: bool, has_mesh: bool) -> None:
        self._by_shape: dict[tuple[SliceShape, int], bytes] = {}
        self._were_loaded, self._trusts_cache = False, True
        self._gang, self._has_mesh = gang, has_mesh
        self._cache = ProgramCache(os.path.join(default_cache_dir(), "programs")) if use_cache else None
        self._warned = False

    @property
    def exported(self) -> bytes | None:
        """The programs for the slices that the gang now holds. Two of one name may differ in topology."""
        return self._by_shape.get(self._shape)

    @property
    def _shape(self) -> tuple[SliceShape, int]:
        return self._gang.slices[0].shape, self._gang.spec.num_slices

    def take_for_start(self) -> bytes | None:
        self._were_loaded = self.exported is not None
        return self.exported

    def discard(self, why: str) -> None:
        """The next start compiles, and replaces what the cache has."""
        self._by_shape.clear()
        self._were_loaded = self._trusts_cache = False
        self._gang.observer.status(f"The step will be compiled again, since {why}")

    def may_have_caused(self, failure: Diagnosis) -> bool:
        """For a failure before the first step of a start. A program that loads can still crash, or be refused."""
        were_loaded, self._were_loaded = self._were_loaded, False
        crashed = failure.cause is Cause.HOST_CRASHED and "SIGKILL" not in failure.summary
        refused = failure.cause in (Cause.USER_ERROR, Cause.UNKNOWN) and "JaxRuntimeError" in failure.summary
        return were_loaded and (crashed or refused)

    def prepare(self, workers: WorkerGroup, kind: str, step: int) -> bool:
        """Makes the hosts ready to run this step. True if that took a compile."""
        fingerprints = workers.run(TrainWorker.fingerprint, kind, step)
        if (odd := odd_ones_out(fingerprints)) and "program" not in self._gang.spec.skip_checks:
            other = next(rank for rank, own in enumerate(fingerprints) if own != fingerprints[odd[0]])
            wanted = [rank in (other, odd[0]) for rank in range(len(fingerprints))]
            texts = workers.run(TrainWorker.program_text, per_host(wanted))
            raise GangError(diagnose_programs(odd, {other: texts[other], odd[0]: texts[odd[0]]}))
        if not any(is_new for _, is_new in fingerprints):
            return False
        key = self._cache_key(workers, kind, step)
        cached = self._cache.get(key) if self._cache and key and self._trusts_cache else None
        self._were_loaded |= bool(cached)
        needs = workers.run(TrainWorker.compile, kind, step, cached)
        readings = [reading for _, host in needs for reading in host]
        too_big = diagnose_need(needs[0][0], readings, self._has_mesh)
        if too_big and "memory" not in self._gang.spec.skip_checks:
            raise GangError(too_big)
        exported, entry = workers.run(TrainWorker.export_compiled)[0], None
        if isinstance(exported, str):
            self._warn_once(exported)
        else:
            self._by_shape[self._shape], entry = exported
        if self._cache and key and entry:
            self._cache.put(key, entry)
        self._gang.observer.event("compiled", program=kind, bytes_needed=needs[0][0], cached=bool(cached and not entry))
        return True

    def _cache_key(self, workers: WorkerGroup, kind: str, step: int) -> str | None:
        """None if the hosts differ at all: each then compiles its own, as it would without a cache."""
        keys: set[str | None] = set(workers.run(TrainWorker.cache_key, kind, step)) if self._cache else set()
        return keys.pop() if len(keys) == 1 else None

    def _warn_once(self, why: str) -> None:
        if not self._warned:
            self._warned = True
            summary = "the compiled step can't be kept, so each restart will compile it again"
            fix = "Take host callbacks, such as jax.debug.print, out of the step, and leave JAX's persistent cache off."
            self._gang.observer.warning(Diagnosis(Cause.USER_ERROR, summary, fix, [], why, severity=Severity.WARNING))


class ProgramCache:
    """Compiled steps on the driver's disk. An entry that is damaged, or can't be read or written, is only a miss."""

    def __init__(self, folder: str, max_bytes: int = MAX_BYTES) -> None:
        self._folder = Path(folder)
        self._max_bytes = max_bytes

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            stored = (self._folder / key).read_bytes()
            digest, entry = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if hashlib.sha256(entry).digest() == digest:
                with suppress(OSError):
                    os.utime(self._folder / key)
                return entry
        return None

    def put(self, key: str, entry: bytes) -> None:
        if len(entry) > self._max_bytes:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room(len(entry))
            # A reader that comes too early finds the digest wrong.
            with (self._folder / key).open("wb") as file:
                file.writelines([hashlib.sha256(entry).digest(), entry])
        except OSError as error:
            with suppress(OSError):
                (self._folder / key).unlink()
            logging.getLogger("tpu_ray").info("The compiled step was not cached: %s", error)

    def _make_room(self, num_bytes: int) -> None:
        """Those that were used longest ago go first."""
        for entry in sorted(os.scandir(self._folder), key=lambda entry: entry.stat().st_mtime_ns, reverse=True):
            num_bytes += entry.stat().st_size
            if num_bytes > self._max_bytes:
                os.unlink(entry)
