"""One script on all hosts, with restarts."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray

from tpu_ray import frameworks
from tpu_ray.cli.scripts import workdir
from tpu_ray.cli.scripts.bundle import Bundle
from tpu_ray.core.errors import GangError
from tpu_ray.core.text import name_hosts, size
from tpu_ray.core.transfer import download, folder_on_this_host, upload
from tpu_ray.gang.actors import probe
from tpu_ray.gang.calls import Kind, per_host
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.policies import RetryPolicy, ScalingPolicy
from tpu_ray.gang.recovery import Recovery
from tpu_ray.runtime.script import run_program

_COLLECT_TIMEOUT_S = 60


def retry_policy(max_restarts: int) -> RetryPolicy:
    """A script that never reports may well be getting on, so only its budget stops it."""
    return RetryPolicy(max_restarts, max_restarts, max_without_progress=max_restarts, max_restarts=max_restarts)


class Execution:
    """Ships a script, runs it until it ends on every host, and collects the files that it wrote."""

    def __init__(
        self, gang: GangController, bundle: Bundle, max_restarts: int, on_first_report: Callable[[], None]
    ) -> None:
        self.furthest_step = 0
        self.recovery = Recovery(gang, retry_policy(max_restarts), ScalingPolicy())
        self._gang = gang
        self._bundle = bundle
        self._folder = workdir.folder_name(uuid.uuid4().hex[:12])
        self._on_first_report = on_first_report
        self._reporter: int | None = None

    def run(self) -> None:
        gang = self._gang
        note = frameworks.framework_class(gang.spec.framework).emulated_script_note if gang.spec.framework else None
        if note and gang.emulated and gang.spec.num_hosts > 1:
            gang.observer.status(note)
        gang.start()
        restart = None
        while True:
            try:
                if restart:
                    self.recovery.restart(restart)
                    self.recovery.has_recovered()
                return self._run_once()
            except GangError as error:
                restart = self.recovery.plan(error, self.furthest_step)

    def on_report(self, rank: int, step: int, metrics: dict[str, float]) -> None:
        """One host's metrics stand for all. Which one is open, since a script may report from process 0 alone."""
        if self._reporter is None:
            self._reporter = rank
            self._on_first_report()
        if rank == self._reporter:
            self.furthest_step = max(self.furthest_step, step)
            named = {name if "/" in name else f"train/{name}": value for name, value in metrics.items()}
            self._gang.observer.event("step", step=step, metrics=named)

    def collect_files(self, folder: Path) -> None:
        """Brings back what the script wrote into its working folder, from every host that still answers."""
        gang, hosts = self._gang, self._gang.hosts
        gang.stop_runtimes("the script has ended")
        max_bytes, shipped = workdir.max_returned_bytes(len(hosts.nodes)), ray.put(self._bundle.files)
        found = hosts.try_all(
            lambda rank, actor: probe(actor, workdir.written_files, f"{self._folder}-{rank}", shipped, max_bytes),
            _COLLECT_TIMEOUT_S,
            leaving_out=gang.dispatcher.unreachable if gang.dispatcher else (),
        )
        collected = set()
        for rank, files in enumerate(found):
            if isinstance(files, list):
                with suppress(GangError):
                    download(files, folder / f"host{rank}", partial(hosts.probe_one, rank))
                    collected.add(rank)
        if returned := [rank for rank in collected if found[rank]]:
            gang.observer.status(f"Files written by {name_hosts(returned)}: {folder}")
        if kept := {rank: place for rank, place in enumerate(found) if isinstance(place, str)}:
            limit = size(max_bytes)
            gang.observer.status(f"Over {limit} was written, and stays on {name_hosts(kept)}, as in {kept[min(kept)]}")
        not_collected = set(range(len(found))) - collected
        hosts.try_all(
            lambda rank, actor: probe(actor, workdir.remove, f"{self._folder}-{rank}"),
            _COLLECT_TIMEOUT_S,
            not_collected,
        )

    def _in_own_folder(self, function: Callable[..., Any], folder: str, *args: Any) -> list[Any]:
        """Hosts may share a home folder, so each adds its rank to the name."""
        shared = [ray.put(argument) for argument in args]
        return self._gang.hosts.ask_all(lambda rank, actor: probe(actor, function, f"{folder}-{rank}", *shared))

    def _run_once(self) -> None:
        gang, bundle = self._gang, self._bundle
        self._reporter = None
        upload("The script's folder", bundle.files, self._folder, self._in_own_folder, chunks=bundle.chunks)
        folders = self._in_own_folder(folder_on_this_host, self._folder)
        name = "the script" if bundle.program.form == "-c" else bundle.program.target
        gang.submit(run_program, bundle.program, per_host(folders), name=name, kind=Kind.SCRIPT).result()
