import pickle
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from tests.standins.hosts import healthy_hosts, with_variables
from tests.standins.network import linked_namespaces
from tpu_ray.core.errors import Cause, Severity
from tpu_ray.diagnosis.checks.network import MAX_PEERS, check_links, plan_links
from tpu_ray.diagnosis.facts import Target
from tpu_ray.host.probes.network import RAY_WORKER_PORTS, Listeners, dial, free_port
from tpu_ray.slices.shape import resolve_slice

HERE = "127.0.0.1"
V4 = resolve_slice("v4-32")

HOST_PROGRAM = """
import pickle, sys
from tpu_ray.host.probes.network import Listeners, dial

def tell(value):
    pickle.dump(value, sys.stdout.buffer)
    sys.stdout.flush()

with Listeners(*pickle.load(sys.stdin.buffer)) as listeners:
    tell(listeners.taken)
    while sys.stdin.buffer.peek():
        tell(dial(pickle.load(sys.stdin.buffer), timeout_s=0.4))
"""


def plan_for(hosts, shape=V4, **changes):
    defaults = {"framework": "jax", "coordinator_rank": 0, "coordinator_port": 8482, "num_slices": 1, "emulated": False}
    return plan_links(hosts, shape, **defaults | changes)


def endpoints(plan, rank):
    return {(target.rank, target.host, target.port) for target in plan.targets_of(rank)}


def failing(plan, is_blocked):
    return {rank: [target for target in targets if is_blocked(rank, target)] for rank, targets in plan.targets.items()}


@contextmanager
def closed_port():
    """Ours, so that nothing else can be listening there."""
    with socket.socket() as holder:
        holder.bind((HERE, 0))
        yield holder, holder.getsockname()[1]


def test_listeners_answer_and_leave_the_port_free_at_once():
    port = free_port(HERE)
    with Listeners(HERE, [port]) as listeners:
        assert listeners.taken == []
        assert dial([Target(rank, HERE, port) for rank in range(50)]) == []
    listeners.close()
    with socket.socket() as server:
        server.bind((HERE, port))


def test_a_port_in_use_is_reported_and_avoided():
    with socket.create_server((HERE, 0)) as other:
        port = other.getsockname()[1]
        with Listeners(HERE, [port]) as listeners:
            assert listeners.taken == [port]
        assert free_port(HERE, preferred=port) != port
    assert free_port(HERE, preferred=port) == port
    assert free_port(HERE, preferred=12355) not in RAY_WORKER_PORTS


def test_a_closed_port_fails_with_its_reason():
    with closed_port() as (_, port):
        [failed] = dial([Target(1, HERE, port)])
    assert (failed, failed.error, failed.unsure) == (Target(1, HERE, port), "Connection refused", False)


