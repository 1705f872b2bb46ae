"""The real torch_xla, in bare processes on CPU devices."""

import ctypes
import io
import os
import pickle
import subprocess
import sys
import traceback
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.standins.libtpu_metrics import TOTAL, USED, metrics_service
from tests.standins.metadata import fake_metadata, gce_values
from tests.standins.torch_runtime import forking_torch_xla
from tests.waiting import wait_until
from tpu_ray import frameworks
from tpu_ray.core.errors import InputError
from tpu_ray.core.messages import Devices, Phase, Warned
from tpu_ray.diagnosis.agreement import diagnose_devices
from tpu_ray.diagnosis.explain import explain
from tpu_ray.diagnosis.signatures import recognise
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.frameworks.torch_xla.framework import TorchXla
from tpu_ray.runtime import serialization
from tpu_ray.runtime.imports import load_library, when_imported
from tpu_ray.runtime.progress import ProgressReporter
from tpu_ray.slices.shape import resolve_slice

pytestmark = pytest.mark.slow

ALONE = RuntimeConfig(
    0, 1, resolve_slice("v4-8"), "torch_xla", True, "127.0.0.1", 0, ("127.0.0.1", 0), frozenset(), {}, (), False
)
ON_A_POD = replace(ALONE, rank=2, num_hosts=4, shape=resolve_slice("v4-32"), for_script=True)
# Otherwise an emulated `launch` would wait for the other hosts.
UNLINKED = replace(ON_A_POD, isolated=True)
PER_HOST = {
    "TPU_PROCESS_BOUNDS": "1,1,4",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1",
    "CLOUD_TPU_TASK_ID": "2",
    "TPU_PROCESS_ADDRESSES": "a:8471,b:8471,c:8471,d:8471",
    "TPU_PROCESS_PORT": "8471",
    "TPU_VISIBLE_CHIPS": "0,1,2,3",
}


@pytest.fixture(scope="module")
def run():
    with forking_torch_xla() as run:
        yield run


@pytest.fixture(scope="module")
def make():
    """A framework, and the list of what it has sent."""

    def make(launch):
        sent = []
        return TorchXla(launch, ProgressReporter(sent.append)), sent

    return make


def test_the_module_imports_no_torch():
    code = "import sys, tpu_ray.frameworks.torch_xla.framework; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("imports", "expected"),
    [
        ({"jax", "torch_xla"}, "torch_xla"),
        ({"torch", "accelerate"}, "torch_xla"),
        ({"jax", "torch"}, "jax"),
        ((), "jax"),
    ],
)
def test_the_framework_follows_the_imports(imports, expected):
    assert frameworks.imported_in(imports)[0] == expected


def test_preloading_touches_no_device_and_nothing_imports_jax(run, make):
    def start_and_shard():
        import torch_xla

        touched = torch_xla._XLAC._xla_runtime_is_initialized() or torch_xla.runtime.is_spmd()
        framework, _ = make(ALONE)
        devices = framework.start()
        with framework.hold_pattern(1):
            return touched, devices, "jax" in sys.modules

    assert run(start_and_shard) == (False, Devices("cpu", 0, 1, 4, 4), False)


def test_a_host_that_should_have_a_tpu_does_not_fall_back(run, make):
    real = replace(ALONE, emulated=False)
    assert TorchXla.variables(real) == {"PJRT_DEVICE": "TPU"}
    assert diagnose_devices([run(lambda: make(real)[0].start())], "tpu", 4).cause == "cpu_fallback"


def test_one_mesh_spans_a_whole_slice(run):
    def on_16_devices():
        os.environ["CPU_NUM_DEVICES"] = "16"
        import torch_xla

        from tpu_ray.frameworks.torch_xla.devices import sum_over_devices
        from tpu_ray.frameworks.torch_xla.mesh import SliceMesh
        from tpu_ray.frameworks.torch_xla.training_mesh import TrainingMesh
        from tpu_ray.slices.layout import Layout

        slice_mesh = SliceMesh(emulated=False)
        layout = Layout.of(None, False, slice_mesh.num_devices)
        with pytest.raises(InputError, match="24, which does not divide among the 16"):
            layout.require_even_batch(24, "v4-32")
        mesh = TrainingMesh(slice_mesh, layout)
        batch = mesh.shard_batch(np.array(mesh.rows(32)))
        slice_mesh.average([batch])
        shards = [shard.tolist() for shard, _ in torch_xla._XLAC._get_local_shards([batch])[0]]
        return (
            slice_mesh.spans_slice,
            slice_mesh.hosts_in_mesh,
            dict(slice_mesh.mesh.shape()),
            shards,
            sum_over_devices(slice_mesh, 3),
        )

    assert run(on_16_devices) == (True, 1, {"data": 16}, [[2 * i, 2 * i + 1] for i in range(16)], 48)


