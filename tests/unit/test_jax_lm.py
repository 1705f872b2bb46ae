import json
import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from pipelines.workloads.lm_config import ModelConfig, check_torch_arguments
from pipelines.workloads.transformer_config import rotary_frequencies
from tests.greedy import jax_losses
from tpu_ray.core.errors import InputError
from tpu_ray.slices.layout import Layout
from tpu_ray.workload import Rows, Workload

ROOT = Path(__file__).parents[2]
STEPS = 60


def preset(name, **changes):
    return OmegaConf.to_container(OmegaConf.load(ROOT / "conf" / "model" / f"{name}.yaml")) | changes


@cache
def source_bytes():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)


class SourceCorpus:
    """The top of the standard library, with its last tenth held out."""

    vocab_size = 256

    def windows(self, rows, length):
        train, held_out = np.split(source_bytes(), [len(source_bytes()) * 9 // 10])
        text = held_out if rows.split == "eval" else train
        starts = [rng.integers(len(text) - length) for rng in rows.rngs()]
        return np.stack([text[start : start + length] for start in starts]).astype(np.int32)


def workload(name="tiny", **changes):
    from pipelines.workloads.jax_lm import JaxLm

    return JaxLm(preset(name, **changes), SourceCorpus())


def rows(step, split="train", count=32):
    return Rows(0, step, split, count, tuple(range(count)))


def train(devices, sharded):
    import jax

    from tpu_ray.frameworks.jax.programs import Programs

    lm = workload()
    programs = Programs(lm, Layout.of(None, sharded, devices), jax.devices()[:devices], seed=0, batch_size=32)
    state, step = programs.lower_init().compile()(), programs.lower_step(lm.batch(rows(1))).compile()
    history = []
    for number in range(1, STEPS + 1):
        state, metrics = step(state, jax.device_put(lm.batch(rows(number)), programs.by_row))
        history.append({name: float(value) for name, value in metrics.items()})
    held_out = jax.device_put(lm.batch(rows(1, "eval")), programs.by_row)
    return {
        "history": history,
        "held_out": float(programs.lower_evaluate(held_out).compile()(state, held_out)["loss"]),
        "embedding_is_split": not state["params"]["embedding"].is_fully_replicated,
    }


@pytest.fixture(scope="module")
def runs():
    # In its own process, because the number of devices is fixed when JAX starts.
    code = f"from {__name__} import *; print(json.dumps([train(4, sharded=False), train(16, sharded=True)]))"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "16"}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env))


@pytest.mark.slow
def test_tiny_learns_more_than_how_common_each_byte_is(runs):
    counts = np.bincount(source_bytes())
    shares = counts[counts > 0] / counts.sum()
    assert runs[0]["held_out"] < -np.sum(shares * np.log(shares)) - 0.4


@pytest.mark.slow
def test_losses_depend_on_neither_devices_nor_sharding(runs):
    replicated, sharded = ([metrics["loss"] for metrics in run["history"]] + [run["held_out"]] for run in runs)
    assert [run["embedding_is_split"] for run in runs] == [False, True]
    assert sharded == pytest.approx(replicated, abs=1e-4)


@pytest.mark.slow
def test_a_step_reports_its_tokens_and_gradient(runs):
    metrics = runs[1]["history"][-1]
    assert metrics.keys() == {"loss", "grad_norm", "tokens", "model_flops"}
    assert metrics["tokens"] == 32 * 64
    assert metrics["model_flops"] == pytest.approx(32 * workload().config.row_flops(256))
    assert metrics["grad_norm"] > 0


def random_params(lm):
    import jax

    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: lm.init(0))["params"]
    return jax.tree.map(lambda leaf: rng.normal(0, 0.2, leaf.shape).astype(np.float32), shapes)


@pytest.mark.slow
def test_a_position_sees_only_the_tokens_before_it():
    lm = workload(attention_block=16)
    batch = lm.batch(rows(1, count=1)).repeat(2, axis=0)
    tokens, targets = batch[:, :-1].copy(), batch[:, 1:]
    tokens[1, 40] += 1
    before, after = jax_losses(lm.config, random_params(lm))(tokens, targets)
    np.testing.assert_array_equal(before[:40], after[:40])
    assert before[40] != after[40]
    assert before[63] != after[63]


