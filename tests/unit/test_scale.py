"""At 1,024 hosts, on generated facts: whatever is shown fits a screen, and the work grows in step with the hosts."""

import io
import json
import pickle
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.records import read_events
from tests.standins.hosts import JAX, healthy_hosts, python_with, with_variables
from tpu_ray.cli.scripts.execution import Execution
from tpu_ray.core.clock import Clock
from tpu_ray.core.errors import Diagnosis, GangError, findings_json
from tpu_ray.core.messages import HostMemory, HostView, NewInputs, Phase, Progress, Raised, Stack, Unreachable
from tpu_ray.diagnosis import agreement, memory
from tpu_ray.diagnosis.availability import slices_table, why_unavailable
from tpu_ray.diagnosis.checks import run_checks, variables_table
from tpu_ray.diagnosis.checks.network import check_links, plan_links
from tpu_ray.diagnosis.explain import explain
from tpu_ray.diagnosis.facts import Holder, Package
from tpu_ray.diagnosis.failure import diagnose_failure, first_causes
from tpu_ray.diagnosis.memory_report import MemoryReport, memory_metrics
from tpu_ray.diagnosis.pace import diagnose_slow_host
from tpu_ray.diagnosis.stall import diagnose_stall, diagnose_start
from tpu_ray.gang.observer import worth_showing
from tpu_ray.gang.output import fold
from tpu_ray.host.probes.gather import complete, hand_over, hold_back
from tpu_ray.slices.inventory import POD_TYPE_LABEL, SLICE_LABEL, WORKER_LABEL, TpuNode, group_into_slices
from tpu_ray.slices.shape import resolve_slice
from tpu_ray.tracking.memory_chart import draw_memory
from tpu_ray.tracking.observer import TerminalObserver
from tpu_ray.tracking.run_folder import RunFolder
from tpu_ray.tracking.terminal import Terminal

pytestmark = pytest.mark.slow

MANY = 1024
GIB = 2**30
WAITING = Stack(("train.py:9 in main", "/env/jax/_src/array.py:640 in _value"), "x", on_lock=True)


class Rank(int):
    """Compares in Python, so that a search through a list of ranks counts as work."""

    __hash__ = int.__hash__

    def __eq__(self, other):
        return int.__eq__(self, other)


def ranks(count):
    return map(Rank, range(count))


def work_of(function):
    """The lines of Python that it runs."""
    lines, earlier = 0, sys.gettrace()

    def trace(*_):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return lines


