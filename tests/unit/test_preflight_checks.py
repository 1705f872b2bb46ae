from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.standins.hosts import JAX, TORCH, healthy_hosts, python_with, with_variables
from tpu_ray.core.errors import Cause, Severity
from tpu_ray.diagnosis.checks import CHECKS, run_checks, stale_variables, variables_table
from tpu_ray.diagnosis.facts import Holder, Package, PythonFacts, Source
from tpu_ray.slices.generations import GENERATIONS
from tpu_ray.slices.identity import LISTED_VARIABLES
from tpu_ray.slices.shape import resolve_slice, shapes_of

V4, V7 = resolve_slice("v4-32"), resolve_slice("tpu7x-32")
ERROR, WARNING = Severity.ERROR, Severity.WARNING
SMALL_SHAPES = [shape for generation in GENERATIONS.values() for shape in shapes_of(generation) if shape.hosts <= 16]
TWO_VMS = [resolve_slice(name).as_seen("2x4", 4) for name in ("v5e-8", "v6e-8")]


def check(hosts, shape=V4, **changes):
    return run_checks(hosts, shape, **{"framework": "jax", "num_slices": 1, "emulated": False, "skip": ()} | changes)


def gist(findings):
    return [(finding.cause, finding.severity, finding.hosts) for finding in findings]


def spoil(shape=V4, rank=2, packages=JAX, **changes):
    hosts = healthy_hosts(shape, packages=packages)
    hosts[rank] = replace(hosts[rank], **changes)
    return hosts


def set_on_host_2(values, shape=V4, source=Source.ENVIRONMENT):
    hosts = healthy_hosts(shape)
    hosts[2] = with_variables(hosts[2], source, **values)
    return hosts


@pytest.mark.parametrize("shape", SMALL_SHAPES + TWO_VMS, ids=lambda shape: f"{shape.name}/{shape.hosts}")
def test_a_healthy_pod_has_no_findings(shape):
    for source in (Source.ENVIRONMENT, Source.METADATA):
        for framework, packages, slices in (("jax", JAX, 1), ("jax", JAX, 2), ("torch_xla", TORCH, 1), (None, {}, 1)):
            assert (
                check(healthy_hosts(shape, slices, source, packages), shape, framework=framework, num_slices=slices)
                == []
            )


@pytest.mark.parametrize(
    ("shape", "changes", "expected"),
    [
        (V7, {"advertised_tpus": 8}, None),
        (V4, {"chips": 8}, None),
        (V4, {"chips": 0}, None),
        (V4, {"advertised_tpus": 1}, (Cause.BAD_ENVIRONMENT, WARNING)),
        (V4, {"chips": 0, "device_files": ()}, (Cause.NO_TPU_DRIVER, ERROR)),
        (V4, {"chips": 3, "device_files": ("a", "b", "c")}, (Cause.HARDWARE_FAULT, ERROR)),
        (V7, {"device_files": ("a", "b", "c", "d")}, (Cause.NO_TPU_DRIVER, ERROR)),
        (V4, {"forbidden_files": ("/dev/vfio/0",)}, (Cause.BAD_ENVIRONMENT, ERROR)),
        (V4, {"holders": (Holder(None, "", "", "/dev/vfio/0"),)}, (Cause.DEVICE_BUSY, ERROR)),
        (V4, {"python": python_with(JAX, "3.12.1")}, (Cause.VERSION_MISMATCH, ERROR)),
        (V4, {"python": python_with(JAX, "3.11.2")}, (Cause.VERSION_MISMATCH, WARNING)),
        (V4, {"python": PythonFacts("python", error="slow", timed_out=True)}, (Cause.BAD_ENVIRONMENT, WARNING)),
        (V4, {"python": python_with(JAX | {"libtpu": Package("0.0.42")})}, (Cause.VERSION_MISMATCH, ERROR)),
        (V4, {"python": replace(python_with(JAX), packages={})}, None),
    ],
)
def test_one_odd_host(shape, changes, expected):
    assert gist(check(spoil(shape, **changes), shape)) == ([(*expected, [2])] if expected else [])


def test_only_the_chosen_frameworks_packages_block():
    packages = JAX | {"torch": Package("2.9.0")}
    hosts = spoil(packages=packages, python=python_with(packages | {"torch": Package("2.8.0")}))
    assert gist(check(hosts)) == [(Cause.VERSION_MISMATCH, WARNING, [2])]


def test_libtpu_is_needed_on_real_chips_only():
    hosts = healthy_hosts(V4, packages={name: JAX[name] for name in ("jax", "jaxlib")})
    [finding] = check(hosts)
    assert gist([finding]) == [(Cause.CPU_FALLBACK, ERROR, [0, 1, 2, 3])]
    assert 'pip install ".[tpu-jax]"' in finding.fix
    assert check(hosts, emulated=True) == []
    assert check([with_variables(host, TPU_LIBRARY_PATH="/lib/libtpu.so") for host in hosts]) == []


