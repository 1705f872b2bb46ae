"""A pod whose runtimes are threads, whose actors follow a script, and whose clock jumps when all of them wait.

All that the driver does is real, and so is all that a runtime does with a call. Ray and the processes are not.
"""

import os
import threading
from collections import Counter
from concurrent import futures
from contextlib import contextmanager, suppress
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
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.files import Folder
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.gang import actors, metrics, resizing
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.gang import Gang
from tpu_ray.gang.observer import Observer
from tpu_ray.gang.preflight import Preflight
from tpu_ray.gang.spec import GangSpec
from tpu_ray.host import snapshots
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
    def __init__(self, pod, reservations, spec):
        self._pod = pod
        super().__init__(reservations, spec)

    def store(self, data):
        return data

    def _create(self, rank):
        return _Handle(ScriptedActor(self._pod, self.nodes[rank]))


class _Provider:
    """A cloud that has new slices, while its stock lasts."""

    job_id = "01000000"

    def __init__(self, pod):
        self._pod, self._ports = pod, count(1)

    def reserve(self, spec, counts, avoid, *, replacing, like):
        pod = self._pod
        while pod.stock is not None and pod.stock < min(counts):
            if not pod.while_waiting:
                raise GangError(Diagnosis(Cause.SLICE_BUSY, "no slice is free", "Wait."))
            pod.while_waiting.pop(0)(list(pod.held))
        taken = max(own for own in counts if pod.stock is None or own <= pod.stock)
        pod.stock = pod.stock and pod.stock - taken
        return _Actors(pod, [self._new_slice(spec.shape) for _ in range(taken)], spec)

    def _new_slice(self, shape):
        name, nodes = f"slice-{len(self._pod.slices)}", []
        for worker_id in range(shape.hosts):
            labels = {EMULATED_LABEL: "true", WORKER_LABEL: str(worker_id)}
            nodes.append(TpuNode(f"{name}-{worker_id}", "127.0.0.1", next(self._ports), labels, {"TPU": 4}))
        self._pod.slices.append(LiveSlice(name, shape, nodes))
        self._pod.held.append(name)
        return SimpleNamespace(live=self._pod.slices[-1], release=partial(self._pod.held.remove, name))

    def count_free(self, shape, avoid):
        return self._pod.free_slices if self._pod.stock is None else self._pod.stock

    @contextmanager
    def looking_for(self, like, count):
        def look(avoid):
            self._pod.looks += 1
            return [SimpleNamespace(members=[SimpleNamespace(node_id=at)]) for at in range(self._pod.stock or 0)]

        yield look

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

    def __init__(self, name="v4-16", *, peers_complain=False, num_slices=1, min_slices=None, stock=None, **timeouts):
        """A collective that has lost a peer hangs, as on a TPU, or with `peers_complain` raises, as on gloo.

        `stock` is how many slices the cloud has. Without it, there is always another.
        """
        self.changed = threading.Condition()
        self.peers_complain, self.free_slices = peers_complain, 0
        self.stock, self.held, self.actors, self.looks = stock, [], [], 0
        self.asked = {}
        """By node id and method of `HostSnapshots`: what to do with the actor, just before it is next asked that."""
        self.while_waiting = []
        """Each is called, with the slices that are held, in place of one wait for slices."""
        self.slices, self.runtimes, self.lost = [], [], set()
        self.script, self.visits, self.collectives = {}, Counter(), {}
        self.clock = VirtualClock(self)
        self.seen = Recorder(self.clock)
        limits = Timeouts.of(TIMEOUTS | timeouts)
        spec = GangSpec(
            resolve_slice(name),
            "numpy",
            skip_checks=["chips_free"],
            timeouts=limits,
            num_slices=num_slices,
            min_slices=min_slices,
        )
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
        for descriptor in [own for actor in self.actors for own in actor.snapshots.files.descriptors]:
            os.close(descriptor)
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
        if not refs.done():
            raise GetTimeoutError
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
    patch.setattr(snapshots, "ray", little_ray)
    patch.setattr(resizing, "_POLL_S", _GLANCE_S)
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
