"""A pod whose runtimes are threads, whose actors follow a script, and whose clock jumps when all of them wait.

All that the driver does is real, and so is all that a runtime does with a call. Ray and the processes are not.
"""

import pickle
import signal
import threading
from collections import Counter, deque
from concurrent import futures
from contextlib import suppress
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from types import SimpleNamespace

import ray
from ray.exceptions import GetTimeoutError, RayActorError

from tpu_ray import frameworks
from tpu_ray.checkpoint import writer
from tpu_ray.core import files
from tpu_ray.core.clock import Clock
from tpu_ray.core.files import Folder
from tpu_ray.core.messages import Call, Exited, PreemptionNotice, Reply, Stack
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.gang import actors, metrics
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.gang import Gang
from tpu_ray.gang.observer import Observer
from tpu_ray.gang.preflight import Preflight
from tpu_ray.gang.spec import GangSpec
from tpu_ray.host.status import StatusBuffer
from tpu_ray.runtime import context
from tpu_ray.runtime.main import Finished, run_call
from tpu_ray.runtime.progress import ProgressReporter
from tpu_ray.slices.inventory import EMULATED_LABEL, WORKER_LABEL, LiveSlice, TpuNode
from tpu_ray.slices.shape import resolve_slice
from tpu_ray.training import loader, worker
from tpu_ray.training.config import Fault

# Each tick of the clock takes real time, so these are shorter than the defaults.
TIMEOUTS = {"stall_s": 20, "slow_phase_s": 40, "init_s": 20}
_GLANCE_S = 0.002

here = threading.local()
"""On a runtime's threads, `here.runtime` is that runtime."""


class Killed(Finished):
    """Unwinds a thread whose runtime has died."""


def point(name):
    """Code on a host calls this wherever a test may want something to happen."""
    if runtime := getattr(here, "runtime", None):
        runtime.reach(name)


def now():
    """On a host, the pod's time."""
    return here.runtime.pod.clock.now()


def sleep(seconds):
    end, clock = now() + seconds, here.runtime.pod.clock
    here.runtime.wait(lambda: clock.now() >= end, "time.sleep(seconds)")


class ThreadRuntime:
    """Does what `runtime.main.serve` does."""

    def __init__(self, actor, generation, config):
        self.actor, self.pod, self.generation, self.config = actor, actor.pod, generation, config
        self.rank, self.buffer, self.inbox = config.rank, StatusBuffer(), []
        self.announces_sigterm = self.dead = False
        self.waits = {}
        """For each of its threads, what it waits for and why, or None while it runs."""
        self._main = self.in_background(self._serve)

    def in_background(self, work):
        def run():
            here.runtime = self
            try:
                with suppress(Killed):
                    work()
            finally:
                with self.pod.changed:
                    del self.waits[thread]
                    self.pod.changed.notify_all()

        thread = threading.Thread(target=run, daemon=True)
        with self.pod.changed:
            self.waits[thread] = None
        thread.start()
        return thread

    def wait(self, condition, source_line):
        with self.pod.changed:
            self.pod.changed.notify_all()
            self.waits[threading.current_thread()] = condition, source_line
            self.pod.changed.wait_for(lambda: self.dead or condition())
            self.waits[threading.current_thread()] = None
        if self.dead:
            raise Killed

    def is_waiting(self):
        return all(wait and not self.dead and not wait[0]() for wait in self.waits.values())

    def stack(self):
        wait = self.waits.get(self._main)
        return Stack(("workload.py:1 in step",), wait[1]) if wait else Stack()

    def reach(self, name):
        with self.pod.changed:
            if self.dead:
                raise Killed
            self.pod.visits[self.rank, name] += 1
            actions = self.pod.script.pop((self.rank, name, self.pod.visits[self.rank, name]), [])
        for action in actions:
            action(self)
        if self.dead:
            raise Killed

    def send(self, message):
        with self.pod.changed:
            if not self.dead:
                self.buffer.post(message)
                self.actor.answer()

    def kill(self, number=signal.SIGKILL):
        with self.pod.changed:
            self.send(Exited(-number))
            self.dead = True
            self.pod.changed.notify_all()

    def terminate(self):
        if self.announces_sigterm:
            self.send(PreemptionNotice("its runtime received SIGTERM", takes_host=False))
        else:
            self.kill(signal.SIGTERM)

    def hang(self):
        self.wait(lambda: False, "time.sleep(999)")

    def end(self):
        with self.pod.changed:
            self.dead = True
            self.pod.changed.notify_all()
            self.pod.changed.wait_for(lambda: not self.waits)

    def _serve(self):
        progress = ProgressReporter(self.send, self.buffer.slot.put)
        framework = frameworks.framework_class(self.config.framework)(self.config, progress)
        runtime = context.this_runtime()
        context.Runtime.__init__(runtime, self.config, framework, self, progress, None)
        progress.announce()
        while True:
            self.wait(lambda: self.inbox, "channel.receive()")
            call = self.inbox.pop(0)
            self.send(tuple(Reply(call.number, run_call(runtime, call))))


