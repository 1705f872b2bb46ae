"""A PyTorch workload with every optional method. Its weights exist only in a file."""

import grain
import numpy as np
import torch
from torch import nn

import tpu_ray

POINTS = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)


def network():
    return nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))


class Tuned:
    def __init__(self, weights):
        self.weights = weights

    def init(self, seed):
        with torch.device("meta"):
            model = network()
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01)}

    def partition_specs(self, state):
        return tpu_ray.specs_by_path({"0.weight": ("tensor", "fsdp"), "2.weight": ("fsdp", "tensor")})

    def warm_start(self, state):
        tpu_ray.load_weights(self.weights, like=state["model"])
        return state

    def batch_iterator(self, rows):
        points = grain.MapDataset.source(POINTS).repeat()
        return points[rows.shard_index :: rows.shard_count].to_iter_dataset().batch(len(rows))

    def batch(self, rows):
        return POINTS[list(rows.indices)]

    def step(self, state, batch):
        metrics = self.evaluate(state, batch)
        state["optimizer"].zero_grad()
        metrics["loss"].backward()
        state["optimizer"].step()
        return state, metrics

    def evaluate(self, state, batch):
        error = state["model"](batch) - batch
        return {"loss": (error**2).mean(), "error": {"absolute": error.abs().mean()}}
