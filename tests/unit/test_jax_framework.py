"""What a JAX runtime does on a real host, with CPUs for chips."""

import ctypes
import os
import pickle
import signal
import threading
from contextlib import nullcontext
from dataclasses import FrozenInstanceError, asdict, replace
from types import SimpleNamespace

import pytest

import tpu_ray
from tests.standins.workers import forked_workers
from tpu_ray.frameworks.jax.framework import Jax
from tpu_ray.frameworks.jax.pending import PendingWork
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.runtime import context
from tpu_ray.runtime.imports import when_imported
from tpu_ray.slices.shape import resolve_slice

pytestmark = pytest.mark.slow

# The id that is offered is not the index that the devices then give, which is 0.
SCRIPT = RuntimeConfig(
    1, 2, resolve_slice("v4-16"), "jax", False, "127.0.0.1", 7, ("127.0.0.1", 1), frozenset(), {}, (), True
)


@pytest.fixture(scope="module")
def unused_workers():
    with forked_workers(4, ["jax", __name__], {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}) as workers:
        yield iter([workers[at : at + 1] for at in range(4)])


@pytest.fixture
def run(unused_workers):
    """Calls a function in a process whose devices have not started."""
    worker = next(unused_workers)
    return lambda function, *args: worker(function, *args)[0]


def _start_script(emulated=False):
    config = replace(SCRIPT, emulated=emulated, isolated=True, check_devices=False)
    phases = SimpleNamespace(phase=lambda _: nullcontext(), enter=lambda _: None, leave=lambda _: None)
    framework = Jax(config, phases)
    context.activate(context.Runtime(config, framework, None, None, None))
    framework.start_on_import(when_imported)
    return framework


def _flags_after_the_rank(emulated):
    import jax

    framework = _start_script(emulated)
    read, shown, compared, sent, listed = (tpu_ray.current_host() for _ in range(5))
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={read.rank + read.num_hosts}"
    assert not hasattr(read, "index")
    assert not framework.has_started_devices()
    pickled = pickle.dumps(sent)
    late = tpu_ray.current_host()
    assert (read.process_index, repr(shown), compared, asdict(listed)) == (0, repr(late), late, vars(late))
    with pytest.raises(FrozenInstanceError):
        read.process_index = 1
    return jax.device_count(), pickled


@pytest.mark.parametrize("emulated", [False, True])
def test_a_script_may_read_its_rank_and_then_set_flags(run, emulated):
    count, pickled = run(_flags_after_the_rank, emulated)
    assert (count, pickle.loads(pickled)) == (3, context.Host(1, 0, 1, 0, 2, "127.0.0.1"))


def _signals_seen_after_a_native_handler():
    import jax
    from jax._src import xla_bridge

    def start_as_libtpu_may():
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGTERM, libc._exit)
        return xla_bridge.make_cpu_client()

    _start_script()
    xla_bridge.register_backend_factory("cpu", start_as_libtpu_may)
    seen = []
    signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    jax.devices()
    signal.raise_signal(signal.SIGTERM)
    return seen


def test_a_scripts_handler_for_sigterm_outlasts_the_start_of_the_devices(run):
    assert run(_signals_seen_after_a_native_handler) == [signal.SIGTERM]


def _answers_about_pending_work():
    import jax
    import numpy as np

    jax.config.update("jax_num_cpu_devices", 2)
    real, go_on = PendingWork(emulated=False), threading.Event()
    split = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "rows"), jax.P("rows"))
    shape = jax.ShapeDtypeStruct((), np.bool_)
    held_up = jax.jit(lambda x: x @ x + jax.pure_callback(lambda: np.bool_(go_on.wait(60)), shape))

    answers = {"idle": real.spans_hosts(), "idle, emulated": PendingWork(emulated=True).spans_hosts()}
    answers["barrier"] = eval(compile("real.spans_hosts()", "/jax/experimental/multihost_utils.py", "eval"))
    result = held_up(jax.device_put(np.ones((64, 64), np.float32), split))
    answers["several devices"] = result.is_ready(), real.spans_hosts()
    result = result.addressable_data(0)
    answers["one device"] = result.is_ready(), real.spans_hosts()
    go_on.set()
    result.block_until_ready()
    return answers | {"done": real.spans_hosts()}


def test_only_work_on_one_device_outside_a_barrier_is_known_to_need_no_other_host(run):
    assert run(_answers_about_pending_work) == {
        "idle": False,
        "idle, emulated": None,
        "barrier": None,
        "one device": (False, False),
        "several devices": (False, None),
        "done": False,
    }