def growth(case):
    """For four times the hosts: 4 if the work is linear, and towards 16 if any is quadratic."""
    case(8)()  # Fills the caches that do not depend on the hosts.
    return work_of(case(MANY)) / work_of(case(MANY // 4))


def shown(result):
    if isinstance(result, list):
        return str(GangError(result[0], result))
    assert isinstance(result, str | Diagnosis)
    return str(result)


def rows_on_screen(text):
    return sum(1 + max(0, len(line) - 1) // 120 for line in text.splitlines())


def shape_of(hosts):
    return resolve_slice(f"tpu7x-{8 * hosts}")


def check(hosts, shape, num_slices=1):
    return run_checks(hosts, shape, framework="jax", num_slices=num_slices, emulated=False, skip=())


def plan_for(hosts, shape):
    options = {"framework": "jax", "coordinator_rank": 0, "coordinator_port": 8482, "num_slices": 1, "emulated": False}
    return plan_links(hosts, shape, **options)


def each_broken_in_its_own_way(count):
    return [
        replace(
            with_variables(host, TPU_WORKER_ID=f"x{rank}", TPU_VISIBLE_CHIPS=str(rank), XLA_FLAGS=f"--x={rank}" * 30),
            rank=rank,
            chips=3 if rank % 2 else 4,
            forbidden_files=host.device_files if rank % 3 else (),
            holders=(Holder(rank, "ann", "python train.py " * 9, "/dev/vfio/0"),),
            python=python_with(JAX | {"jaxlib": Package(f"0.9.{rank}")}),
        )
        for rank, host in zip(ranks(count), healthy_hosts(shape_of(count)), strict=True)
    ]


def nodes(pod_type, places):
    labels = ({SLICE_LABEL: name, POD_TYPE_LABEL: pod_type, WORKER_LABEL: str(worker)} for name, worker in places)
    return [TpuNode(f"{n:056x}", f"10.0.0.{n}", 1, own, {"TPU": 4}) for n, own in enumerate(labels)]


def held(nodes):
    return [
        replace(node, held_by=f"tpu_ray ann@workstation pid {n} (Ray job 01000000)") for n, node in enumerate(nodes)
    ]


def readings(count, factor=1):
    return [
        memory.DeviceMemory(
            rank, f"tpu:{4 * rank + n}", factor * (GIB if rank % 3 else 9 * GIB + rank), 32 * GIB, GIB, False
        )
        for rank in ranks(count)
        for n in range(4)
    ]


def own_stack(rank):
    return Stack(tuple(f"/a/long/way/down/train.py:{rank} in f{depth}" for depth in range(30)), "data = file.read()")


# Each case makes its facts for so many hosts, and gives the driver's work on them.


def preflight_each_different(count):
    hosts = each_broken_in_its_own_way(count)
    return lambda: check(hosts, shape_of(count))


def preflight_all_alike(count):
    hosts = healthy_hosts(shape_of(count))
    too_long = hosts[0].value("TPU_WORKER_HOSTNAMES") + ",one-more"
    hosts = [with_variables(host, TPU_WORKER_HOSTNAMES=too_long) for host in hosts]
    return lambda: check(hosts, shape_of(count))


def preflight_many_slices(count):
    hosts = healthy_hosts(shape_of(4), count // 4)
    hosts[::4] = [with_variables(host, TPU_WORKER_HOSTNAMES="a,b,c,d") for host in hosts[::4]]
    return lambda: check(hosts, shape_of(4), count // 4)


def variables(count):
    hosts = each_broken_in_its_own_way(count)
    return lambda: variables_table(hosts, whole=True) and variables_table(hosts)


def links_all_blocked(count):
    hosts = healthy_hosts(shape_of(count))

    def work():
        plan = plan_for(hosts, shape_of(count))
        return check_links(plan, plan.targets, {rank: [8471] for rank in range(0, count, 2)})

    return work


def status_of_small_slices(count):
    found = nodes("v4-8", [(f"slice-{n}", 0) for n in range(count)])
    found[::2] = held(found[::2])
    return lambda: slices_table(group_into_slices(found))


def status_of_a_slice_with_many_holders(count):
    found = held(nodes(f"v5p-{8 * count}", [("pod", n) for n in range(count)]))
    return lambda: slices_table(group_into_slices(found))


def every_slice_busy(count):
    found = held(nodes("v4-8", [(f"slice-{n}", 0) for n in range(count)]))
    return lambda: why_unavailable(group_into_slices(found), resolve_slice("v4-8"), 1)


def workers_doubled(count):
    found = nodes(f"v5p-{8 * count}", [("pod", n - n % 2) for n in range(count)])
    return lambda: why_unavailable(group_into_slices(found), resolve_slice(f"v5p-{8 * count}"), 1)


def stall_each_elsewhere(count):
    views = [HostView(rank, Progress(5, 5), own_stack(rank) if rank % 2 else WAITING) for rank in ranks(count)]
    return lambda: diagnose_stall(views, "no step has finished for 120 s", "stall_timeout_s")


def start_each_elsewhere(count):
    views = [
        HostView(r, Progress(phase=Phase.IMPORTING if r % 2 else Phase.JOINING), own_stack(r)) for r in ranks(count)
    ]
    return lambda: diagnose_start(views, 180)


def each_raises_its_own(count):
    frames = '  File "train.py", line 3, in f\n    g()\n' * 40
    found = diagnose_failure(0, Raised("KeyError: 0", f"Traceback:\n{frames}KeyError: 0"), "f")
    findings = [replace(found, hosts=[rank], summary=f"f raised KeyError: {rank}") for rank in ranks(count)]
    return lambda: first_causes(findings)


def all_lost(count):
    return lambda: first_causes([diagnose_failure(rank, Unreachable(f"no {rank}", False), "") for rank in ranks(count)])


def all_independent(count):
    return lambda: agreement.diagnose_devices([agreement.Devices("tpu", 0, 1, 4, 4)] * count, "tpu", 4)


def each_its_own_loss(count):
    return lambda: agreement.diagnose_losses(1, [float(rank) for rank in range(count)])


def each_its_own_state(count):
    return lambda: agreement.diagnose_state(1, [{"w": rank, "b": 1} for rank in range(count)])


def half_with_new_inputs(count):
    progress = [Progress(6, new_inputs=NewInputs(7, "a", "b")) if rank % 2 else Progress(7) for rank in range(count)]
    return lambda: agreement.diagnose_new_inputs(progress)


def a_third_slow(count):
    return lambda: diagnose_slow_host([[0.01 if rank % 3 else 2] * 20 for rank in range(count)], 2)


def memory_table(count):
    report = MemoryReport(readings(count), [HostMemory(GIB, 2 * GIB)] * count)
    return lambda: report.table(whole=True) and report.table()


def memory_warnings(count):
    history = [readings(count, factor) for factor in range(1, 7)]
    return lambda: [memory.diagnose_growth(history), memory.diagnose_imbalance(history[0])]


def a_log_line_each_step(count):
    printed = {rank: [f"step {step}: host {rank} took 0.{rank} s" for step in range(3)] for rank in ranks(count)}
    return lambda: "\n".join(worth_showing(list(fold(printed))))


def lines_that_wait_for_each_other(count):
    printed = {rank: [f"link {rank}", f"link {rank + 1}", f"pair {rank}", f"pair {rank ^ 1}"] for rank in ranks(count)}
    return lambda: "\n".join(worth_showing(list(fold(printed))))


def a_log_to_explain(count):
    log = "".join(f"[host {rank}] RuntimeError: Failed to get global TPU topology.\n" for rank in range(count))
    return lambda: explain(io.BytesIO(log.encode()))


CASES = [
    *(preflight_each_different, preflight_all_alike, preflight_many_slices, variables, links_all_blocked),
    *(status_of_small_slices, status_of_a_slice_with_many_holders, every_slice_busy, workers_doubled),
    *(stall_each_elsewhere, start_each_elsewhere, each_raises_its_own, all_lost, a_third_slow),
    *(all_independent, each_its_own_loss, each_its_own_state, half_with_new_inputs, memory_table, memory_warnings),
    *(a_log_line_each_step, lines_that_wait_for_each_other, a_log_to_explain),
]


@pytest.mark.parametrize("case", CASES)
def test_it_fits_a_screen(case):
    result = case(MANY)()
    assert 0 < rows_on_screen(shown(result)) <= 40
    for finding in result[:20] if isinstance(result, list) else ():
        assert rows_on_screen(str(finding)) <= 40


@pytest.mark.parametrize("case", CASES)
def test_its_work_is_linear(case):
    assert growth(case) < 4.4


def test_even_a_search_through_a_list_would_count_as_quadratic():
    def searching(count):
        everyone = list(ranks(count))
        return lambda: [rank in everyone for rank in everyone[::32]]

    assert growth(searching) > 10


def test_the_one_odd_host_is_on_the_screen():
    shape = shape_of(MANY)
    hosts = healthy_hosts(shape)
    hosts[700] = with_variables(hosts[700], TPU_WORKER_ID="0")
    assert [finding.hosts for finding in check(hosts, shape)] == [[700]]
    table = {" ".join(line.split()) for line in variables_table(hosts).splitlines()}
    assert {"TPU_WORKER_ID 0-699, 701-1023 environment 0-699, 701-1023", "TPU_WORKER_ID 700 environment 0"} <= table
    views = [HostView(rank, Progress(5, 5), own_stack(rank) if rank == 700 else WAITING) for rank in range(MANY)]
    assert "train.py:700 in f29" in str(diagnose_stall(views, "stuck", "the setting"))
    assert "\n1023 " in memory_table(MANY)()
    printed = {rank: ["loss nan" if rank == 700 else f"loss {rank}"] for rank in range(MANY)}
    assert worth_showing(list(fold(printed)))[:2] == ["[host 0] loss 0", "[host 700] loss nan"]


def test_what_the_screen_leaves_out_is_counted_there_and_kept_in_json():
    raised = each_raises_its_own(MANY)()
    assert "And 1017 more, on hosts 7-1023" in shown(raised)
    assert "    KeyError: 0\n" in shown(raised)
    assert [finding["hosts"] for finding in findings_json(raised)["findings"]] == [[rank] for rank in range(MANY)]
    [busy] = [finding for finding in preflight_each_different(MANY)() if finding.check == "chips_free"]
    assert "pid 700 " not in str(busy)
    assert all(f"pid {rank} " in busy.to_json()["evidence"] for rank in range(MANY))
    assert "train.py:701 in f29" in stall_each_elsewhere(MANY)().to_json()["evidence"]
    hosts = each_broken_in_its_own_way(MANY)
    table = variables_table(hosts, whole=True)
    assert table.count(hosts[0].value("TPU_WORKER_HOSTNAMES")) == 1
    assert all(host.value("XLA_FLAGS") in table for host in hosts[::100])


def test_bytes_to_and_from_a_host_do_not_grow_with_the_slice():
    def traffic(count):
        hosts = healthy_hosts(shape_of(count))
        hosts[5] = with_variables(hosts[5], TPU_WORKER_HOSTNAMES=hosts[5].value("TPU_WORKER_HOSTNAMES") + "x")
        sent = [pickle.dumps(hold_back(host)) for host in hosts]

        def ask(wanted):
            sent.extend(pickle.dumps(hand_over(digests)) for digests in wanted.values())
            return map(pickle.loads, sent[count:])

        assert complete([pickle.loads(brief) for brief in sent], ask) == hosts
        plan = plan_for(hosts, shape_of(count))
        sent += [pickle.dumps((plan.ports_of(rank), plan.targets_of(rank))) for rank in range(count)]
        return sum(map(len, sent)) / count

    assert traffic(MANY) < 1.05 * traffic(MANY // 4)


def test_the_run_folder_and_mlflow_get_nothing_per_host_and_step(tmp_path):
    observer = TerminalObserver(Terminal(io.StringIO()), RunFolder(tmp_path))
    execution = Execution(
        SimpleNamespace(observer=observer, clock=Clock(), sizes=[1], spec=SimpleNamespace(num_slices=1)),
        None,
        0,
        lambda: None,
    )
    observer.listeners["report"] = execution.on_report
    for step in (1, 2):
        for rank in range(MANY):
            observer.event("report", rank=rank, step=step, metrics={"loss": 1.0})
    observer.event("restart", number=1, diagnosis=all_independent(MANY)().to_json())
    *steps, restart = read_events(tmp_path / "events.jsonl")
    assert [event["step"] for event in steps] == [1, 2]
    [tag] = restart["tags"].values()
    assert json.loads(tag[:5000])["host_count"] == len(restart["diagnosis"]["hosts"]) == MANY
    assert len(memory_metrics(readings(MANY))) == 4


def test_the_picture_fits_a_screen_and_shows_the_one_full_device(tmp_path):
    devices = [replace(reading, bytes_used=GIB) for reading in readings(MANY)]
    devices[4 * 701] = replace(devices[4 * 701], bytes_used=30 * GIB)
    draw_memory(devices, tmp_path / "memory.png")
    with Image.open(tmp_path / "memory.png") as image:
        assert image.height < 900
        long_bars = [y for y in range(image.height) if image.getpixel((190, y)) == (135, 206, 235)]
        assert len(long_bars) == 3
        assert long_bars[0] / image.height == pytest.approx(701 / MANY, abs=0.03)
