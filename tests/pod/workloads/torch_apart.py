"""A PyTorch workload whose hosts differ in their program or their weights."""

import numpy as np
import torch

import tpu_ray


class Apart:
    def __init__(self, learning_rate, differ):
        self.rate = learning_rate
        self.differ = differ if tpu_ray.current_host().rank == 1 else None

    def init(self, seed):
        torch.manual_seed(seed + (self.differ == "weights"))
        model = torch.nn.Linear(4, 1)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), self.rate)}

    def batch(self, rows):
        return np.ones((len(rows), 4), np.float32)

    def step(self, state, batch):
        output = state["model"](batch)
        loss = (output.tanh() if self.differ == "program" else output).mean()
        loss.backward()
        state["optimizer"].step()
        return state, {"loss": loss}
