"""The usual ways of writing a Flax model all train, and go on from imported executables and a checkpoint."""

import numpy as np
import pytest

from tpu_ray.slices.layout import Layout

pytestmark = pytest.mark.slow
BATCH = np.linspace(0, 1, 32, dtype=np.float32).reshape(8, 4)


class WithTrainState:
    def init(self, seed):
        import flax.linen as nn
        import jax
        import optax
        from flax.training.train_state import TrainState

        model = nn.Dense(1)
        return TrainState.create(
            apply_fn=model.apply, params=model.init(jax.random.key(seed), BATCH), tx=optax.adam(0.1)
        )

    def evaluate(self, state, batch):
        return {"loss": (state.apply_fn(state.params, batch) ** 2).mean()}

    def step(self, state, batch):
        import jax

        loss, grads = jax.value_and_grad(lambda p: self.evaluate(state.replace(params=p), batch)["loss"])(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss}


class WithNnx:
    def init(self, seed):
        import optax
        from flax import nnx

        model = nnx.Linear(4, 1, rngs=nnx.Rngs(seed))
        self.graph, state = nnx.split((model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)))
        return state

    def evaluate(self, state, batch):
        from flax import nnx

        return {"loss": (nnx.merge(self.graph, state)[0](batch) ** 2).mean()}

    def step(self, state, batch):
        from flax import nnx

        model, optimizer = nnx.merge(self.graph, state)
        loss, grads = nnx.value_and_grad(lambda own: (own(batch) ** 2).mean())(model)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), {"loss": loss}


def engine_for(workload, seed=0):
    import jax

    from tpu_ray.frameworks.jax.engine import JaxEngine

    return JaxEngine(workload, Layout.of(None, False, jax.device_count()), jax.devices(), seed=seed, batch_size=8)


@pytest.mark.parametrize("workload", [WithTrainState, WithNnx])
def test_flax_idioms(workload, tmp_path):
    first, second = engine_for(workload()), engine_for(workload())
    first.program("step", BATCH)
    first.compile("step", BATCH)
    first.initialize()
    losses = [first.dispatch("step", BATCH)()["loss"] for _ in range(2)]
    assert losses[1] != losses[0]
    first.start_save(str(tmp_path / "state"))
    first.wait_for_save()

    second.import_compiled(first.export_compiled())
    second.restore(str(tmp_path / "state"))
    assert second.checksums() == first.checksums()
    second.program("evaluate", BATCH)
    second.compile("evaluate", BATCH)
    held_out = second.dispatch("evaluate", BATCH)()["loss"]
    assert second.dispatch("step", BATCH)() == first.dispatch("step", BATCH)() == {"loss": pytest.approx(held_out)}


def test_a_step_that_changes_a_dtype_is_refused_by_name():
    import jax.numpy as jnp

    class Widening:
        def init(self, seed):
            return {"w": jnp.zeros(4, jnp.bfloat16)}

        def step(self, state, batch):
            return {"w": state["w"] - batch.mean(0)}, {"loss": 0.0}

    with pytest.raises(TypeError, match=r"state\['w'\] was bfloat16\[4\], and is float32\[4\]"):
        engine_for(Widening()).program("step", BATCH)


@pytest.mark.parametrize("kind", ["step", "evaluate"])
def test_a_metric_of_several_numbers_is_refused_before_the_compile(kind):
    class PerRow(WithTrainState):
        def evaluate(self, state, batch):
            return {"loss": batch.mean(), "by_row": batch.mean(1)}

        def step(self, state, batch):
            return state, self.evaluate(state, batch)

    with pytest.raises(TypeError, match=r"'by_row' must be one number, but has shape \(8,\)"):
        engine_for(PerRow()).program(kind, BATCH)


@pytest.mark.parametrize("workload", [WithTrainState, WithNnx])
def test_a_later_run_loads_what_an_earlier_one_compiled(workload):
    first, later, misled = engines = [engine_for(workload()) for _ in range(3)]
    for engine in engines:
        engine.program("step", BATCH)
    assert first.cache_key("step", BATCH) == later.cache_key("step", BATCH)
    need = first.compile("step", BATCH)
    assert later.compile("step", BATCH, first.cache_entry()) == need
    assert later.cache_entry() is None
    misled.compile("step", BATCH, b"not an executable")
    assert misled.cache_entry()

    restarted = engine_for(workload())
    restarted.import_compiled(later.export_compiled())
    for engine in (*engines, restarted):
        engine.initialize()
        engine.dispatch("step", BATCH)()
    assert first.checksums() == later.checksums() == misled.checksums() == restarted.checksums()


def test_whatever_changes_the_executable_changes_the_cache_key(monkeypatch):
    import jax

    class WithTable:
        def __init__(self, changed=None):
            self.table = np.arange(100_000, dtype=np.float32)
            if changed:
                self.table[changed] += 1

        def init(self, seed):
            return jax.random.normal(jax.random.key(seed), self.table.shape)

        def step(self, state, batch):
            return state + self.table, {"loss": batch.mean()}

    def key(workload=None, seed=0, batch=BATCH):
        engine = engine_for(workload or WithTable(), seed)
        engine.program("step", batch)
        return engine.cache_key("step", batch)

    keys = [key(), key(WithTable(changed=54_321)), key(seed=1), key(batch=BATCH[:, :2])]
    assert key() == keys[0]
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_scoped_vmem_limit_kib=65536")
    assert len({*keys, key()}) == 5


class WithInjectedRate:
    def __init__(self, rate):
        import optax

        self.optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=rate)

    def init(self, seed):
        return {"w": np.float32(0), "opt_state": self.optimizer.init(np.float32(0))}

    def step(self, state, batch):
        update, opt_state = self.optimizer.update(batch.max(), state["opt_state"])
        return {"w": state["w"] + update, "opt_state": opt_state}, {"loss": state["w"] + update}


def test_a_changed_rate_has_its_effect_although_the_checkpoint_holds_the_old_one(tmp_path):
    first, second = engine_for(WithInjectedRate(8.0)), engine_for(WithInjectedRate(0.5))
    for engine in (first, second):
        engine.program("step", BATCH)
        engine.compile("step", BATCH)
    first.initialize()
    first.dispatch("step", BATCH)()
    first.start_save(str(tmp_path / "state"))
    first.wait_for_save()
    second.restore(str(tmp_path / "state"))
    second.reset_hyperparameters()
    assert second.dispatch("step", BATCH)() == {"loss": -8.5}
