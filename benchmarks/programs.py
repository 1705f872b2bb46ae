"""What the presets' steps move and compute, read from their programs. Nothing runs, and nothing here is a timing."""

import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from math import prod
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from benchmarks.collectives import Collective, collectives
from benchmarks.compile_presets import PRESETS, BlankCorpus, make_workload
from benchmarks.figures import judge
from pipelines.workloads.transformer_config import REMAT_POLICIES
from tpu_ray.slices.layout import Layout

DEVICES = 16
_LLAMA_KEYS = {
    "num_layers": "num_hidden_layers",
    "width": "hidden_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
}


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
    variables = [programs.state[name] for name in ("params", "lora") if name in programs.state]
    gathered, trained = jax.tree.leaves([(own, own["layers"]) for own in variables]), jax.tree.leaves(variables[-1])
    shards = sum(prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in trained)
    found = collectives(programs.lower_step(batch).compile().as_text() or "")
    return Traffic(found, sum(leaf.size for leaf in gathered + trained) + shards * (num_slices > 1), shards, devices)


def finetune_like(model: dict[str, Any], rows: int, **settings: Any) -> tuple[Any, Any]:
    """The workload for a Llama model of a preset's size, and a batch. Only shapes are read, so it has no weights."""
    from pipelines.workloads.finetune import Finetune

    config = {"model_type": "llama", **{theirs: model.get(ours) for ours, theirs in _LLAMA_KEYS.items()}}
    seq_len = model["seq_len"]
    corpus: Any = SimpleNamespace(seq_len=seq_len, vocab_size=BlankCorpus.vocab_size)
    usual = {"learning_rate": None, "warmup_steps": None, "weight_decay": 0, "max_grad_norm": 1, "seq_len": seq_len}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "model.safetensors").touch()
        workload = Finetune(folder, corpus, 100, "llama", compute_dtype="bfloat16", **usual, **settings)
    return workload, {
        "tokens": np.zeros((rows, seq_len + 1), np.int32),
        "weights": np.zeros((rows, seq_len), np.float32),
        "positions": np.zeros((rows, seq_len), np.int32),
        "lengths": np.zeros(rows, np.int32),
    }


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


def _judge_traffic(moved: Traffic, num_slices: int) -> list[bool]:
    met = [judge("elements in collectives, over what FSDP needs", moved.over_needed, at_most=1.15)]
    if num_slices > 1:
        title = "elements between slices, over a device's part of the gradient"
        met.append(judge(title, moved.crossing_over_shards, at_most=1.15))
        met.append(judge("exchanges between slices that are no sums", len(moved.crossing_unreduced), at_most=0))
    return met


def _measure_presets() -> list[bool]:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 * DEVICES)
    met = []
    for name in ("1b", "8b"):
        model: Any = OmegaConf.to_container(OmegaConf.load(PRESETS / f"{name}.yaml"))
        rows, seq_len = model["batch_size"], model["seq_len"]
        for num_slices in (1, 2):
            jobs = {
                "jax_lm": (make_workload(model), np.zeros((rows * num_slices, seq_len + 1), np.int32)),
                "finetune": finetune_like(model, rows * num_slices),
                "finetune with LoRA": finetune_like(model, rows * num_slices, lora_rank=16),
            }
            for job, (workload, batch) in jobs.items():
                print(f"\n{name} on {num_slices} x {DEVICES} devices, {job}")
                met += _judge_traffic(traffic(workload, batch, DEVICES, num_slices), num_slices)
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
