"""tpu-ray status, doctor and memory."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from tpu_ray.cli.options import SliceOptions
from tpu_ray.cli.report import Report, reported
from tpu_ray.cluster.survey import silent_nodes, survey
from tpu_ray.core.errors import Diagnosis, GangError, InputError
from tpu_ray.deploy.connect import cluster_for, find_cluster, joined
from tpu_ray.deploy.transport import list_names
from tpu_ray.diagnosis.availability import diagnose_slice, slices_table
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.device_checks import measure, parse_probe, prove_collective
from tpu_ray.gang.spec import GangSpec
from tpu_ray.slices.inventory import LiveSlice
from tpu_ray.tracking.observer import TerminalObserver

# A report should say what is so now, not queue for a slice.
_NO_QUEUEING = {"slice_busy_s": 0, "slice_join_s": 0}


def show_status(cluster: str, as_json: bool) -> int:
    with reported(as_json) as report:
        if not (address := find_cluster(cluster)):
            raise InputError(
                "No Ray cluster is running here. Give --cluster ADDRESS, or start one: `tpu-ray up` on a pod, "
                "or `tpu-ray emulate v4-32`."
            )
        with joined(address):
            slices = survey(silent_nodes(survey()), with_runs=True)
        report.fields["slices"] = [
            {
                "name": live.name,
                "type": live.shape.name,
                "topology": live.shape.topology_name,
                "hosts": live.shape.hosts,
                "state": live.state,
                "missing": live.missing,
                "doubled": live.doubled,
                "held_by": live.holders,
                "emulated": live.emulated,
            }
            for live in slices
        ]
        report.findings = [finding for live in slices if (finding := diagnose_slice(live))]
        report.show(slices_table(slices) if slices else f"{address} has no TPU slice.")
    return report.exit_code


class _Observer(TerminalObserver):
    """Ranks count on across slices, so with several, a finding says which worker of which slice it means."""

    slices: Sequence[LiveSlice] = ()

    def located(self, finding: Diagnosis) -> Diagnosis:
        if len(self.slices) < 2 or not finding.hosts:
            return finding
        places = [
            f"worker {node.worker_id} of {live.name} at {node.address}" for live in self.slices for node in live.members
        ]
        who = list_names([f"host {rank} is {places[rank]}" for rank in finding.hosts])
        return replace(finding, summary=f"{finding.summary} ({who})")

    def warning(self, diagnosis: Diagnosis) -> None:
        super().warning(self.located(diagnosis))


@contextmanager
def _reserved(
    cluster: str, spec: GangSpec, report: Report, **listeners: Callable[..., None]
) -> Iterator[GangController]:
    observer = _Observer(report.terminal)
    observer.listeners.update(listeners)
    report.findings = observer.warnings
    report.fields.update(slice=spec.shape.name, hosts=spec.num_hosts, devices=spec.num_devices)

    with (
        cluster_for(cluster, spec.shape, observer.status, num_slices=spec.num_slices),
        closing(GangController(spec, observer)) as gang,
    ):
        gang.on_head_lost = report.fail_and_exit
        gang.reserve()
        observer.slices = gang.slices
        report.fields.update(emulated=gang.emulated, hosts=gang.num_hosts, slices=[live.name for live in gang.slices])
        try:
            yield gang
        except GangError as error:
            raise GangError(observer.located(error.diagnosis), list(map(observer.located, error.findings))) from None


def run_doctor(options: SliceOptions, as_json: bool) -> int:
    with reported(as_json) as report:

        def show_variables(variables: str, all_variables: str) -> None:
            report.fields["variables"] = all_variables
            report.show(variables)

        with _reserved(options.cluster, options.spec(**_NO_QUEUEING), report, preflight=show_variables) as gang:
            began = time.monotonic()
            gang.check()
            report.fields["preflight_s"] = seconds = time.monotonic() - began
            report.show(f"Preflight passed on {list_names([live.name for live in gang.slices])} in {seconds:.1f} s.")
            gang.start()
            report.show(f"Healthy: {prove_collective(gang)}.")
    return report.exit_code


def show_memory(options: SliceOptions, probe: str, as_json: bool) -> int:
    with reported(as_json) as report:
        spec = options.spec(**_NO_QUEUEING)
        probe_bytes = parse_probe(probe, spec.shape)
        with _reserved(options.cluster, spec, report) as gang:
            gang.start()
            memory = measure(gang, probe_bytes)
        report.fields = {"slice": spec.shape.name, **memory.to_json()}
        report.show(memory.table())
    return report.exit_code
