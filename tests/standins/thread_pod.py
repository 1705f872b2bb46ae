"""A pod whose runtimes are threads, whose actors follow a script, and whose clock jumps when all of them wait.

All that the driver does is real, and so is all that a runtime does with a call. Ray and the processes are not.
"""

import threading
from collections import Counter
from concurrent import futures
from contextlib import suppress
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from types import SimpleNamespace

import ray
from ray.exceptions import GetTimeoutError

from tests.standins.thread_hosts import OneThread, PerThread, ScriptedActor, here, point
from tpu_ray import frameworks
from tpu_ray.checkpoint import writer
from tpu_ray.core import files
from tpu_ray.core.clock import Clock
from tpu_ray.core.files import Folder
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.gang import actors, metrics
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.gang import Gang
from tpu_ray.gang.observer import Observer
from tpu_ray.gang.preflight import Preflight
from tpu_ray.gang.spec import GangSpec
from tpu_ray.runtime import context
from tpu_ray.slices.inventory import EMULATED_LABEL, WORKER_LABEL, LiveSlice, TpuNode
from tpu_ray.slices.shape import resolve_slice
from tpu_ray.training import loader, worker
from tpu_ray.training.config import Fault

# Each tick of the clock takes real time, so these are shorter than the defaults.
TIMEOUTS = {"stall_s": 20, "slow_phase_s": 40, "init_s": 20}
_GLANCE_S = 0.002


class _Handle:
    def __init__(self, actor):
        self.actor = actor

    def __getattr__(self, name):
        method = SimpleNamespace(remote=partial(self.actor.request, name), options=lambda name: method)
        return method


class _Actors(actors.ActorGroup):
    def __init__(self, pod, reservation, spec):
        self._pod = pod
        super().__init__(reservation, spec)

    def store(self, data):
        return data

    def _create(self, rank):
        return _Handle(ScriptedActor(self._pod, self.nodes[rank]))


class _Provider:
    """A cloud that always has a new slice."""

    job_id = "01000000"

    def __init__(self, pod):
        self._pod, self._ports = pod, count(1)

    def reserve(self, spec, avoid, *, replacing):
        name, nodes = f"slice-{len(self._pod.slices)}", []
        for worker_id in range(spec.shape.hosts):
            labels = {EMULATED_LABEL: "true", WORKER_LABEL: str(worker_id)}
            nodes.append(TpuNode(f"{name}-{worker_id}", "127.0.0.1", next(self._ports), labels, {"TPU": 4}))
        self._pod.slices.append(LiveSlice(name, spec.shape, nodes))
        reservation = SimpleNamespace(slices=self._pod.slices[-1:], nodes=nodes, release=lambda: None)
        return _Actors(self._pod, reservation, spec)

    def count_free(self, shape, avoid):
        return self._pod.free_slices

    def draining_nodes(self):
        return set()

    def close(self):
        pass


class _Controller(GangController):
    def check(self):
        return Preflight([SimpleNamespace(variables={})] * self.num_hosts, [], "", "", [[]] * self.num_hosts)

    def _send_code(self, dispatcher):
        pass


class VirtualClock(Clock):
    """Stands still while any host works, so a slow machine can't make a deadline pass."""

    def __init__(self, pod):
        self._pod, self._now = pod, 0.0
        self.limit = float("inf")
        """It does not jump past this by itself."""

    def now(self):
        return self._now

    def sleep(self, seconds):
        with self._pod.changed:
            self._now += seconds
            for runtime in self._pod.runtimes:
                if not runtime.dead:
                    runtime.actor.answer()
            self._pod.changed.notify_all()

    def get(self, queue: SimpleQueue, timeout_s):
        while True:
            with self._pod.changed:
                if queue.empty() and self._now < self.limit and self._pod.is_stuck():
                    return self.sleep(timeout_s)
            with suppress(Empty):
                return queue.get(timeout=_GLANCE_S)


class Recorder(Observer):
    def __init__(self, clock):
        self.said, self.warnings, self.events, self._clock = [], [], [], clock

    def status(self, text):
        self.said.append(text)

    def warning(self, diagnosis):
        self.warnings.append(diagnosis)
        self.event("warning")

    def event(self, name, **fields):
        self.events.append({**fields, "event": name, "time": self._clock.now()})


