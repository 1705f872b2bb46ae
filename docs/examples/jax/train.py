from functools import partial

from spirals import Spirals

import tpu_ray

config = tpu_ray.TrainConfig(steps=40, batch_size=32, checkpoint_dir="checkpoints", resume=True)
with tpu_ray.emulate("v4-16", dashboard=False), tpu_ray.reserve("v4-16") as gang:  # on a real cluster: ray.init()
    result = tpu_ray.train(gang, partial(Spirals, width=64, learning_rate=0.05), config)
print(result.losses[-1], result.eval["loss"], result.state_digest)