@pytest.mark.parametrize(
    ("framework", "packages", "command"),
    [
        ("jax", JAX | TORCH, '"libtpu==0.0.42.*"'),
        ("torch_xla", TORCH | JAX, '"libtpu==0.0.21"'),
        ("torch_xla", TORCH | {"torch": Package("2.8.1")}, '"torch==2.9.*"'),
    ],
)
def test_pins_only_warn(framework, packages, command):
    [finding] = check(healthy_hosts(V4, packages=packages), framework=framework)
    assert (finding.severity, finding.check, finding.hosts) == (WARNING, "pins", [0, 1, 2, 3])
    assert command in finding.fix


def test_odd_package_metadata_is_passed_over():
    assert (
        check(healthy_hosts(V4, packages=JAX | {"jax": Package("dev", ("jaxlib >>> 1",)), "jaxlib": Package("?")}))
        == []
    )


@pytest.mark.parametrize(("jaxlib", "blamed"), [("0.9.0", [1]), ("0.10.1", [0, 1])])
def test_a_tie_is_broken_by_pins_or_not_at_all(jaxlib, blamed):
    shape = resolve_slice("v4-16")
    assert check(spoil(shape, 1, python=python_with(JAX | {"jaxlib": Package(jaxlib)})), shape)[0].hosts == blamed


@pytest.mark.parametrize(
    ("shape", "name", "value", "severity"),
    [
        (V4, "TPU_WORKER_ID", "1", ERROR),
        (V4, "TPU_WORKER_ID", "two", ERROR),
        (V4, "TPU_WORKER_ID", None, WARNING),
        (V4, "TPU_WORKER_HOSTNAMES", "localhost", ERROR),
        (V4, "TPU_WORKER_HOSTNAMES", "a,b,,d", ERROR),
        (V4, "TPU_WORKER_HOSTNAMES", "a:1,b:1,c:1,d:1", ERROR),
        (V4, "TPU_WORKER_HOSTNAMES", "a,b,c,d", ERROR),
        (V7, "TPU_WORKER_HOSTNAMES", None, ERROR),
        (V4, "TPU_HOST_BOUNDS", "1,1,1", ERROR),
        (V4, "TPU_HOST_BOUNDS", "4,1,1", ERROR),
        (V4, "TPU_CHIPS_PER_HOST_BOUNDS", "2x2", ERROR),
        (V4, "TPU_TOPOLOGY", "2x2x2", ERROR),
        (V4, "TPU_ACCELERATOR_TYPE", "v4-8", ERROR),
        (V4, "TPU_ACCELERATOR_TYPE", "v9z-8", WARNING),
        (V4, "LIBTPU_INIT_ARGS", "--xla_tpu_x=true", WARNING),
        (V7, "TPU_PROCESS_ADDRESSES", "a:8471,b:8471", ERROR),
        (V7, "TPU_PROCESS_ADDRESSES", "a,b,c,d", ERROR),
        (V7, "TPU_PROCESS_ADDRESSES", None, WARNING),
        (V7, "TPU_PROCESS_PORT", "8476", ERROR),
        (V7, "TPU_PROCESS_PORT", "99999", ERROR),
    ],
)
def test_a_wrong_variable_is_blamed_once_on_its_host(shape, name, value, severity):
    findings = check(set_on_host_2({name: value}, shape), shape)
    assert gist(findings) == [(Cause.BAD_ENVIRONMENT, severity, [2])]
    assert name in str(findings[0])


def test_a_host_listed_twice_is_wrong_except_on_the_emulator():
    hosts = [with_variables(host, TPU_WORKER_HOSTNAMES="a,b,b,d") for host in healthy_hosts(V4)]
    assert gist(check(hosts)) == [(Cause.BAD_ENVIRONMENT, ERROR, [0, 1, 2, 3])]
    assert check(hosts, emulated=True) == []


def test_the_evidence_shows_where_long_lists_differ():
    shape = resolve_slice("v4-256")
    names = healthy_hosts(shape)[0].value("TPU_WORKER_HOSTNAMES").replace("workers-0-20.", "elsewhere.")
    [finding] = check(set_on_host_2({"TPU_WORKER_HOSTNAMES": names}, shape), shape)
    assert "host 2: ...elsewhere.ray-headless" in finding.evidence


@pytest.mark.parametrize(
    "values", [{"TPU_HOST_BOUNDS": "1,1,1"}, {"MEGASCALE_PORT": "none"}, {"TPU_WORKER_HOSTNAMES": "a,b,c,d"}]
)
def test_what_metadata_says_only_warns(values):
    assert gist(check(set_on_host_2(values, source=Source.METADATA))) == [(Cause.BAD_ENVIRONMENT, WARNING, [2])]


