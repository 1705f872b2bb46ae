"""The hosts of a `ThreadPod`: runtimes that are threads, and actors that follow a script."""

import pickle
import signal
import threading
from collections import deque
from concurrent import futures
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

from ray.exceptions import RayActorError

from tpu_ray import frameworks
from tpu_ray.core.messages import Call, Exited, PreemptionNotice, Reply, Stack
from tpu_ray.host import snapshots
from tpu_ray.host.status import StatusBuffer
from tpu_ray.runtime import context
from tpu_ray.runtime.main import Finished, run_call
from tpu_ray.runtime.progress import ProgressReporter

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
        self.announces_sigterm = self.dead = self.exited_cleanly = False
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
        context.Runtime.__init__(
            runtime, self.config, framework, self, progress, None, self.actor.snapshots.files.descriptors
        )
        progress.announce()
        while True:
            self.wait(lambda: self.inbox, "channel.receive()")
            call = self.inbox.pop(0)
            self.send(tuple(Reply(call.number, run_call(runtime, call))))


class PerThread(threading.local, context.Runtime):
    def __init__(self):
        pass

    def announce_sigterm(self, enabled):
        here.runtime.announces_sigterm = enabled


class OneThread:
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
        self.snapshots = snapshots.HostSnapshots()
        pod.actors.append(self)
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

    def _exit_runtime(self, wait_s):
        self.runtime.exited_cleanly = not self.runtime.dead
        return True

    def _close(self):
        self._stop()
        self.snapshots.release()

    def _with_snapshots(self, method, *args):
        for action in self.pod.asked.pop((self.node.node_id, method.__name__), []):
            action(self)
        return method(self.snapshots, *args)

    def _inspect(self):
        return self.runtime.buffer.progress(), self.runtime.stack()

    def _probe(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def _ping(self):
        pass

    def _inherited_secrets(self):
        return []
