"""Each judgement of an assumption, on what a TPU should show and on what it should not."""

import io
import json
import os
import re
import socket
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.standins.hosts import healthy_hosts, with_variables
from tests.standins.metadata import fake_metadata
from tpu_ray.assumptions.judgements import JUDGEMENTS
from tpu_ray.assumptions.seen import Death, Kernel, OnMesh, Release, RuntimeFacts, Seen, Stored, Trained, Waiting
from tpu_ray.assumptions.verdict import judge
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.messages import DeviceMemory
from tpu_ray.core.text import SCREEN_ROWS
from tpu_ray.diagnosis.facts import Holder
from tpu_ray.diagnosis.memory_report import MemoryReport, Probe
from tpu_ray.host.probes.network import listening_ports
from tpu_ray.host.probes.preemption import notice_values
from tpu_ray.slices.inventory import TOPOLOGY_LABEL, WORKER_LABEL, TpuNode
from tpu_ray.slices.shape import resolve_slice

GIB = 2**30
CANNOT_BE_TRIED = {"preemption", "torch_launch"}
ONLY_WITH_JAX = {
    *("multislice", "serialized_step", "mesh", "kernels"),
    *("flags", "profiler", "snapshot", "bucket", "sigterm_handler"),
}
CALM = {"instance/preempted": "FALSE", "instance/maintenance-event": "NONE"}
FAILURE = Diagnosis(Cause.TOPOLOGY_UNAVAILABLE, "no topology", "", [2])
SUMS = {"weights": 9, "key": 4}
SCRATCH = {"bytes_in_use": 2, "bytes_reserved": 27, "largest_free_block_bytes": 1, "bytes_limit": 31}
STRANGER = Holder(7, "ann", "python", "/dev/accel0")


