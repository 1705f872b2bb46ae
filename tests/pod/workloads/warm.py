"""Workloads with a `warm_start`."""

from jax.experimental.multihost_utils import process_allgather
from safetensors.numpy import load_file

import tpu_ray
from tests.pod.workloads.quirky import Quirky


class WholeInEachSlice(Quirky):
    def warm_start(self, state):
        slices = process_allgather(tpu_ray.current_host().slice_index)
        places = state["params"]["w"].sharding.devices_indices_map((64, 32))
        own = [index[0].start for device, index in places.items() if slices[device.process_index] == 0]
        assert sorted(own) == list(range(0, 64, 8)), own
        return state | {"n": 100}


class LoadsTwice(Quirky):
    """Rightly in `warm_start`, and wrongly in `init`."""

    def __init__(self, weights):
        super().__init__(0.05)
        self.weights = weights

    def init(self, seed):
        state = super().init(seed)
        return state | {"built": load_file(self.weights)["table"], "table": state["params"]["w"].repeat(8, 0)}

    def warm_start(self, state):
        return state | tpu_ray.load_weights(self.weights, like={"table": state["table"]})
