"""What a step moves between devices and what it computes, read from its program as the benchmark reads the presets'."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.collectives import collectives
from benchmarks.programs import executed_flops, finetune_like, traffic
from tests.unit.test_jax_lm import ROOT, workload

pytestmark = pytest.mark.slow

VOCABULARY = 1024


def known_program():
    """Three turns of a gather within each of two slices, and then one sum between them."""
    import jax
    from jax.sharding import PartitionSpec

    def on_one_device(own):
        def turn(own, _):
            return own + jax.lax.all_gather(own, "fsdp").sum(axis=0), None

        return jax.lax.psum(jax.lax.scan(turn, own, length=3)[0], "data")

    mesh, spec = (
        jax.make_mesh((2, 4), ("data", "fsdp"), (jax.sharding.AxisType.Auto,) * 2),
        PartitionSpec(("data", "fsdp")),
    )
    program = jax.jit(jax.shard_map(on_one_device, mesh=mesh, in_specs=spec, out_specs=PartitionSpec("fsdp")))
    found = collectives(program.lower(np.zeros(40, np.float32)).compile().as_text())
    return sorted([own.kind, own.elements, own.crosses(4)] for own in found)


def moved(num_slices, tie_embeddings):
    lm = workload(vocab_size=VOCABULARY, tie_embeddings=tie_embeddings, loss_block=16, remat=True)
    return figures(traffic(lm, np.zeros((8 * num_slices, 65), np.int32), 4, num_slices))


def moved_by_finetune(**settings):
    sizes = {"num_layers": 2, "width": 128, "num_heads": 4, "num_kv_heads": 2, "mlp_width": 256, "seq_len": 64}
    model = sizes | {"vocab_size": VOCABULARY, "tie_embeddings": True}
    return figures(traffic(*finetune_like(model, 16, **settings), 4, 2))


def figures(found):
    return {
        "over_needed": found.over_needed,
        "crossing": found.crossing_over_shards,
        "crossing_unreduced": len(found.crossing_unreduced),
        "of_tables": sorted([own.kind, own.times] for own in found.collectives if VOCABULARY in own.shape),
    }


def read_programs():
    return {
        "known": known_program(),
        "one slice, tied": moved(1, True),
        "two slices": moved(2, False),
        "finetune": moved_by_finetune(),
        "LoRA": moved_by_finetune(lora_rank=8),
    }


@pytest.fixture(scope="module")
def programs():
    # In its own process, because the number of devices is fixed when JAX starts.
    code = f"from {__name__} import *; print(json.dumps(read_programs()))"
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    )
    return json.loads(output)


def test_collectives_are_read_with_their_turns_and_their_groups(programs):
    assert programs["known"] == [["all-gather", 3 * 4 * 5, False], ["all-reduce", 5, True]]


@pytest.mark.parametrize("case", ["one slice, tied", "two slices", "finetune", "LoRA"])
def test_a_step_moves_little_more_than_fsdp_needs(programs, case):
    assert 0.95 < programs[case]["over_needed"] < 1.15


def test_a_table_is_gathered_once_and_its_gradient_summed_once(programs):
    assert programs["one slice, tied"]["of_tables"] == [["all-gather", 1], ["all-reduce", 1]]
    assert programs["two slices"]["of_tables"] == [["all-gather", 1]] * 2 + [["all-reduce", 1]] * 2
    assert programs["finetune"]["of_tables"] == [["all-gather", 1], ["all-reduce", 1]]
    assert programs["LoRA"]["of_tables"] == [["all-gather", 1]]


@pytest.mark.parametrize("case", ["two slices", "finetune", "LoRA"])
def test_only_a_devices_part_of_the_gradient_crosses_between_slices(programs, case):
    assert programs[case]["crossing_unreduced"] == 0
    assert programs[case]["crossing"] == pytest.approx(1, abs=0.02)


def test_each_policy_computes_less_again_than_the_one_before():
    def over_the_models(remat):
        lm = workload("1b", remat=remat, num_layers=2)
        executed = executed_flops(lm, np.zeros((1, 2049), np.int32), 2048)
        return executed / lm.config.row_flops(256)

    full, save_attention, minimal, none = map(over_the_models, ["full", "save_attention", "minimal", "none"])
    assert full > save_attention > minimal == none
    assert 1 < minimal < 1.1


def test_a_models_flops_count_only_the_keys_that_a_token_sees():
    from dataclasses import replace

    config = workload().transformer
    weights = 2 * (64 * (64 + 32 + 32) + 64 * 64 + 3 * 64 * 128) + 256 * 64
    seen = sum(min(place + 1, window) for window in (8, 64) for place in range(64)) / 64
    padded = np.array([*range(1, 65), 0, 0], float)
    assert replace(config, windows=(8, None)).model_flops(padded) == 64 * (6 * weights + 12 * 64 * seen)