def test_a_damaged_pattern_names_its_device(run):
    def damage_one_word():
        from tpu_ray.frameworks.torch_xla.devices import damaged, pattern
        from tpu_ray.frameworks.torch_xla.mesh import SliceMesh

        slice_mesh = SliceMesh(emulated=True)
        words = pattern(slice_mesh, 10_000).cpu().numpy()
        before = damaged(slice_mesh, slice_mesh.shard_batch(words), 10_000)
        words[2, 1, 7] ^= 1
        return before, damaged(slice_mesh, slice_mesh.shard_batch(words), 10_000)

    assert run(damage_one_word) == ([], ["cpu:2"])


def test_emulated_memory_counts_shards_copies_and_gradients_once(run, make):
    def readings():
        import torch
        import torch_xla

        framework, _ = make(ALONE)
        framework.start()
        batch = framework._slice_mesh.shard_batch(np.ones((8, 100), np.float32))
        weight = torch.nn.Parameter(torch.ones(100).to("xla"))
        aliases = weight.detach(), weight.view(10, 10)
        (batch @ weight).sum().backward()
        torch_xla.sync()
        during = framework.device_memory()
        del batch, weight, aliases
        return [(r.bytes_used, r.peak_bytes) for r in (*during, *framework.device_memory())]

    assert run(readings) == [(1600, 1600)] * 4 + [(0, 1600)] * 4


@pytest.mark.parametrize("mode", ["spmd", "plain", "untouched"])
def test_real_memory_comes_from_libtpu_under_spmd_and_is_never_guessed(run, make, mode):
    def readings():
        os.environ["TPU_RUNTIME_METRICS_PORTS"] = str(port)
        import torch_xla
        import torch_xla.runtime as xr

        if mode == "spmd":
            xr.use_spmd()
        if mode != "untouched":
            torch_xla.device()
        found = make(replace(ON_A_POD, emulated=False))[0].device_memory()
        return found, torch_xla._XLAC._xla_runtime_is_initialized()

    with metrics_service({USED: {i: 10 * i for i in range(4)}, TOTAL: dict.fromkeys(range(4), 99)}) as port:
        found, started = run(readings)
    # Outside SPMD the allocator is asked, and the CPU's keeps no figures.
    expected = [(2, 10 * i, 99, False) if mode == "spmd" else (2, None, None, False) for i in range(4)]
    assert [(r.rank, r.bytes_used, r.bytes_limit, r.emulated) for r in found] == expected
    assert started == (mode != "untouched")


def test_a_compile_is_a_phase(run, make):
    def phases():
        import torch

        framework, sent = make(ALONE)
        framework.start()
        sent.clear()
        torch.ones(3).to("xla").sin().cpu()
        wait_until(lambda: len(sent) > 1)
        return [progress.phase for progress in sent]

    assert run(phases) == [Phase.COMPILING, None]


def test_tensors_go_to_a_host_as_they_are_and_come_back_as_numpy(run, make):
    def both_ways():
        import torch

        sent = pickle.loads(serialization.dumps(torch.nn.Linear(1, 1)))
        make(ALONE)
        two = torch.tensor(2.0)
        return (
            type(sent.weight).__name__,
            two.bfloat16(),
            two.to(torch.float8_e5m2),
            torch.eye(2).to_sparse(),
            two.dtype,
        )

    kind, half, quarter, sparse, dtype = run(both_ways)
    assert (kind, half.dtype, quarter.dtype) == ("Parameter", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2)
    assert (half, quarter, sparse.tolist(), dtype) == (2, 2, [[1, 0], [0, 1]], "torch.float32")