@pytest.mark.slow
@pytest.mark.parametrize("remat", [True, "save_attention", "minimal"])
def test_saving_memory_changes_neither_loss_nor_gradients(remat):
    import jax

    plain, frugal = workload(), workload(remat=remat, attention_block=16, loss_block=32)
    params, batch = random_params(plain), plain.batch(rows(1, count=2))

    def loss_and_gradients(lm):
        return jax.jit(jax.value_and_grad(lambda params: lm.evaluate({"params": params}, batch)["loss"]))(params)

    for got, expected in zip(*(jax.tree.leaves(loss_and_gradients(lm)) for lm in (frugal, plain)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tie_embeddings", [False, True])
def test_the_gradients_that_the_loss_takes_itself_are_those_of_autodiff(tie_embeddings):
    import jax

    from pipelines.workloads.jax_transformer import weighted_loss

    lm = workload(loss_block=16, tie_embeddings=tie_embeddings)
    params, batch = random_params(lm), lm.batch(rows(1, count=2))
    weights = np.random.default_rng(0).random((2, 64), np.float32) / 64
    found, expected = (
        jax.jit(jax.value_and_grad(loss))(params)
        for loss in (
            lambda own: 3 * weighted_loss(lm.transformer, {"params": own}, batch, weights),
            lambda own: 3 * (jax_losses(lm.config, own)(batch[:, :-1], batch[:, 1:]) * weights).sum(),
        )
    )
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.slow
def test_attention_in_blocks_agrees_with_jax_own():
    import jax

    from pipelines.workloads.jax_attention import causal_attention

    rng = np.random.default_rng(0)
    queries, keys, values = (rng.normal(size=(2, 12, heads, 8)).astype(np.float32) for heads in (6, 2, 2))
    expected = jax.jit(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True))(queries, keys, values)
    np.testing.assert_allclose(
        jax.jit(causal_attention, static_argnums=3)(queries, keys, values, 4), expected, atol=1e-5
    )


@pytest.mark.slow
def test_rotated_heads_score_by_distance_alone():
    import jax

    from pipelines.workloads.jax_attention import rotate

    same_everywhere = np.random.default_rng(0).normal(size=(2, 1, 1, 8)).astype(np.float32).repeat(6, axis=1)
    queries, keys = np.asarray(jax.jit(rotate, static_argnums=1)(same_everywhere, rotary_frequencies(100.0, 8)))[
        :, :, 0
    ]
    scores = queries @ keys.T
    np.testing.assert_allclose(scores[1:, 1:], scores[:-1, :-1], atol=1e-5)
    assert np.ptp(scores[0]) > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "billions"), [("1b", 1.2), ("8b", 8.0)])
def test_large_presets_have_their_size_and_lower_for_cpu(name, billions):
    import jax

    from tpu_ray.frameworks.jax.programs import Programs

    lm = workload(name)
    programs = Programs(lm, Layout.of(None, True, 1), jax.devices()[:1], seed=0, batch_size=1)
    weights = jax.tree.leaves(programs.state["params"])
    assert isinstance(lm, Workload)
    assert programs.state.keys() == {"params", "opt_state"}
    assert round(sum(leaf.size for leaf in weights) / 1e9, 1) == billions
    assert {leaf.dtype.name for leaf in weights} == {"float32"}
    program = programs.lower_step(lm.batch(rows(1, count=1))).as_text()
    assert "xbf16>" in program
    assert "x512x128256xf32>" in program
    assert "x2048x128256x" not in program


@pytest.mark.slow
def test_the_rate_warms_up_decays_and_then_stays():
    from pipelines.workloads.jax_lm import learning_rate

    schedule = learning_rate(ModelConfig(**preset("tiny", learning_rate=1.0, warmup_steps=4, decay_steps=10)))
    assert list(schedule(np.array([0, 4, 9, 14, 1000]))) == pytest.approx([0.2, 1.0, 0.55, 0.1, 0.1])
    assert learning_rate(ModelConfig(**preset("tiny", learning_rate=1.0, warmup_steps=0)))(0) == 1.0


@pytest.mark.parametrize("name", ["tiny", "1b", "8b"])
def test_presets_satisfy_the_typed_schema(name):
    model = {key: value for key, value in preset(name).items() if key not in ("_mesh_", "_checkpoint_every_")}
    typed = OmegaConf.merge(OmegaConf.structured(ModelConfig), model)
    assert OmegaConf.to_object(typed) == ModelConfig.from_dict(preset(name))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_layers", 0),
        ("num_layers", 1.5),
        ("num_heads", 0),
        ("width", 60),
        ("num_kv_heads", 3),
        ("warmup_steps", -1),
        ("learning_rate", 0),
        ("learning_rate", float("nan")),
        ("learning_rate", "fast"),
        ("weight_decay", -0.1),
        ("final_rate_fraction", 2),
        ("compute_dtype", "float16"),
        ("attention_block", 48),
        ("remat", "some"),
        ("remat", 2),
        ("vocab_size", 0),
        ("widht", 64),
    ],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(InputError, match=rf"model\.{key}\b"):
        ModelConfig.from_dict(preset("tiny", **{key: value}))


def test_torch_lm_refuses_a_policy_that_it_lacks():
    assert [ModelConfig(**preset("tiny", remat=own)).recomputes_layers() for own in (True, "none")] == [True, False]
    with pytest.raises(InputError, match=r"model\.remat must be full or none with torch_lm"):
        check_torch_arguments(preset("tiny", remat="minimal"))


def test_a_missing_setting_is_named():
    with pytest.raises(InputError, match="seq_len"):
        ModelConfig.from_dict({key: value for key, value in preset("tiny").items() if key != "seq_len"})


def test_the_embedding_holds_the_corpus_vocabulary():
    assert ModelConfig(**preset("tiny")).vocab_size_for(50257) == 50257
    assert ModelConfig.from_dict(preset("8b")).vocab_size_for(256) == 128256
    with pytest.raises(InputError, match=r"vocab_size must be at least the corpus's \(256\)"):
        ModelConfig(**preset("tiny", vocab_size=100)).vocab_size_for(256)


@pytest.mark.parametrize(
    ("value", "policy"), [(True, "full"), (1, "full"), (False, "none"), (0, "none"), (None, "none")]
)
def test_remat_may_be_given_as_a_truth_value(value, policy):
    assert workload(remat=value).transformer.remat == policy