def memory(hosts=4, limit=34088157184, rise=GIB):
    def readings(used):
        return [DeviceMemory(n // 4, f"tpu:{n}", used, limit, used, False) for n in range(4 * hosts)]

    return MemoryReport(readings(5), [], Probe(GIB, readings(5), readings(5 + rise)))


def as_assumed(name="v4-16"):
    """Two real slices."""
    shape = resolve_slice(name)
    count = 2 * shape.hosts
    ranks, workers = range(count), [*range(shape.hosts)] * 2
    labels = [{WORKER_LABEL: str(worker), TOPOLOGY_LABEL: shape.topology_name} for worker in workers]
    resources = [{"TPU": 4} | ({} if worker else {f"TPU-{name}-head": 1}) for worker in workers]
    sums, trained = [2 * count * (count + 1)] * count, [Trained(1.5, {"weights": 9})] * count
    return Seen(
        *(shape, 2, "jax", False),
        nodes=[TpuNode("id", "10.0.0.1", 1, *own) for own in zip(labels, resources, strict=True)],
        facts=healthy_hosts(shape, 2),
        pci_ids=[["0x0042", *["0x005e"] * 4]] * count,
        notices=[CALM] * count,
        network=[],
        started=[
            RuntimeFacts(100 + r, count - 1 - r, [*range(4 * r, 4 * r + 4)], 4 * count, [r // shape.hosts])
            for r in ranks
        ],
        sums=sums,
        holders=[[replace(STRANGER, pid=100 + rank)] for rank in ranks],
        listening=[[8431, 8471]] * count,
        memory=memory(count),
        metrics=[[(5, 32 * GIB)] * 4] * count,
        trained=trained,
        death=Death(3, Diagnosis(Cause.HOST_CRASHED, "the runtime was killed by SIGKILL", "", [3])),
        release=Release([[]] * count, 2.2),
        sums_after_restart=sums,
        trained_after_restart=trained,
        on_mesh=[OnMesh(Trained(1.5001, SUMS), (rank // 2,)) for rank in ranks],
        summed_apart=[[]] * count,
        scratch=[SCRATCH] * count,
        kernel=[Kernel(True, "abc")] * count,
        traced=[True] * count,
        waiting=Waiting([True] * (count - 1), [0.01] * (count - 1), sums),
        bucket="gs://bucket/run",
        stored=Stored([SUMS] * count, [SUMS] * count, True),
        from_snapshot=[SUMS] * count,
        exit_s=20,
        exit=Release([[]] * count, 3),
        handled_sigterm=[True] * count,
        unknown_flag=replace(FAILURE, evidence="ERROR: Unknown command line flag 'tpu_ray_no_such_flag'"),
        resized=[[2 * shape.hosts * (shape.hosts + 1)] * shape.hosts, sums],
        isolated=[RuntimeFacts(200, 0, [0, 1, 2, 3], 4, [0])] * count,
    )


def results(seen, result):
    verdicts = (judge(judgement, seen) for judgement in JUDGEMENTS)
    return {verdict.assumption: verdict.detail for verdict in verdicts if verdict.result == result}


def host_2(field, value=None, **changes):
    """What was seen, with another value on host 2."""
    values = list(getattr(as_assumed(), field))
    values[2] = value(values[2]) if callable(value) else replace(values[2], **changes) if changes else value
    return {field: values}


def variables(**values):
    return host_2("facts", lambda host: with_variables(host, **values))


ODD_BITS = Trained(1.5, {"weights": 8})
WRONG = [
    ("identity", variables(TPU_WORKER_ID=None), "host 2: no worker id"),
    ("identity", variables(TPU_WORKER_HOSTNAMES=None), "no list of hosts"),
    ("identity", host_2("facts", metadata_error="no answer in 1 s"), "no answer"),
    ("variables", variables(TPU_HOST_BOUNDS="1,1,1"), "host 2: TPU_HOST_BOUNDS"),
    ("pci", host_2("pci_ids", ["0x0099"] * 4), "host 2: 4 x 0x0099"),
    ("device_files", host_2("facts", device_files=tuple("abcdefgh")), "8 files"),
    ("ray_resources", host_2("nodes", resources={"TPU": 1, "TPU-v4-16-head": 1}), "TPU: 1"),
    ("ray_resources", host_2("nodes", resources={"TPU": 4}), "without TPU-v4-16-head"),
    ("ray_labels", host_2("nodes", labels={WORKER_LABEL: "0"}), "missing"),
    ("ray_labels", host_2("nodes", labels={WORKER_LABEL: "0", TOPOLOGY_LABEL: "2x2x4"}), "2x2x4"),
    ("open_ports", {"network": [replace(FAILURE, summary="8471 is shut")]}, "8471 is shut"),
    ("forked_runtime", {"started": FAILURE}, "no topology"),
    ("devices", host_2("started", device_ids=[8, 9, 10, 11, 0]), "5 local devices"),
    ("whole_slice", host_2("started", global_devices=4), "host 2: 4 in all"),
    ("whole_slice", host_2("started", device_ids=[0, 1, 2, 3]), "0-7, 12-15"),
    ("whole_slice", host_2("started", device_ids=[20, 21, 22, 23]) | {"framework": "torch_xla"}, "20-23"),
    ("process_index", host_2("started", process_index=0), "3, 2, 0, 0"),
    ("collective", host_2("sums", 12), "host 2: the sum is 12, of 40"),
    ("collective", {"sums": FAILURE}, "no topology"),
    ("multislice", host_2("started", slice_indices=[0]), "host 2: slice_index is 0"),
    ("isolated", host_2("isolated", global_devices=8), "host 2: 4 local devices, of 8"),
    ("isolated", {"isolated": FAILURE}, "no topology"),
    ("libtpu_port", host_2("listening", [8476]), "listens on 8476"),
    ("libtpu_port", variables(TPU_PROCESS_ADDRESSES="a:9000,b:9000"), "host 2"),
    ("holder", host_2("holders", []), "no holder"),
    ("holder", host_2("holders", [STRANGER]), "pid 7"),
    ("mesh", host_2("on_mesh", trained=Trained(1.6, SUMS)), "host 2: loss 1.6 with a tensor axis"),
    ("mesh", host_2("on_mesh", rows=(0, 1)), "only a part of their rows"),
    ("mesh", {"on_mesh": FAILURE}, "no topology"),
    ("kernels", host_2("kernel", is_right=False), "host 2: the result is wrong"),
    ("kernels", host_2("kernel", fingerprint="abd"), "host 2: the result is right, the program abd"),
    ("flags", {"unknown_flag": [16] * 4}, "the devices started"),
    ("flags", {"unknown_flag": FAILURE}, "not named"),
    ("profiler", host_2("traced", False), "host 2: the trace has no TPU"),
    ("waiting_host", {"waiting": Waiting([True, False, True], [0, 0, 0], [40] * 4)}, "host 1: it was not seen"),
    (
        "waiting_host",
        {"waiting": Waiting([True] * 3, [0, 0, 1], [40] * 4)},
        "host 2: it was seen to wait, and used 100",
    ),
    ("waiting_host", {"waiting": Waiting([True] * 3, [0] * 3, [39] * 4)}, "the sum is 39"),
    ("memory_in_use", host_2("scratch", SCRATCH | {"bytes_in_use": 29}), "host 2"),
    ("snapshot", host_2("from_snapshot", SUMS | {"key": 5}), "host 2: checksums 9, 5"),
    ("snapshot", host_2("from_snapshot", {}), "other shards"),
    ("resizing", {"resized": [[40, 40], [40] * 4]}, "the sum is 40, of 12"),
    ("resizing", {"resized": FAILURE}, "no topology"),
    ("clean_exit", {"exit": Release([[]] * 4, 20.4)}, "it took 20 s"),
    ("clean_exit", {"exit": Release([[], [STRANGER], [], []], 11)}, "host 1"),
    ("bucket", {"stored": Stored([SUMS] * 4, [SUMS] * 4, False)}, "written twice"),
    ("bucket", {"stored": Stored([SUMS] * 4, [SUMS, {}, SUMS, SUMS], True)}, "host 1: a checkpoint came back changed"),
    ("sigterm_handler", host_2("handled_sigterm", False), "host 2: the script's handler did not run"),
    ("usable_hbm", {"memory": memory(limit=30 * GIB)}, "30.00 GiB, against 30.75 GiB"),
    ("usable_hbm", {"memory": memory(limit=64 * GIB)}, "64.00 GiB"),
    ("memory_in_use", {"memory": memory(rise=0)}, "rose by 0 B"),
    ("metrics_port", host_2("metrics", [(None, None)] * 4), "0 devices"),
    ("same_bits", host_2("trained", ODD_BITS) | host_2("trained_after_restart", ODD_BITS), "host 2"),
    ("same_bits", host_2("summed_apart", ["torch.float32"]) | {"framework": "torch_xla"}, "float32 differently"),
    ("dead_peer", {"death": Death(3, None)}, "the call returned"),
    ("dead_peer", {"death": Death(3, replace(FAILURE, cause=Cause.HOST_CRASHED))}, "on host 2"),
    ("dead_peer", {"death": Death(2, FAILURE)}, "topology_unavailable"),
    ("chips_released", {"release": Release([[], [STRANGER], [], []], 10)}, "host 1: after 10.0 s, /dev/accel0"),
    ("restart", {"sums_after_restart": FAILURE}, "no topology"),
    ("serialized_step", host_2("trained_after_restart", ODD_BITS), "host 2"),
    ("serialized_step", {"trained_after_restart": FAILURE}, "no topology"),
    ("notice_keys", host_2("notices", {}), "neither key"),
    ("notice_keys", host_2("notices", CALM | {"instance/maintenance-event": "none"}), "is none"),
]


def test_all_hold_on_a_slice_that_is_as_assumed():
    assert results(as_assumed(), "does not hold") == {}
    assert results(as_assumed(), "not checked").keys() == CANNOT_BE_TRIED


@pytest.mark.parametrize(("name", "changes", "said"), WRONG, ids=[name for name, _, _ in WRONG])
def test_a_wrong_fact_fails_its_own_assumption_alone(name, changes, said):
    broken = results(replace(as_assumed(), **changes), "does not hold")
    assert list(broken) == [name]
    assert said in broken[name]


def test_every_assumption_that_is_tried_can_fail():
    assert {name for name, _, _ in WRONG} | CANNOT_BE_TRIED == {judgement.__name__ for judgement in JUDGEMENTS}


@pytest.mark.parametrize(
    ("changes", "left_open"),
    [
        ({"framework": "torch_xla"}, ONLY_WITH_JAX),
        ({"bucket": None, "exit_s": 0, "unknown_flag": None}, {"bucket", "clean_exit", "flags"}),
        ({"started": FAILURE}, {"devices", "whole_slice", "process_index", "multislice", "holder"}),
        ({"notices": [None] * 4, "network": None, "death": None}, {"notice_keys", "open_ports", "dead_peer"}),
        ({"metrics": [None] * 4, "memory": memory(limit=None)}, {"metrics_port", "usable_hbm"}),
    ],
)
def test_what_was_not_tried_is_not_said_to_hold(changes, left_open):
    assert results(replace(as_assumed(), **changes), "not checked").keys() == left_open | CANNOT_BE_TRIED


def test_the_page_lists_the_same_assumptions_each_with_a_source():
    page = (Path(__file__).parents[2] / "docs/assumptions.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| .+ \| .+ \| (.+) \|$", page, re.M)
    assert [name for name, _ in rows] == [judgement.__name__ for judgement in JUDGEMENTS]
    assert all(re.search(r"\.py`|https://|^None", source) for _, source in rows)


def test_the_probes_read_ports_and_notice_keys(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert port in listening_ports(os.getpid())
    assert port not in listening_ports(os.getpid())
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    assert notice_values() is None
    monkeypatch.setattr("tpu_ray.host.probes.preemption.NOTICE_TIMEOUT_S", 30)
    with fake_metadata() as metadata:
        monkeypatch.setenv("GCE_METADATA_IP", metadata.address)
        assert notice_values() == CALM


@pytest.mark.slow
def test_one_that_does_not_hold_fails_the_run_and_is_on_one_screen_and_in_the_record(tmp_path, monkeypatch):
    from pipelines.stages import assumptions as stage
    from tpu_ray.tracking.observer import TerminalObserver
    from tpu_ray.tracking.run_folder import RunFolder
    from tpu_ray.tracking.terminal import Terminal

    seen = replace(as_assumed("v4-4096"), sums_after_restart=FAILURE, listening=[[8471], []] * 512)
    monkeypatch.setattr(stage, "look_at_hosts", lambda controller, bucket: seen)
    monkeypatch.setattr(stage, "try_runtimes", lambda controller, seen: None)
    observer = TerminalObserver(Terminal(screen := io.StringIO()), folder := RunFolder(tmp_path))
    job = SimpleNamespace(
        controller=None, say=observer.status, observer=observer, record=SimpleNamespace(folder=folder), folder=tmp_path
    )
    job.prepared = SimpleNamespace(lineage=SimpleNamespace(checkpoint_dir="gs://bucket/run"))
    with pytest.raises(GangError, match="2 of tpu_ray's assumptions do not hold"):
        stage.assumptions(job)
    assert re.search(r"^restart +does not hold +topology_unavailable on host 2", screen.getvalue(), re.M)
    assert len(screen.getvalue().splitlines()) < SCREEN_ROWS
    assert "emulated, so" not in screen.getvalue()
    record = json.loads((tmp_path / "assumptions.json").read_text())
    assert record["failures"] == {"sums_after_restart": FAILURE.to_json()}