@pytest.mark.parametrize(("launch", "warnings"), [(ON_A_POD, 1), (ALONE, 0)], ids=["pod", "one host"])
def test_only_a_pod_is_warned_of_training_alone(run, make, launch, warnings):
    def step_twice():
        import torch

        framework, sent = make(launch)
        framework.start_on_import(when_imported)
        optimizer = torch.optim.SGD([torch.zeros(1, device="xla", requires_grad=True)])
        optimizer.step()
        optimizer.step()
        return [message.diagnosis.cause for message in sent if isinstance(message, Warned)]

    assert run(step_twice) == ["hosts_independent"] * warnings


def test_dynamo_traces_through_what_watches_a_scripts_collectives(run, make):
    def compiled():
        import torch
        import torch_xla.core.xla_model as xm

        xm.all_reduce = lambda kind, inputs: inputs * 2
        make(replace(ON_A_POD, emulated=False))[0].start_on_import(when_imported)
        return torch.compile(lambda own: xm.all_reduce("sum", own), backend="eager", fullgraph=True)(
            torch.ones(())
        ).item()

    assert run(compiled) == 2


def test_emulated_threads_of_launch_have_collectives(run, make):
    def launch_threads():
        import torch
        import torch_xla
        import torch_xla.core.xla_model as xm
        from torch_xla._internal import pjrt

        def collectives():
            own = torch.arange(4.0).to("xla") + xm.runtime.global_ordinal()
            with pytest.raises(RuntimeError, match="unsupported_call"):
                xm.all_to_all(own, 0, 0, 4)
            with pytest.raises(RuntimeError, match="unsupported_call"):
                xm.send(own, 1)
            in_one_graph = torch_xla.compile(xm.all_reduce, full_graph=True)
            results = (
                in_one_graph("max", own[:1], groups=[[0, 1], [2, 3]]),
                xm.all_gather(own[:1], pin_layout=False),
                xm.reduce_scatter("sum", own, 0.5, 0, 4),
            )
            return [result.tolist() for result in results]

        make(UNLINKED)[0].start_on_import(when_imported)
        return pjrt._run_thread_per_device(0, 1, collectives, pjrt.initialize_multiprocess)

    assert run(launch_threads) == {i: [[i | 1], [0, 1, 2, 3], [3 + 2 * i]] for i in range(4)}


def test_emulated_collectives_refuse_what_torch_xlas_own_do(run, make):
    def refusals(emulated):
        import torch
        import torch_xla.core.xla_model as xm
        from torch_xla._internal import pjrt

        def mistakes():
            own, raised = torch.arange(6.0).to("xla"), []
            for mistake in (
                lambda: xm.all_gather(own[0]),
                lambda: xm.all_gather([own, own]),
                lambda: xm.all_reduce("sum", own, group=[[0, 1], [2, 3]]),
                lambda: xm.reduce_scatter("sum", own, 1.0, 0, 4),
            ):
                with pytest.raises((IndexError, RuntimeError, TypeError)) as caught:
                    mistake()
                raised.append(caught.type)
            return raised

        if emulated:
            make(UNLINKED)[0].start_on_import(when_imported)
        return pjrt._run_thread_per_device(0, 1, mistakes, pjrt.initialize_multiprocess)

    assert run(partial(refusals, True)) == run(partial(refusals, False))


@pytest.fixture(scope="module")
def on_gce(run):
    """Runs a function of torch_xla's `tpu` module as on host 2 of a GCE slice, with no variable to tell it so."""

    def on_gce(function, name="v4-32", old_endpoints=False):
        def as_on_a_vm():
            from torch_xla._internal import tpu

            tpu._GCE_METADATA_ROOT_URL, os.environ["no_proxy"] = f"http://{address}/computeMetadata/v1", "*"
            del os.environ["TPU_SKIP_MDS_QUERY"]
            return function(tpu)

        shape = resolve_slice(name)
        hosts = [f"w-{index}" for index in range(shape.hosts)]
        with fake_metadata(gce_values(shape, min(2, shape.hosts - 1), hosts, old_endpoints)) as server:
            address = server.address
            return run(as_on_a_vm)

    return on_gce


