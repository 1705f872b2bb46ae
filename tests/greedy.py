"""What a training model itself would write next, found from its losses. Shares nothing with pipelines.serving."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import yaml


def tiny_model(**changes):
    return yaml.safe_load((Path(__file__).parents[1] / "conf/model/tiny.yaml").read_text()) | changes


def greedy(losses, prompt, count, length):
    """`losses(tokens, targets)` is asked about every byte, and the one with the least loss comes next."""
    text = given = prompt.encode()
    targets = np.repeat(np.arange(256)[:, None], length, axis=1)
    while len(text) < min(len(given) + count, length):
        tokens = np.tile(list(text.ljust(length)), (256, 1))
        if not (best := int(np.asarray(losses(tokens, targets))[:, len(text) - 1].argmin())):
            break
        text += bytes([best])
    return text[len(given) :].decode(errors="replace")


def jax_losses(config, params):
    import jax

    from pipelines.workloads.jax_transformer import Transformer, logits

    def losses(params, tokens, targets):
        transformer = config.transformer(256)
        scores = logits(transformer, params, Transformer(transformer).apply({"params": params}, tokens)[0])
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(scores), targets[..., None], axis=-1)[..., 0]

    return partial(jax.jit(losses), params)


def checkpoints_own(run, prompts, count):
    """For a run of the tiny jax_lm, by the weights of its last checkpoint."""
    import jax

    from pipelines.workloads.jax_lm import JaxLm
    from tpu_ray.checkpoint.store import CheckpointStore
    from tpu_ray.frameworks.jax.checkpoint import JaxCheckpointer
    from tpu_ray.frameworks.jax.programs import Programs
    from tpu_ray.slices.layout import Layout

    workload = JaxLm(tiny_model(), SimpleNamespace(vocab_size=256))
    shapes = Programs(workload, Layout.of(None, False, 1), jax.devices()[:1], seed=0, batch_size=1).state
    location = CheckpointStore(run.summary["checkpoint_dir"]).state_location(run.summary["steps"])
    losses = jax_losses(workload.config, JaxCheckpointer().restore(location, shapes)["params"])
    return [greedy(losses, prompt, count, workload.config.seq_len) for prompt in prompts]
