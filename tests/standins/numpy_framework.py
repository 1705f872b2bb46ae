"""A framework for a pod of threads. Its hosts meet in collectives, and each saves its share of the state."""

import pickle
import zlib
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path

import numpy as np

from tests.standins.thread_hosts import here, point
from tpu_ray.core.messages import DeviceMemory, Devices, Phase
from tpu_ray.frameworks.batches import describe_batch, flat_metrics
from tpu_ray.frameworks.checkpointer import failure_for_others, is_hyperparameter
from tpu_ray.frameworks.partitioning import StateArray, place_arrays
from tpu_ray.frameworks.protocol import Pieces, SaveFailedElsewhere, Shard
from tpu_ray.workload import optional_method

DEVICE_BYTES = 2**24


def all_gather(key, value):
    """Every host's value, once all have come with this key."""
    runtime = here.runtime
    pod = runtime.pod

    def has_lost_a_peer():
        return pod.peers_complain and any(own.dead and own.generation == runtime.generation for own in pod.runtimes)

    with pod.changed:
        values = pod.collectives.setdefault((runtime.generation, key), {})
        values[runtime.rank] = value
        runtime.wait(lambda: len(values) == runtime.config.num_hosts or has_lost_a_peer(), "all_gather()")
    if len(values) < runtime.config.num_hosts:
        raise RuntimeError("UNKNOWN: Gloo all-gather failed: Connection closed by peer [127.0.0.1]:4000")
    return [values[rank] for rank in sorted(values)]


class NumPy:
    modules = training_modules = ()

    def __init__(self, config, phases):
        self.config, self.bytes_used = config, 0
        self._phases, self._collectives = phases, count()

    @staticmethod
    def portable(value):
        return value

    def start(self):
        with self._phases.phase(Phase.IMPORTING):
            point("start")
        with self._phases.phase(Phase.JOINING):
            self.all_gather(None)
        config, own = self.config, self.config.shape.devices_per_host
        return Devices("cpu", config.process_id, config.num_hosts, own, own * config.num_hosts)

    def all_gather(self, value):
        return all_gather(next(self._collectives), value)

    def process_index(self):
        return self.config.process_id

    def wait_for_devices(self):
        point("wait_for_devices")

    def has_started_devices(self):
        return True

    def device_memory(self):
        return [DeviceMemory(self.config.rank, "0", self.bytes_used, DEVICE_BYTES, self.bytes_used, True)]

    @contextmanager
    def trace(self, folder):
        """The trace has this host's rank, and the steps that were marked."""
        point("trace")
        marked = []
        yield lambda step: nullcontext(marked.append(step))
        (folder / "host.xplane.pb").write_text(f"{self.config.rank}: {marked}")

    def engine(self, workload, *, seed, batch_size, layout):
        return Engine(self, workload, seed, batch_size, layout)


