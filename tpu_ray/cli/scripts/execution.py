"""One script on all hosts, with restarts."""

import shlex
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray

from tpu_ray import frameworks
from tpu_ray.cli.scripts import workdir
from tpu_ray.cli.scripts.bundle import Bundle
from tpu_ray.core.errors import Cause, GangError, Severity
from tpu_ray.core.messages import Raised
from tpu_ray.core.redaction import remember_all, secrets_in_config
from tpu_ray.core.signals import Interrupts
from tpu_ray.core.text import name_hosts, size
from tpu_ray.core.transfer import download, folder_on_this_host, upload
from tpu_ray.diagnosis.failure import ON_PURPOSE, diagnose_failure, first_causes
from tpu_ray.gang.actors import probe
from tpu_ray.gang.calls import Kind, per_host
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.policies import RetryPolicy, ScalingPolicy
from tpu_ray.gang.preemption import PreemptionWatch
from tpu_ray.gang.recovery import Recovery
from tpu_ray.runtime.script import run_program

_COLLECT_TIMEOUT_S = 60
_ANSWER_S = 5
_POLL_S = 0.05
_WAYS_TO_STOP = (*ON_PURPOSE, "BrokenProcessPool")


def retry_policy(max_restarts: int) -> RetryPolicy:
    """A script that never reports may well be getting on, so only its budget stops it."""
    return RetryPolicy(max_restarts, max_restarts, max_without_progress=max_restarts, max_restarts=max_restarts)


