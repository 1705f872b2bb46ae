"""One script on all hosts, with restarts."""

import uuid
from collections.abc import Callable
from pathlib import Path

import ray

from tpu_ray import frameworks
from tpu_ray.cli.scripts import workdir
from tpu_ray.cli.scripts.bundle import Bundle
from tpu_ray.core.text import name_hosts, size
from tpu_ray.gang.actors import probe
from tpu_ray.gang.calls import Kind, per_host
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.policies import RetryPolicy
from tpu_ray.gang.recovery import Recovery
from tpu_ray.runtime.script import run_program

_COLLECT_TIMEOUT_S = 60


class Execution:
    def __init__(
        self, gang: GangController, bundle: Bundle, max_restarts: int, on_first_report: Callable[[], None]
    ) -> None:
        self.furthest_step = 0
        # A script that never reports may well be getting on, so only its budget stops it.
        policy = RetryPolicy(max_restarts, max_restarts, max_without_progress=max_restarts, max_restarts=max_restarts)
        self.recovery = Recovery(gang, policy, lambda: self.furthest_step)
        self._gang = gang
        self._bundle = bundle
        self._archive = ray.put(bundle.archive)
        self._id = uuid.uuid4().hex[:12]
        self._on_first_report = on_first_report
        self._reporter: int | None = None

    def run(self) -> None:
        gang = self._gang
        note = frameworks.framework_class(gang.spec.framework).emulated_script_note if gang.spec.framework else None
        if note and gang.slices[0].emulated and gang.spec.num_hosts > 1:
            gang.observer.status(note)
        gang.start()
        self.recovery.run(self._run_once)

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
        gang = self._gang
        gang.stop_runtimes("the script has ended")
        most = workdir.max_returned_bytes(len(gang.hosts.nodes))
        found = gang.hosts.try_all(
            lambda rank, actor: probe(actor, workdir.written_files, self._folder_name(rank), self._archive, most),
            _COLLECT_TIMEOUT_S,
            leaving_out=gang.dispatcher.unreachable if gang.dispatcher else (),
        )
        returned = {rank: files for rank, files in enumerate(found) if isinstance(files, bytes)}
        for rank, files in returned.items():
            workdir.extract(files, folder / f"host{rank}")
        if returned:
            gang.observer.status(f"Files written by {name_hosts(returned)}: {folder}")
        if kept := {rank: place for rank, place in enumerate(found) if isinstance(place, str)}:
            limit = size(most)
            gang.observer.status(f"Over {limit} was written, and stays on {name_hosts(kept)}, as in {kept[min(kept)]}")
        not_collected = {rank for rank, files in enumerate(found) if isinstance(files, str | Exception)}
        gang.hosts.try_all(
            lambda rank, actor: probe(actor, workdir.remove, self._folder_name(rank)),
            _COLLECT_TIMEOUT_S,
            not_collected,
        )

    def _folder_name(self, rank: int) -> str:
        return f"{self._id}-{rank}"

    def _run_once(self) -> None:
        gang, program = self._gang, self._bundle.program
        self._reporter = None
        folders = gang.hosts.ask_all(
            lambda rank, actor: probe(actor, workdir.unpack, self._folder_name(rank), self._archive)
        )
        name = "the script" if program.form == "-c" else program.target
        gang.submit(run_program, program, per_host(folders), name=name, kind=Kind.SCRIPT).result()