def test_one_failed_try_is_no_alarm(monkeypatch):
    real_lookup, tries = socket.getaddrinfo, []
    with closed_port() as (server, port):

        def lookup(*arguments, **options):
            tries.append(arguments)
            if len(tries) == 2:
                server.listen()
            return real_lookup(*arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", lookup)
        assert dial([Target(1, HERE, port)]) == []


@pytest.mark.slow
@pytest.mark.parametrize("hangs", [False, True])
def test_a_name_without_an_address_only_warns(monkeypatch, hangs):
    over = threading.Event()

    def name_server(*_, **__):
        if hangs:
            over.wait()
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    plan = plan_for(healthy_hosts(V4), framework=None)
    failed = dial(plan.targets_of(1), timeout_s=0.01)
    over.set()
    [finding] = check_links(plan, {1: failed}, {})
    assert (finding.severity, finding.hosts) == (Severity.WARNING, [1])
    assert "getent hosts workers-0-2.ray-headless" in finding.fix


def test_the_plan_uses_the_names_and_ports_that_the_runtime_will():
    hosts = healthy_hosts(V4)
    hosts[1] = with_variables(hosts[1], TPU_PROCESS_ADDRESSES="localhost:9", TPU_PROCESS_PORT="9")
    plan = plan_for(hosts, coordinator_rank=3)
    assert endpoints(plan, 1) == {(3, "10.0.0.4", 8482)} | {(r, f"workers-0-{r}.ray-headless", 8471) for r in (0, 2, 3)}
    assert (plan.ports_of(1), plan.ports_of(3)) == ([8471], [8471, 8482])

    hosts = [with_variables(host, TPU_PROCESS_ADDRESSES="a:1,b:2,c:3,d:4") for host in healthy_hosts(V4)]
    assert endpoints(plan_for(hosts, framework=None), 1) == {(0, "a", 1), (2, "c", 3), (3, "d", 4)}


def test_slices_meet_on_megascales_port_only():
    plan = plan_for(healthy_hosts(V4, 2), num_slices=2, framework=None)
    assert {(rank, port) for rank, _, port in endpoints(plan, 5)} == {
        (4, 8471),
        (6, 8471),
        (7, 8471),
        (0, 8081),
        (1, 8081),
    }


def test_emulated_hosts_need_only_the_coordinator_and_a_single_host_nothing():
    plan = plan_for(healthy_hosts(V4, 2), num_slices=2, emulated=True)
    assert [plan.ports_of(rank) for rank in range(8)] == [[8482]] + [[]] * 7
    assert endpoints(plan, 7) == {(0, "10.0.0.1", 8482)}
    shape = resolve_slice("v6e-8")
    assert plan_for(healthy_hosts(shape), shape).targets_of(0) == []


@pytest.mark.parametrize(
    ("is_blocked", "blamed"),
    [
        (lambda rank, target: (target.rank, target.port) == (2, 8471), [2]),
        (lambda rank, target: (rank, target.port) == (2, 8471), [2]),
        (lambda rank, target: 2 in (rank, target.rank) and target.port == 8471, [2]),
        (lambda rank, target: (rank, target.rank) == (1, 3), [1, 3]),
        (lambda rank, target: (rank, target.port) == (2, 8482), [2]),
        (lambda rank, target: rank and target.port == 8482, [0]),
        (lambda rank, target: target.port == 8471, [0, 1, 2, 3]),
    ],
)
def test_blame_falls_on_what_the_failures_share(is_blocked, blamed):
    plan = plan_for(healthy_hosts(V4))
    [finding] = check_links(plan, failing(plan, is_blocked), {})
    assert (finding.cause, finding.hosts, finding.check) == (Cause.NETWORK_BLOCKED, blamed, "network")


def test_a_taken_port_is_not_blamed_on_a_firewall():
    plan = plan_for(healthy_hosts(V4))
    findings = check_links(plan, failing(plan, lambda rank, target: target.rank == 0), {0: [8471, 8482]})
    assert [(finding.severity, finding.evidence) for finding in findings] == [
        (Severity.ERROR, "port 8482 is in use"),
        (Severity.WARNING, "port 8471 is in use"),
    ]


def test_a_thousand_hosts_dial_a_few_peers_each():
    shape = resolve_slice("v5p-8192")
    plan = plan_for(healthy_hosts(shape), shape)
    assert {len(plan.targets_of(rank)) for rank in range(1024)} == {MAX_PEERS + 1}
    [finding] = check_links(plan, failing(plan, lambda rank, target: target.rank == 700), {})
    assert finding.hosts == [700]
    assert len("".join(map(str, check_links(plan, failing(plan, lambda rank, target: True), {})))) < 2000


def ask_all(processes, questions):
    for process, question in zip(processes, questions, strict=True):
        pickle.dump(question, process.stdin)
        process.stdin.flush()
    return {rank: pickle.load(process.stdout) for rank, process in enumerate(processes)}


@pytest.mark.slow
def test_a_port_blocked_between_namespaces():
    with linked_namespaces(4) as machines, ExitStack() as stack:
        names = ",".join(machine.address for machine in machines)
        plan = plan_for(
            [
                replace(with_variables(host, TPU_WORKER_HOSTNAMES=names), address=machine.address)
                for host, machine in zip(healthy_hosts(V4), machines, strict=True)
            ]
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        commands = [machine.command(sys.executable, "-c", HOST_PROGRAM) for machine in machines]
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        taken = ask_all(processes, [(machine.address, plan.ports_of(rank)) for rank, machine in enumerate(machines)])

        def findings():
            return check_links(plan, ask_all(processes, map(plan.targets_of, range(4))), taken)

        assert findings() == []
        with machines[3].blocked(8471, peer=machines[1]):
            [finding] = findings()
        assert (finding.cause, finding.severity, finding.hosts) == (Cause.NETWORK_BLOCKED, Severity.ERROR, [1, 3])
        assert "Host 1 can't reach host 3 on port 8471" in finding.summary
        assert "no answer" in finding.evidence
        assert f"--allow=tcp:8471 --source-ranges={machines[1].address}`" in finding.fix
        with machines[2].blocked(8482, "outbound"):
            [finding] = findings()
        assert finding.hosts == [2]
        assert "Host 2 can't reach host 0 on port 8482" in finding.summary


def test_free_ports_that_nobody_has_bound_yet_differ():
    for _ in range(50):
        assert len({free_port("127.0.0.1") for _ in range(60)}) == 60


def test_a_free_port_is_none_that_linux_ray_or_kubernetes_gives_out_by_default():
    given_out = {*range(32768, 61000), *RAY_WORKER_PORTS, *range(30000, 32768)}
    assert given_out.isdisjoint(free_port(HERE) for _ in range(200))
