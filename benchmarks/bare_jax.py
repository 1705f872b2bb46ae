"""One of four bare JAX processes that run `Dense`. Process 0 prints the steps per second after the warm-up."""

import json
import sys
import time
from collections import deque

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.dense import Dense
from tpu_ray import Rows
from tpu_ray.frameworks.jax.emulated import link_hosts_at

HOSTS, DEVICES, BATCH_SIZE = 4, 4, 32
# With no bound, gloo hangs.
IN_FLIGHT = 4


def main(index: int, coordinator: str, arguments: dict, warm_up: int, steps: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.distributed.initialize(
        coordinator, HOSTS, index, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
    )
    link_hosts_at("127.0.0.1")
    mesh = Mesh(np.array(jax.devices()), "data")
    whole, by_row = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    workload, own = Dense(**arguments), tuple(range(BATCH_SIZE))[index * BATCH_SIZE // HOSTS :][: BATCH_SIZE // HOSTS]
    state = jax.jit(lambda: workload.init(0), out_shardings=whole)()
    step = jax.jit(workload.step, out_shardings=whole, donate_argnums=0, keep_unused=True)
    losses: deque[jax.Array] = deque()
    for number in range(1, steps + 1):
        rows = workload.batch(Rows(0, number, "train", BATCH_SIZE, own))
        state, metrics = step(state, jax.make_array_from_process_local_data(by_row, rows))
        losses.append(metrics["loss"])
        while len(losses) > (0 if number in (warm_up, steps) else IN_FLIGHT):
            losses.popleft().block_until_ready()
        if number == warm_up:
            began = time.perf_counter()
    if index == 0:
        print(json.dumps([(steps - warm_up) / (time.perf_counter() - began), float(metrics["loss"])]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