@pytest.mark.parametrize(("name", "hosts"), [("v4-32", ["w-0", "w-1", "w-2", "w-3"]), ("v4-8", ["localhost"])])
def test_launch_is_set_up_alike_from_both_of_gces_lists_of_endpoints(on_gce, make, name, hosts):
    def set_up(start, tpu):
        import torch_xla.runtime as xr

        framework = make(replace(ON_A_POD if start != "start" else ALONE, emulated=False))[0]
        if start:
            getattr(framework, start)(*[when_imported] * (start != "start"))
        before = dict(os.environ)
        tpu.TpuPlugin().configure_multiprocess(1, 4)
        added = dict(os.environ.items() - before.items())
        if not xr.is_spmd():
            assert tpu.discover_master_worker_ip() == hosts[min(2, len(hosts) - 1)]
        return added, tpu.num_tpu_workers(), "TPU_SKIP_MDS_QUERY" in os.environ

    expected = on_gce(partial(set_up, None), name, old_endpoints=True)
    assert expected[0]["TPU_PROCESS_ADDRESSES"].split(",")[::4] == [f"{host}:8476" for host in hosts]
    assert on_gce(partial(set_up, "start_in_child"), name, old_endpoints=True) == expected
    for start in ("start_in_child", "start_on_import", "start"):
        assert on_gce(partial(set_up, start), name) == expected


def test_what_torch_xla_raises_on_the_newer_list_by_itself_is_explained(on_gce):
    def fail(tpu):
        with pytest.raises(IndexError) as caught:
            tpu.configure_topology(0, 4)
        return "".join(traceback.format_exception(caught.value))

    text = on_gce(fail)
    [found] = explain(io.BytesIO(text.encode()))
    assert found.cause == recognise(text).cause == "bad_environment"
    assert "tpu-ray exec" in found.fix


@pytest.mark.parametrize("cleared", [True, False])
def test_each_child_of_launch_gets_its_own_chip_and_port(run, make, cleared):
    def as_configure_topology_leaves_them():
        import torch_xla
        from torch_xla._internal import tpu

        os.environ.update(PER_HOST, TPU_SKIP_MDS_QUERY="true", TPU_ACCELERATOR_TYPE="v4-32")
        if cleared:
            make(UNLINKED)[0].start_on_import(when_imported)
            torch_xla.launch(int, start_method="fork")
        inherited, children = dict(os.environ), []
        for local_rank in range(4):
            os.environ.clear()
            os.environ.update(inherited)
            tpu.configure_topology(local_rank, 4)
            children.append({name: os.environ[name] for name in PER_HOST})
        return children

    own = [
        {
            "TPU_PROCESS_BOUNDS": "2,2,4",
            "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
            "CLOUD_TPU_TASK_ID": str(8 + chip),
            "TPU_PROCESS_ADDRESSES": ",".join(f"{host}:{port}" for host in "abcd" for port in range(8476, 8480)),
            "TPU_PROCESS_PORT": str(8476 + chip),
            "TPU_VISIBLE_CHIPS": str(chip),
        }
        for chip in range(4)
    ]
    assert run(as_configure_topology_leaves_them) == (own if cleared else [PER_HOST] * 4)


def test_variables_that_one_process_needs_or_the_user_chose_are_kept(run, make):
    def kept():
        import torch_xla

        os.environ.update(PER_HOST)
        launch = replace(UNLINKED, shape=resolve_slice("tpu7x-32"), user_variables=frozenset({"CLOUD_TPU_TASK_ID"}))
        make(launch)[0].start_on_import(when_imported)
        for_script = PER_HOST.keys() & os.environ.keys()
        os.environ["TPU_VISIBLE_CHIPS"] = "1"
        torch_xla.launch(int, start_method="fork")
        return for_script, PER_HOST.keys() & os.environ.keys()

    chosen = {"CLOUD_TPU_TASK_ID", "TPU_VISIBLE_CHIPS"}
    assert run(kept) == (chosen | {"TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT"}, chosen)


def test_a_library_off_the_loaders_path_is_made_to_answer_to_its_name(run, tmp_path):
    """As libpython is, for torch_xla. Pillow ships libraries that nothing has loaded."""
    library = next(Path(find_spec("PIL").origin).parents[1].glob("[Pp]illow.libs/libjpeg*"))

    def load():
        with pytest.raises(OSError, match="cannot open shared object file"):
            ctypes.CDLL(library.name)
        load_library(library.name, [tmp_path, library.parent])
        return hasattr(ctypes.CDLL(library.name), "jpeg_std_error")

    assert run(load)