class ThreadPod:
    """Use it inside `without_ray`."""

    def __init__(self, name="v4-16", *, peers_complain=False, **timeouts):
        """A collective that has lost a peer hangs, as on a TPU, or with `peers_complain` raises, as on gloo."""
        self.changed = threading.Condition()
        self.peers_complain, self.free_slices = peers_complain, 0
        self.slices, self.runtimes, self.lost = [], [], set()
        self.script, self.visits, self.collectives = {}, Counter(), {}
        self.clock = VirtualClock(self)
        self.seen = Recorder(self.clock)
        limits = Timeouts.of(TIMEOUTS | timeouts)
        spec = GangSpec(resolve_slice(name), "numpy", skip_checks=["chips_free"], timeouts=limits)
        self.controller = _Controller(spec, self.seen, _Provider(self), self.clock)
        self.gang = Gang(self.controller)

    def __enter__(self):
        _pods.append(self)
        self.controller.reserve()
        self.controller.start()
        return self

    def __exit__(self, *exception):
        self.controller.close()
        for runtime in self.runtimes:
            runtime.end()
            runtime.buffer.close()
        _pods.remove(self)

    def at(self, name, rank, action, visit=1):
        """`action(runtime)` runs on that host's next visit to the point, or a later one. Restarts count on."""
        self.script.setdefault((rank, name, self.visits[rank, name] + visit), []).append(action)

    def actor(self, rank):
        return self.controller.hosts.handles[rank].actor

    def is_stuck(self):
        dispatcher = self.controller.dispatcher
        return dispatcher and dispatcher.is_busy and all(runtime.is_waiting() for runtime in self.runtimes)

    def events(self, name):
        return [event for event in self.seen.events if event["event"] == name]

    @property
    def losses(self):
        """Of each time that a step ran, repeats included."""
        return [(event["step"], event["metrics"]["train/loss"]) for event in self.events("step")]

    @property
    def restarts(self):
        return [(event["diagnosis"]["cause"], event["diagnosis"]["hosts"]) for event in self.events("restart")]


_pods = []


def _wait(refs, num_returns, timeout):
    done = [ref for ref in refs if ref.done()]
    if len(done) < num_returns:
        _pods[-1].clock.sleep(timeout)
    return done, None


def _get(refs, timeout=None):
    if not isinstance(refs, list):
        return refs.result()
    if futures.wait(refs, _GLANCE_S).not_done:
        raise GetTimeoutError
    return [ref.result() for ref in refs]


def _strike(fault):
    runtime = here.runtime
    if action := {"kill": runtime.kill, "preemption": runtime.terminate, "stall": runtime.hang}.get(fault.kind):
        action()
        point("fault")
    elif fault.kind == "exception":
        raise RuntimeError(f"a rehearsed exception at step {fault.step}")


def _with_point(method):
    def reached(folder, name, *args, **kwargs):
        point(f"{method.__name__} {name.rpartition('/')[2].strip('-.0123456789') or 'history'}")
        return method(folder, name, *args, **kwargs)

    return reached


def without_ray(patch):
    """Puts stand-ins wherever the code under test would reach Ray, or signal its own process."""

    def refuse(*args, **kwargs):
        raise AssertionError("A pod of threads has reached Ray.")

    patch.setattr(ray, "init", refuse)
    little_ray = SimpleNamespace(
        get=_get, wait=_wait, kill=lambda handle: handle.actor.die(), is_initialized=lambda: True
    )
    little_ray.exceptions = ray.exceptions
    patch.setattr(actors, "ray", little_ray)
    patch.setattr(actors, "answers", lambda address, port: port not in _pods[-1].lost)
    patch.setattr(metrics, "open_gauges", lambda: len)
    patch.setattr(context, "_runtime", PerThread())
    for module in (writer, loader):
        patch.setattr(module, "ThreadPoolExecutor", OneThread)
    patch.setattr(files, "_sync", lambda path: None)  # No disk loses its power here.
    patch.setattr(worker, "gc", SimpleNamespace(collect=int))  # It would go through all of pytest's objects.
    patch.setattr(Fault, "strike", _strike)
    patch.setitem(frameworks._FRAMEWORKS, "numpy", ("numpy", "tests.standins.numpy_framework:NumPy"))
    for name in ("read", "write", "remove"):
        patch.setattr(Folder, name, _with_point(getattr(Folder, name)))