class Execution:
    """Ships a script, runs it until it ends on every host, and collects the files that it wrote."""

    def __init__(
        self,
        gang: GangController,
        bundle: Bundle,
        max_restarts: int,
        on_first_report: Callable[[], None],
        interrupts: Interrupts | None = None,
    ) -> None:
        self.furthest_step = 0
        self.recovery = Recovery(gang, retry_policy(max_restarts), ScalingPolicy())
        self._gang, self._bundle, self._interrupts = gang, bundle, interrupts or Interrupts()
        self._folder = workdir.folder_name(uuid.uuid4().hex[:12])
        self._on_first_report = on_first_report
        self._reporter: int | None = None
        self._last_report: tuple[int, float] | None = None
        self._params_from: int | None = None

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

    def on_report(self, rank: int, step: int, metrics: dict[str, float], at_s: float = 0) -> None:
        """One host's metrics stand for all. Which one is open, since a script may report from process 0 alone."""
        if self._reporter is None:
            self._reporter = rank
            self._on_first_report()
        if rank == self._reporter:
            self.furthest_step = max(self.furthest_step, step)
            named = {name if "/" in name else f"train/{name}": value for name, value in metrics.items()}
            if (last := self._last_report) and step > last[0]:
                named.setdefault("train/step_time_s", (at_s - last[1]) / (step - last[0]))
            self._last_report = step, at_s
            self._gang.observer.event("step", step=step, metrics=named)

    def on_params(self, rank: int, params: dict[str, Any]) -> None:
        if self._params_from is None:
            self._params_from = rank
            self._on_first_report()
        if rank == self._params_from:
            remember_all(secrets_in_config(params))
            self._gang.observer.event("params_logged", params=params)

    def collect_files(self, folder: Path) -> list[dict[str, Any]]:
        """Brings back what the script wrote, from every host that still answers. Says what has stayed where."""
        gang, hosts = self._gang, self._gang.hosts
        gang.stop_runtimes("the script has ended")
        max_bytes = workdir.max_returned_bytes(len(hosts.nodes))
        start, shipped = self._bundle.program.folder, ray.put(self._bundle.files)
        found = hosts.try_all(
            lambda rank, actor: probe(actor, workdir.written_files, f"{self._folder}-{rank}", start, shipped),
            _COLLECT_TIMEOUT_S,
            leaving_out=gang.dispatcher.unreachable if gang.dispatcher else (),
        )
        collected, kept = set(), {}
        for rank, files in enumerate(found):
            if isinstance(files, list) and sum(file.num_bytes for file in files) > max_bytes:
                kept[rank] = files
            elif isinstance(files, list):
                with suppress(GangError):
                    download(files, folder / f"host{rank}", partial(hosts.probe_one, rank))
                    collected.add(rank)
        if returned := [rank for rank in collected if found[rank]]:
            gang.observer.status(f"Files written by {name_hosts(returned)}: {folder}")
        if kept:
            gang.observer.status(
                f"Over {size(max_bytes)} was written, and stays on {name_hosts(kept)}, "
                f"as in {kept[min(kept)][0].path}. To get it, run: tpu-ray fetch {shlex.quote(str(folder.parent))}"
            )
        hosts.try_all(
            lambda rank, actor: probe(actor, workdir.remove, f"{self._folder}-{rank}"),
            _COLLECT_TIMEOUT_S,
            set(range(len(found))) - collected,
        )
        return [
            {
                "rank": rank,
                "node_id": hosts.nodes[rank].node_id,
                "address": hosts.nodes[rank].address,
                "files": {file.name: str(file.path) for file in files},
            }
            for rank, files in kept.items()
        ]

    def _in_own_folder(self, function: Callable[..., Any], folder: str, *args: Any) -> list[Any]:
        """Hosts may share a home folder, so each adds its rank to the name."""
        shared = [ray.put(argument) for argument in args]
        return self._gang.hosts.ask_all(lambda rank, actor: probe(actor, function, f"{folder}-{rank}", *shared))

    def _run_once(self) -> None:
        gang, bundle = self._gang, self._bundle
        self._reporter = self._last_report = None
        upload("The script's folder", bundle.files, self._folder, self._in_own_folder, chunks=bundle.chunks)
        folders = self._in_own_folder(folder_on_this_host, self._folder)
        name = "the script" if bundle.program.form == "-c" else bundle.program.target
        script = gang.submit(run_program, bundle.program, per_host(folders), name=name, kind=Kind.SCRIPT)
        notices, interrupts = PreemptionWatch(gang, may_move=self.recovery.allows_preemption), self._interrupts
        with interrupts.deferred(lambda _: None), notices.polling():
            while not (script.done() or interrupts.received or notices.preemption()):
                time.sleep(_POLL_S)
            notice = None if script.done() else notices.preemption()
            if not script.done():
                self._let_it_save(notice.summary.capitalize() if notice else "Stopping")
        if interrupts.received:
            raise KeyboardInterrupt
        if notice:
            raise GangError(
                replace(notice, fix="Run it again once there is a slice. --max-restarts N does so by itself.")
            )
        script.result()

    def _let_it_save(self, why: str) -> None:
        gang, dispatcher, save_s = self._gang, self._gang.running(), self._gang.spec.timeouts.save_s
        ask = partial(gang.hosts.try_all, leaving_out=dispatcher.unreachable)
        dispatcher.is_saving = True
        if True in ask(lambda _, actor: actor.expects_sigterm.remote(), _ANSWER_S):
            gang.observer.status(
                f"{why}: the script gets SIGTERM, and {save_s:g} s to save (--timeout save_s=SECONDS). "
                "Press Ctrl-C again to exit at once."
            )
            ended = ask(lambda _, actor: actor.terminate.remote(save_s), save_s + _ANSWER_S)
            if late := [rank for rank, own in enumerate(ended) if own is False]:
                gang.observer.status(f"The script has not ended on {name_hosts(late)}, and is killed there")
            failures = [
                diagnose_failure(rank, own, "while it was to save, the script")
                for rank, own in enumerate(ended)
                if isinstance(own, Raised) and not own.message.startswith(_WAYS_TO_STOP)
            ]
            for found in first_causes(failures):
                if found.cause is not Cause.PEER_FAILED:
                    gang.observer.warning(replace(found, severity=Severity.WARNING))
        gang.stop_runtimes("the script was stopped")