class _PerThread(threading.local, context.Runtime):
    def __init__(self):
        pass

    def announce_sigterm(self, enabled):
        here.runtime.announces_sigterm = enabled


class _OneThread:
    """A pool of one thread, as a `CheckpointWriter` and a `BatchLoader` have, but it dies with its runtime."""

    def __init__(self, size):
        self._runtime, self._jobs, self._is_working = here.runtime, deque(), False
        self._context = dict(vars(context.this_runtime()))

    def shutdown(self, wait):
        pass

    def submit(self, function, *args):
        future = futures.Future()

        def result():
            if not future.done():
                self._runtime.wait(future.done, "future.result()")
            return future.result()

        with self._runtime.pod.changed:
            self._jobs.append((future, partial(function, *args)))
            was_working, self._is_working = self._is_working, True
        if not was_working:
            self._runtime.in_background(self._work)
        return SimpleNamespace(done=future.done, result=result, cancel=future.cancel)

    def _work(self):
        vars(context.this_runtime()).update(self._context)
        while True:
            with self._runtime.pod.changed:
                self._runtime.pod.changed.notify_all()
                self._is_working = bool(self._jobs)
                if not self._is_working:
                    return
                future, job = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)


class Ref(futures.Future):
    def future(self):
        return self


class ScriptedActor:
    """Answers as a `HostActor` does, until a test says otherwise."""

    def __init__(self, pod, node):
        self.pod, self.node, self.runtime = pod, node, None
        self.dead = self.silent = False
        self.delayed = None
        """While this is a list, the answers to calls gather in it, each as a function that delivers it."""
        self._calls, self._polls, self._unanswered, self._answered_at = [], [], [], 0

    def die(self):
        with self.pod.changed:
            self.dead = True
            if self.runtime:
                self.runtime.kill()
            for ref in self._unanswered:
                if not ref.done():
                    ref.set_exception(RayActorError())

    def lose_node(self):
        self.pod.lost.add(self.node.raylet_port)
        self.die()

    def vanish(self):
        """As a VM does that is switched off: no connection is closed."""
        with self.pod.changed:
            self.silent = True
            self.pod.lost.add(self.node.raylet_port)
            self.runtime.kill()

    def request(self, method, *args, **kwargs):
        ref = Ref()
        with self.pod.changed:
            self._unanswered = [*(own for own in self._unanswered if not own.done()), ref]
            if self.dead:
                ref.set_exception(RayActorError())
            elif self.silent:
                pass
            elif method in ("call", "poll"):
                getattr(self, f"_{method}")(ref, *args)
                self.answer()
            else:
                result = getattr(self, f"_{method}")(*args, **kwargs)
                if not ref.done():
                    ref.set_result(result)
        return ref

    def answer(self):
        if self.dead or self.silent or not self.runtime:
            return
        buffer, now = self.runtime.buffer, self.pod.clock.now()
        for ref, answered in list(self._calls):
            if not answered.empty():
                self._calls.remove((ref, answered))
                deliver = partial(ref.set_result, buffer.take(str))
                deliver() if self.delayed is None else self.delayed.append(deliver)
        if self._polls and (buffer.has_update.is_set() or now - self._answered_at >= 1):
            self._answered_at = now
            self._polls.pop().set_result(buffer.take_heartbeat(str, False))

    def _call(self, ref, request, *payloads):
        _, *fields = pickle.loads(request)
        call = Call(*fields)
        call.payloads.extend(payloads)
        self._calls.append((ref, self.runtime.buffer.expect_reply(call.number)))
        self.runtime.inbox.append(call)
        self.pod.changed.notify_all()

    def _poll(self, ref, generation, round_s):
        self._polls.append(ref)

    def _start(self, generation, config, stale_variables):
        self._stop()
        self._calls, self._polls = [], []
        self.runtime = ThreadRuntime(self, generation, config)
        self.pod.runtimes.append(self.runtime)

    def _stop(self):
        if not self.runtime:
            return "", None
        self.runtime.end()
        return "", self.runtime.buffer.exited

    _close = _stop

    def _inspect(self):
        return self.runtime.buffer.progress(), self.runtime.stack()

    def _probe(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def _ping(self):
        pass

    def _inherited_secrets(self):
        return []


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
    patch.setattr(context, "_runtime", _PerThread())
    for module in (writer, loader):
        patch.setattr(module, "ThreadPoolExecutor", _OneThread)
    patch.setattr(files, "_sync", lambda path: None)  # No disk loses its power here.
    patch.setattr(worker, "gc", SimpleNamespace(collect=int))  # It would go through all of pytest's objects.
    patch.setattr(Fault, "strike", _strike)
    patch.setitem(frameworks._FRAMEWORKS, "numpy", ("numpy", "tests.standins.numpy_framework:NumPy"))
    for name in ("read", "write", "remove"):
        patch.setattr(Folder, name, _with_point(getattr(Folder, name)))
