"""A process with the 16 devices of a v4-32, and an engine that is driven in it."""

from contextlib import contextmanager

from tests.standins.workers import forked_workers
from tpu_ray.slices.layout import Layout
from tpu_ray.workload import Rows

TWO_AXES = {"fsdp": -1, "tensor": 2}


@contextmanager
def sixteen_devices(env=None):
    """Gives what calls a function there."""
    with forked_workers(1, [], {"JAX_NUM_CPU_DEVICES": "16", **(env or {})}) as workers:
        yield lambda function, *args: workers(function, *args)[0]


def engine_for(workload, mesh=TWO_AXES, *, num_slices=1, batch_size=16, seed=0):
    import jax

    from tpu_ray.frameworks.jax.engine import JaxEngine

    layout = Layout.of(mesh, False, 16 // num_slices, num_slices)
    return JaxEngine(workload, layout, jax.devices(), seed=seed, batch_size=batch_size)


def started(workload, *args, **kwargs):
    """The engine with its first state, and a batch for it."""
    engine = engine_for(workload, *args, **kwargs)
    batch = workload.batch(Rows(0, 1, "train", len(engine.rows), engine.rows))
    engine.program("step", batch)
    engine.compile("step", batch)
    engine.initialize()
    return engine, batch


class Annotated:
    """NNX with sharding metadata, and one layer that is called as a part of Adam's state is."""

    def __init__(self, axes=("fsdp", "tensor"), width=64):
        self.axes, self.width = axes, width

    def init(self, seed):
        import optax
        from flax import nnx

        rngs, initializer = nnx.Rngs(seed), nnx.with_partitioning(nnx.initializers.lecun_normal(), self.axes)
        model = nnx.Dict(
            first=nnx.Linear(32, self.width, kernel_init=initializer, rngs=rngs),
            norm=nnx.BatchNorm(self.width, rngs=rngs),
            dropout=nnx.Dropout(0.1, rngs=rngs),
            mu=nnx.Linear(self.width, 32, rngs=rngs),
        )
        self.graph, state = nnx.split((model, nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)))
        return state

    def batch(self, rows):
        import numpy as np

        return np.stack([rng.normal(size=32) for rng in rows.rngs()]).astype(np.float32)

    def step(self, state, batch):
        from flax import nnx

        model, optimizer = nnx.merge(self.graph, state)

        def loss_of(own):
            return ((own.mu(own.dropout(own.norm(own.first(batch)))) - batch) ** 2).mean()

        loss, grads = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), {"loss": loss, "nested": {"twice": 2 * loss}}
