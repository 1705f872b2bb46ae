"""One of four bare JAX processes that run a workload. Process 0 notes some steps in a file, until it is killed."""

import json
import sys
import time
from collections import deque
from itertools import count

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.dense import Dense
from benchmarks.sleeping import Sleeping
from tpu_ray import Rows
from tpu_ray.frameworks.jax.emulated import link_hosts_at

HOSTS, DEVICES, BATCH_SIZE = 4, 4, 32
# With no bound, gloo hangs.
IN_FLIGHT = 4
NOTE_EVERY_S = 0.2
WORKLOADS = {"dense": Dense, "sleeping": Sleeping}


def main(index: int, coordinator: str, name: str, arguments: dict, warm_up: int, path: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.distributed.initialize(
        coordinator, HOSTS, index, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
    )
    link_hosts_at("127.0.0.1")
    mesh = Mesh(np.array(jax.devices()), "data")
    whole, by_row = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    workload = WORKLOADS[name](**arguments)
    own = tuple(range(BATCH_SIZE))[index * BATCH_SIZE // HOSTS :][: BATCH_SIZE // HOSTS]
    state = jax.jit(lambda: workload.init(0), out_shardings=whole)()
    step = jax.jit(workload.step, out_shardings=whole, donate_argnums=0, keep_unused=True)
    losses: deque[jax.Array] = deque()
    noted_at = 0.0
    for number in count(1):
        rows = workload.batch(Rows(0, number, "train", BATCH_SIZE, own))
        state, metrics = step(state, jax.make_array_from_process_local_data(by_row, rows))
        losses.append(metrics["loss"])
        if len(losses) <= IN_FLIGHT:
            continue
        loss, finished = losses.popleft().block_until_ready(), number - IN_FLIGHT
        if index == 0 and (finished == warm_up or time.time() > noted_at + NOTE_EVERY_S):
            noted_at, shown = time.time(), {"train/loss": float(loss)} if finished == warm_up else {}
            with open(path, "a") as file:
                file.write(json.dumps({"event": "step", "step": finished, "time": noted_at, "metrics": shown}) + "\n")


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
