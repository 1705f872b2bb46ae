import asyncio

from ray import serve

import tpu_ray


class Model:
    """One instance lives on each host."""

    def __init__(self):
        import jax

        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
        self.weights = jax.jit(lambda: jax.numpy.arange(1024.0), out_shardings=sharding)()

    def answer(self, number):
        return float((self.weights * number).sum())


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=16, health_check_period_s=1)
class OnSlice:
    async def __init__(self, slice_name):
        self.gang = await asyncio.to_thread(tpu_ray.reserve, slice_name)
        self.model = await asyncio.to_thread(self.gang.spawn, Model)

    async def __call__(self, request):
        number = float(await request.body())
        pending = await asyncio.to_thread(self.gang.submit, Model.answer, self.model, number, timeout_s=60)
        return (await pending)[0]

    async def check_health(self):
        self.gang.check_health()

    async def __del__(self):
        await asyncio.to_thread(self.gang.close)
