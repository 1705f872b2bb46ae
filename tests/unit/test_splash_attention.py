"""The attention kernel, interpreted on the CPU and lowered for TPUs. Neither needs libtpu, nor shows a TPU's speed."""

import json
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from tests.unit.test_jax_lm import ROOT, workload
from tpu_ray.frameworks.jax.framework import Jax

pytestmark = pytest.mark.slow

CHIPS = {
    "v4": ("TPU v4", 2),
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5", 2),
    "v6e": ("TPU v6 lite", 1),
    "tpu7x": ("TPU7x", 1),
}


def on_chips(generation, **axes):
    from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

    chip = AbstractDevice(*CHIPS[generation], "tpu")
    return use_abstract_mesh(
        AbstractMesh(tuple(axes.values()), tuple(axes), (AxisType.Auto,) * len(axes), abstract_device=chip)
    )


def packed(rows, length):
    places, starts = np.arange(length), np.random.default_rng(0).random((rows, length)) < 0.02
    return (places - np.maximum.accumulate(np.where(starts, places, 0), axis=1)).astype(np.int32)


def largest_difference(length, is_packed, window, heads=(4, 2)):
    """From plain attention, in the result and in its gradients."""
    import jax

    from pipelines.workloads.jax_attention import causal_attention
    from pipelines.workloads.jax_splash import splash_attention

    rng, last = np.random.default_rng(0), np.broadcast_to(np.arange(length), (2, length))
    *inputs, slope = (rng.normal(size=(2, length, heads[at], 16)).astype(np.float32) for at in (0, 1, 1, 0))
    positions = packed(2, length) if is_packed else None
    reach = np.minimum(positions if is_packed else last, (window or length) - 1)

    def with_gradients(attend, *inputs):
        result, pull_back = jax.vjp(attend, *inputs)
        return result, *pull_back(slope)

    found, expected = (
        jax.jit(partial(with_gradients, attend))(*inputs)
        for attend in (
            lambda *qkv: splash_attention(*qkv, positions, window, interpret=True),
            lambda *qkv: causal_attention(*qkv, length, last - reach, last),
        )
    )
    return max(float(np.abs(one - other).max()) for one, other in zip(found, expected, strict=True))


@pytest.mark.parametrize(("length", "is_packed", "window"), [(640, False, None), (192, True, None), (640, True, 50)])
def test_the_kernel_agrees_with_plain_attention(length, is_packed, window):
    assert largest_difference(length, is_packed, window) < 2e-5


def differences_on_meshes():
    import jax

    for axes, heads in [
        ({"data": 2, "fsdp": 1, "tensor": 2}, (4, 2)),
        ({"fsdp": 1, "tensor": 4}, (4, 2)),
        ({"data": 1, "other": 2, "tensor": 2}, (3, 1)),
        ({"data": 4}, (4, 2)),
    ]:
        with jax.set_mesh(jax.make_mesh(tuple(axes.values()), tuple(axes), (jax.sharding.AxisType.Auto,) * len(axes))):
            yield largest_difference(128, True, None, heads)


def test_the_kernel_agrees_on_meshes_that_divide_its_heads_and_rows_or_do_not():
    code = f"from {__name__} import *; print(json.dumps(list(differences_on_meshes())))"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env)) == pytest.approx(
        [0] * 4, abs=2e-5
    )


def loss_and_gradients(config, tokens, positions):
    import jax

    from pipelines.workloads.jax_transformer import weighted_loss

    weights = np.full(positions.shape, 1 / positions.size, np.float32)
    return jax.jit(jax.value_and_grad(lambda own: weighted_loss(config, {"params": own}, tokens, weights, positions)))


def test_layers_with_different_windows_each_get_their_own_kernel(monkeypatch):
    import jax

    from pipelines.workloads import jax_attention, jax_splash
    from tests.unit.test_jax_lm import random_params

    lm = workload(num_layers=3, remat="minimal", loss_block=128, seq_len=128)
    config, params = replace(lm.transformer, windows=(8, None, 8)), random_params(lm)
    batch = np.random.default_rng(0).integers(256, size=(1, 129)), packed(1, 128)
    expected = loss_and_gradients(config, *batch)(params)
    monkeypatch.setattr(jax_attention, "_kernel", lambda *_: partial(jax_splash.splash_attention, interpret=True))
    found = loss_and_gradients(config, *batch)(params)
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


def kernel_calls(*arguments, **axes):
    return lowered_text(*arguments, **axes).count("custom_call @tpu_custom_call")


def lowered_text(lm, generation, rows, positions=None, **axes):
    import jax

    tokens = np.zeros((rows, lm.config.seq_len + 1), np.int32)
    state = jax.eval_shape(lambda: lm.init(0))
    with on_chips(generation, **axes):
        if positions is None:
            traced = jax.jit(lambda *inputs: lm.step(*inputs)).trace(state, tokens)
        else:
            traced = loss_and_gradients(lm.transformer, tokens, positions).trace(state["params"])
        return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("generation", CHIPS)
def test_a_presets_step_lowers_with_the_kernel(generation):
    # Forward, and backward for the queries and for the keys and values.
    assert kernel_calls(workload("8b", remat="minimal"), generation, 16, data=2, fsdp=8) == 3


@pytest.mark.parametrize("generation", CHIPS)
def test_packed_rows_of_an_odd_length_and_narrow_heads_lower_on_a_tensor_axis(generation):
    lm = workload(width=256, seq_len=192, compute_dtype="bfloat16", remat="save_attention")
    assert kernel_calls(lm, generation, 4, packed(4, 192), data=1, fsdp=4, tensor=4) == 3


def test_hosts_that_have_the_code_in_different_folders_lower_the_same_program(tmp_path):
    code = (
        f"import pipelines; from {__name__} import *; "
        "print(pipelines.__file__, lowered_text(workload(num_layers=1), 'v4', 8, data=4), sep='\\n')"
    )
    variables, texts = Jax.variables(SimpleNamespace(for_script=False, emulated=False)), []
    for seed in "12":
        folder = tmp_path / f"tpu-ray-host{seed}/code"
        shutil.copytree(ROOT / "pipelines", folder / "pipelines", ignore=shutil.ignore_patterns("__pycache__"))
        env = os.environ | variables | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT), "PYTHONHASHSEED": seed}
        output = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=env, text=True)
        source, _, text = output.partition("\n")
        assert source.startswith(str(folder))
        texts.append(text)
    assert "tpu_custom_call" in texts[0]
    assert len(set(texts)) == 1


def test_a_kernel_that_the_compiler_refuses_is_left_out_with_a_warning(monkeypatch, caplog):
    import jax

    from pipelines.workloads import jax_splash

    # The CPU's compiler stands in for a libtpu that refuses the kernel.
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    jax_splash.compiles.cache_clear()
    with caplog.at_level(logging.WARNING, "tpu_ray"):
        assert kernel_calls(workload(remat="minimal"), "v4", 4, data=4) == 0
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "tpu_ray"]
    assert "refused the splash attention kernel" in warning
    assert "Only interpret mode is supported on CPU" in warning


def test_a_kernel_that_the_compiler_takes_is_used(monkeypatch):
    import jax

    from pipelines.workloads import jax_splash

    lm = workload(remat="minimal")
    row = [jax.ShapeDtypeStruct((1, 64, heads, 16), np.float32) for heads in (4, 2)]
    jax_splash.compiles.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(jax_splash, "_on_one_device", partial(jax_splash._on_one_device, interpret=True))
        assert jax_splash.compiles(*row, False, None)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert kernel_calls(lm, "v4", 4, data=4) == 3
