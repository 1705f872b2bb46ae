"""A small workload, and what tests do with it."""

import errno
import os
from functools import partial
from pathlib import Path

import numpy as np

import tpu_ray
from tests.standins.thread_hosts import point
from tpu_ray.checkpoint.store import CheckpointStore

STEPS = 24


def rank():
    return tpu_ray.current_host().rank


class Linear:
    def __init__(self, learning_rate=0.05):
        point("load")
        self.learning_rate = learning_rate

    def init(self, seed):
        return {"params/w": np.random.default_rng(seed).normal(size=(8, 4)), "opt_state/n": np.zeros(())}

    def batch(self, rows):
        point("batch")
        stream = np.random.default_rng((rows.seed, rows.step, rows.split == "eval"))
        return stream.normal(size=(rows.batch_size, 4, 8))[list(rows.indices)]

    def step(self, state, batch):
        rows = batch.reshape(-1, 8)
        error = rows @ state["params/w"] - rows[:, :4]
        weights = state["params/w"] - self.learning_rate * np.nan_to_num(rows.T @ error / len(rows))
        return state | {"params/w": weights, "opt_state/n": state["opt_state/n"] + 1}, {"loss": np.mean(error**2)}

    def evaluate(self, state, batch):
        return self.step(state, batch)[1]

    def export(self, state, folder):
        np.save(folder / "w.npy", state["params/w"])


def train(pod, workload=Linear, arguments=(), **config):
    # By default, the machine's speed would decide at which steps there are snapshots.
    defaults = {"steps": STEPS, "batch_size": 16, "checkpoint_every": 4, "snapshot_every": "off"}
    config = tpu_ray.TrainConfig(**defaults | config)
    return tpu_ray.train(pod.gang, partial(workload, **dict(arguments)), config)


def restores(pod):
    return [(event["step"], event["source"]) for event in pod.events("restored")]


def saved_steps(folder):
    """Raises if one of them is not whole."""
    store = CheckpointStore(str(folder))
    assert all(map(store.read, store.steps()))
    return sorted(store.steps())


def unfinished_saves(folder):
    return [step.name for step in Path(folder).glob("step-*") if not (step / "commit.json").exists()]


def assert_same_training(undisturbed, result, *pods):
    losses = [pair for pod in pods for pair in pod.losses]
    assert all(loss == undisturbed.losses[step - 1] for step, loss in losses)
    assert {step for step, _ in losses} == set(range(1, STEPS + 1))
    assert (result.losses, result.state_digest, result.eval) == (
        undisturbed.losses,
        undisturbed.state_digest,
        undisturbed.eval,
    )


def raising(number):
    def action(runtime):
        raise OSError(number, os.strerror(number), "shard-7.bin")

    return action


FAULTS = {
    "kill": lambda runtime: runtime.kill(),
    "stall": lambda runtime: runtime.hang(),
    "sigterm": lambda runtime: runtime.terminate(),
    "dead actor": lambda runtime: runtime.actor.die(),
    "lost node": lambda runtime: runtime.actor.lose_node(),
    "silent node": lambda runtime: runtime.actor.vanish(),
    "outage": raising(errno.EIO),
}