@pytest.mark.parametrize(
    "values",
    [
        {"TPU_VISIBLE_CHIPS": "0"},
        {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1"},
        {"TPU_PROCESS_ADDRESSES": "localhost:8476", "TPU_PROCESS_PORT": "8476", "CLOUD_TPU_TASK_ID": "0"},
        {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_COORDINATOR_ADDRESS": "gone:8081"},
    ],
)
@pytest.mark.parametrize("shape", [V4, V7], ids=["v4", "tpu7x"])
def test_leftovers_are_cleared_unless_the_user_set_them(values, shape, pipeline_spellings):
    inherited, chosen = set_on_host_2(values, shape), set_on_host_2(values, shape, Source.USER)
    assert stale_variables(inherited[2], shape, 1) == sorted(values)
    assert gist(check(inherited, shape)) == [(Cause.BAD_ENVIRONMENT, WARNING, [2])]
    assert stale_variables(chosen[2], shape, 1) == []
    finding = check(chosen, shape)[0]
    assert gist([finding]) == [(Cause.BAD_ENVIRONMENT, ERROR, [2])]
    assert "runtime.env" in finding.fix


def test_half_of_a_larger_machine_keeps_its_list_of_chips():
    shape = resolve_slice("v6e-4")
    [host] = spoil(shape, 0, chips=8, device_files=tuple("abcdefgh"))
    host = with_variables(host, TPU_VISIBLE_CHIPS="4,5,6,7")
    assert (stale_variables(host, shape, 1), check([host], shape)) == ([], [])


def test_multislice_variables_that_will_be_replaced_do_not_matter():
    hosts = [with_variables(host, MEGASCALE_SLICE_ID="7") for host in healthy_hosts(V4, 2)]
    assert check(hosts, num_slices=2) == []
    hosts = [with_variables(host, Source.USER, MEGASCALE_SLICE_ID="0") for host in hosts]
    assert gist(check(hosts, num_slices=2)) == [(Cause.BAD_ENVIRONMENT, ERROR, [4, 5, 6, 7])]


@pytest.mark.parametrize(
    ("framework", "values", "falls_back"),
    [
        ("jax", {"JAX_PLATFORMS": "cpu"}, True),
        ("jax", {"JAX_PLATFORMS": "cpu,tpu"}, True),
        ("jax", {"JAX_PLATFORMS": "tpu,cpu", "PJRT_DEVICE": "CPU"}, False),
        ("torch_xla", {"PJRT_DEVICE": "CPU"}, True),
    ],
)
def test_choosing_the_cpu_on_real_chips(framework, values, falls_back):
    hosts = healthy_hosts(V4, packages=JAX if framework == "jax" else TORCH)
    hosts = [with_variables(host, Source.USER, **values) for host in hosts]
    assert gist(check(hosts, framework=framework)) == (
        [(Cause.CPU_FALLBACK, ERROR, [0, 1, 2, 3])] if falls_back else []
    )
    assert check(hosts, framework=framework, emulated=True) == []


def test_all_findings_come_together_in_order_and_each_can_be_skipped():
    hosts = set_on_host_2({"TPU_WORKER_ID": "0"})
    hosts[0] = replace(hosts[0], advertised_tpus=1, python=python_with(JAX | {"jaxlib": Package("0.9.0")}))
    hosts[1] = replace(hosts[1], holders=(Holder(7, "ann", "python", "/dev/vfio/0"),))
    hosts[3] = replace(hosts[3], device_files=(), python=python_with({}))
    names = [finding.check for finding in check(hosts)]
    assert names == ["device_files", "chips_free", "packages", "versions", "variables", "tpu_count", "pins"]
    assert {*names, "network"} == set(CHECKS)
    for name in names:
        assert [finding.check for finding in check(hosts, skip=[name])] == [other for other in names if other != name]


@pytest.mark.slow
@given(
    st.dictionaries(
        st.sampled_from(LISTED_VARIABLES), st.text(max_size=20) | st.text("0124,x:a", max_size=12), max_size=4
    ),
    st.sampled_from(Source),
)
def test_whatever_one_host_has_no_other_is_blamed(values, source):
    hosts = set_on_host_2(values, V7, source)
    assert all(finding.hosts == [2] for finding in check(hosts, V7))
    assert "\x1b" not in variables_table(hosts)


def rows(hosts):
    return [" ".join(line.split()) for line in variables_table(hosts).splitlines()]


def test_the_table_gives_values_and_sources(pipeline_spellings):
    table = rows(set_on_host_2({"TPU_HOST_BOUNDS": "1,1,1"}, source=Source.USER))
    assert "TPU_WORKER_ID 3 environment 3" in table
    assert "TPU_HOST_BOUNDS 0-1, 3 environment 1,1,4" in table
    assert "TPU_HOST_BOUNDS 2 runtime.env 1,1,1" in table
    assert "TPU_PROCESS_PORT 0-3 - not set (normal before tpu7x)" in table
    assert "MEGASCALE_SLICE_ID 4-7 metadata 1 (replaced for the runtime)" in rows(healthy_hosts(V4, 2, Source.METADATA))
    assert "TPU_PROCESS_PORT 2 - not set" in rows(set_on_host_2({"TPU_PROCESS_PORT": None}, V7))
