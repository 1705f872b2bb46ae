"""What the presets' steps move and compute, read from their programs. Nothing runs, and nothing here is a timing."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from benchmarks.collectives import Collective, collectives
from benchmarks.compile_presets import PRESETS, BlankCorpus, make_workload
from benchmarks.figures import judge
from pipelines.workloads.transformer_config import REMAT_POLICIES
from tpu_ray.slices.layout import Layout

DEVICES = 16


@dataclass(frozen=True)
class Traffic:
    """The collectives of one step with FSDP."""

    collectives: list[Collective]
    needed: int
    """Elements. A layer's weights are gathered for each pass and a table once, and every gradient is reduced once."""
    shards: int
    """Elements of the gradient that one device keeps."""
    devices: int

    @property
    def over_needed(self) -> float:
        return sum(own.elements for own in self.collectives) / self.needed

    @property
    def crossing(self) -> list[Collective]:
        return [own for own in self.collectives if own.crosses(self.devices)]

    @property
    def crossing_unreduced(self) -> list[Collective]:
        """A gradient is summed. Weights or activations would be gathered or passed on."""
        return [own for own in self.crossing if "reduce" not in own.kind]

    @property
    def crossing_over_shards(self) -> float:
        return sum(own.elements for own in self.crossing) / self.shards


def traffic(workload: Any, batch: Any, devices: int, num_slices: int) -> Traffic:
    """XLA splits a program in the same way for every backend, so the CPU's is read. `batch` is a global one."""
    import jax

    from tpu_ray.frameworks.jax.programs import Programs

    layout, rows = Layout.of({"fsdp": -1}, True, devices, num_slices), len(jax.tree.leaves(batch)[0])
    programs = Programs(workload, layout, jax.devices()[: devices * num_slices], seed=0, batch_size=rows)
    params = programs.state["params"]
    weights, layers = (sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in (params, params["layers"]))
    shards = sum(prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(params))
    found = collectives(programs.lower_step(batch).compile().as_text() or "")
    return Traffic(found, 2 * weights + layers + shards * (num_slices > 1), shards, devices)


def executed_flops(workload: Any, batch: Any, seq_len: int) -> float:
    """Of the step as it is traced for a TPU. The kernel counts with the blocks that its mask leaves, each whole."""
    import jax

    from pipelines.workloads.jax_splash import kernel
    from tpu_ray.fit.flops import count_flops

    state, chip = jax.eval_shape(lambda: workload.init(0)), jax.sharding.AbstractDevice("TPU v4", 2, "tpu")
    mesh = jax.sharding.AbstractMesh((1,), ("data",), (jax.sharding.AxisType.Auto,), abstract_device=chip)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.make_jaxpr(workload.step)(state, batch)
    whole, outside = (count_flops(traced, kernels=kernels).count for kernels in (True, False))
    return outside + (whole - outside) * float(
        np.mean(np.asarray(kernel(seq_len, 1, None).fwd_mask_info.block_mask) > 0)
    )


def measure(_bench: object) -> list[bool]:
    # In a process of its own, since the number of devices is fixed when JAX starts.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_presets).result()


def _measure_presets() -> list[bool]:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 * DEVICES)
    met = []
    for name in ("1b", "8b"):
        model: Any = OmegaConf.to_container(OmegaConf.load(PRESETS / f"{name}.yaml"))
        rows, seq_len = model["batch_size"], model["seq_len"]
        for num_slices in (1, 2):
            print(f"\n{name} on {num_slices} x {DEVICES} devices")
            batch = np.zeros((rows * num_slices, seq_len + 1), np.int32)
            moved = traffic(make_workload(model), batch, DEVICES, num_slices)
            met.append(judge("elements in collectives, over what FSDP needs", moved.over_needed, at_most=1.15))
            if num_slices > 1:
                title = "elements between slices, over a device's part of the gradient"
                met.append(judge(title, moved.crossing_over_shards, at_most=1.15))
                met.append(judge("exchanges between slices that are no sums", len(moved.crossing_unreduced), at_most=0))
        print(f"\n{name}, FLOPs of a step over the model's")
        for policy in REMAT_POLICIES:
            workload = make_workload(model | {"remat": policy})
            executed = executed_flops(workload, np.zeros((1, seq_len + 1), np.int32), seq_len)
            share = executed / workload.config.row_flops(BlankCorpus.vocab_size)
            if policy == "minimal":
                met.append(judge(policy, share, at_most=1.1))
            else:
                judge(policy, share)
    return met