class Engine:
    """The state is a dict of arrays. Every host gathers the global batch, and works out the whole step."""

    def __init__(self, framework, workload, seed, batch_size, layout):
        self._framework, self._workload, self._seed = framework, workload, seed
        self._rank, self._hosts = framework.config.rank, framework.config.num_hosts
        self._sharing = max(1, self._hosts // layout.row_parts)
        self.rows = tuple(
            np.split(np.arange(batch_size), self._hosts // self._sharing)[self._rank // self._sharing].tolist()
        )
        self._layout = layout
        self._compiled, self._state, self._save = set(), None, None

    def placed_arrays(self):
        state = self._workload.init(self._seed)
        return place_arrays(
            [StateArray(name, own.shape, own.itemsize, "parameter") for name, own in state.items()], {}, self._layout
        )

    def constant_bytes(self):
        return 0

    def program(self, kind, batch):
        return "\n".join(f"{name} = {value}" for name, value in vars(self._workload).items())

    def cache_key(self, kind, batch):
        return None

    def compile(self, kind, batch, cached=None):
        point("compile")
        self._compiled.add((kind, describe_batch(batch)))
        return sum(array.nbytes for array in self._workload.init(self._seed).values())

    def cache_entry(self):
        return None

    def has_compiled(self, kind, batch):
        return (kind, describe_batch(batch)) in self._compiled

    def export_compiled(self):
        return pickle.dumps(self._compiled)

    def import_compiled(self, exported):
        point("import_compiled")
        self._compiled = pickle.loads(exported)

    def initialize(self):
        point("initialize")
        self._state = self._workload.init(self._seed)

    def warm_start(self):
        if warm_start := optional_method(self._workload, "warm_start"):
            self._state = warm_start(self._state)
        return warm_start is not None

    def dispatch(self, kind, batch):
        assert self.has_compiled(kind, batch)
        point(kind)
        whole = np.concatenate(self._framework.all_gather(batch)[:: self._sharing])
        with np.errstate(all="ignore"):
            if kind == "step":
                self._state, metrics = self._workload.step(self._state, whole)
            else:
                metrics = self._workload.evaluate(self._state, whole)
        return lambda: {name: float(value) for name, value in flat_metrics(metrics).items()}

    def checksums(self):
        point("checksums")
        return {name: zlib.crc32(array.tobytes()) for name, array in self._state.items()}

    def non_finite(self):
        return [name for name, array in self._state.items() if not np.isfinite(array).all()]

    def reset_hyperparameters(self):
        fresh = self._workload.init(self._seed)
        self._state |= {name: array for name, array in fresh.items() if is_hyperparameter(name)}

    def pieces(self, name):
        point("pieces")
        array = self._state[name]
        return Pieces(array.shape, [] if self._rank else [((slice(None),) * array.ndim, array)])

    def export(self, folder):
        point("export")
        if folder:
            self._workload.export(self._state, folder)

    def shards(self):
        return list(self._own(self._workload.init(self._seed)))

    def copy_shards(self):
        point("copy_shards")
        return self._own(self._state), b""

    def load_shards(self, read, values):
        point("load_shards")
        shapes = self._workload.init(self._seed)
        own = {shard: read(shard).view(shapes[shard.name].dtype) for shard in self._own(shapes)}
        parts = {shard: part for host in self._framework.all_gather(own) for shard, part in host.items()} | own
        self._state = {
            name: np.concatenate([parts[shard] for shard in sorted(parts) if shard.name == name]).reshape(array.shape)
            for name, array in shapes.items()
        }

    def _own(self, state):
        """What a snapshot takes: a share of each flat array, by the hosts that the layout splits the state over."""
        layout = self._layout
        hosts = {None: 1, "data": self._hosts, "fsdp": self._hosts // layout.num_slices}[layout.state_axis]
        own = {}
        for name, array in state.items():
            start, stop = (array.size * (self._rank % hosts + end) // hosts for end in (0, 1))
            own[Shard(name, ((start, stop),), array.itemsize)] = array.ravel()[start:stop]
        return own

    def start_save(self, location):
        point("start_save")
        key = next(self._framework._collectives)
        own = {name: np.array_split(array.ravel(), self._hosts)[self._rank] for name, array in self._state.items()}
        saved = self._save = Future()

        def save():
            try:
                all_gather((key, "begun"), None)
                try:
                    Path(location).mkdir(parents=True, exist_ok=True)
                    point("write_state")
                    np.savez(Path(location, f"{self._rank}.npz"), **own)
                    point("written")
                except OSError as error:
                    all_gather((key, "written"), failure_for_others(error))
                    raise
                if failure := next(filter(None, all_gather((key, "written"), None)), None):
                    raise SaveFailedElsewhere(failure)
            except Exception as error:
                saved.set_exception(error)
            else:
                saved.set_result(None)

        here.runtime.in_background(save)

    def saving(self):
        return bool(self._save) and not self._save.done()

    def wait_for_save(self):
        if saved := self._save:
            here.runtime.wait(saved.done, "barrier.wait()")
            self._save = None
            saved.result()

    def restore(self, location):
        point("restore")
        parts = []
        for path in sorted(Path(location).iterdir()):
            with np.load(path) as part:
                parts.append(dict(part))
        shapes = {name: array.shape for name, array in self._workload.init(self._seed).items()}
        self._state = {name: np.concatenate([part[name] for part in parts]).reshape(shapes[name]) for name in shapes}
