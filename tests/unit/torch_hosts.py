"""Processes that run torch_xla for a test, since one process can start it only once, and a workload for them."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from tests.standins.workers import forked_workers
from tpu_ray.slices.layout import Layout
from tpu_ray.workload import Rows

BATCH_SIZE = 32


def torch_workers(count):
    # Optimizers import torch._dynamo when the first is made.
    modules = ["tpu_ray.frameworks.torch_xla.engine", "torch._dynamo"]
    # With the compiler's optimisations on, sums are as exact as those of plain PyTorch.
    env = {"PJRT_DEVICE": "CPU", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "XLA_FLAGS": ""}
    return forked_workers(count, modules, env)


def as_hosts(workers, count, devices, folder):
    workers.each(_start, [(rank, count, devices, folder / "meeting") for rank in range(count)])
    return workers


def _start(rank, count, devices, meeting_file):
    os.environ["CPU_NUM_DEVICES"] = str(devices)
    if count > 1:
        import torch.distributed as dist

        dist.init_process_group("gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=count)


class Tally:
    """Neither a module nor an optimizer."""

    def __init__(self, total):
        self.total, self.calls = total, 0

    def state_dict(self):
        return {"total": self.total, "calls": self.calls}

    def load_state_dict(self, state):
        self.total, self.calls = state["total"], state["calls"]


class Assorted:
    """Has every kind of state, tied weights, two backward passes, and a schedule that passes through 0."""

    def __init__(self, dropout=0.0, optimizer="AdamW", width=64, batch_norm=False, **settings):
        self.dropout, self.optimizer, self.width, self.batch_norm = dropout, optimizer, width, batch_norm
        self.settings = {"lr": 0.01} | settings

    def init(self, seed):
        import torch
        from torch import nn

        norm = nn.BatchNorm1d(self.width) if self.batch_norm else nn.LayerNorm(self.width)
        model = nn.Sequential(nn.Linear(self.width, self.width), norm, nn.Dropout(self.dropout), nn.Tanh())
        model.append(nn.Linear(self.width, self.width))
        model[4].weight = model[0].weight
        optimizer = getattr(torch.optim, self.optimizer)(model.parameters(), **self.settings)
        return {
            "model": model,
            "optimizer": optimizer,
            "schedule": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: update % 3 / 2),
            "average": torch.zeros(self.width, self.width, dtype=torch.bfloat16),
            "tiled": torch.zeros(self.width, self.width),
            "tally": Tally(torch.zeros(())),
            "count": 0,
        }

    def batch(self, rows):
        return np.stack([rng.normal(size=self.width) for rng in rows.rngs()]).astype(np.float32)

    def step(self, state, batch):
        import torch

        model, tally = state["model"], state["tally"]
        state["optimizer"].zero_grad()
        loss = self.evaluate(state, batch)["loss"]
        loss.backward()
        model(-batch).abs().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        state["optimizer"].step()
        state["schedule"].step()
        tally.total, tally.calls = tally.total + norm, tally.calls + 1
        average = (state["average"] + model[0].weight.detach().bfloat16()) / 2
        metrics = {"loss": loss, "norm": norm, "tokens": batch.numel(), "positive": (batch > 0).sum()}
        tiled = model[4].bias.detach().repeat(self.width, 1)  # Nothing in this says how to shard it.
        metrics["tiled"] = state["tiled"].sum()
        return state | {"average": average, "tiled": tiled, "count": state["count"] + 1}, metrics

    def evaluate(self, state, batch):
        return {"loss": (state["model"](batch) - batch).square().mean()}


class Driven:
    """An engine, taken through the calls that the trainer makes."""

    def __init__(self, workload, *, sharded=True, seed=0, mesh=None, num_slices=1):
        from tpu_ray.frameworks.torch_xla.engine import TorchEngine
        from tpu_ray.frameworks.torch_xla.mesh import SliceMesh

        phases = SimpleNamespace(phase=lambda _: nullcontext())
        self.workload = workload
        slice_mesh = SliceMesh(emulated=True)
        layout = Layout.of(mesh, sharded, slice_mesh.num_devices // num_slices, num_slices)
        self.engine = TorchEngine(workload, slice_mesh, layout, seed=seed, batch_size=BATCH_SIZE, phases=phases)

    def batch(self, step):
        return self.workload.batch(Rows(0, step, "train", BATCH_SIZE, self.engine.rows))

    def steps(self, first, last):
        return [self.engine.dispatch("step", self.batch(step))() for step in range(first, last + 1)]

    def save(self, location):
        self.engine.start_save(str(location))
        self.engine.wait_for_save()


def plain_steps(workload, steps):
    """The same training with PyTorch alone. Gives each step's metrics, and the state."""
    import torch

    torch.manual_seed(0)
    state, found = workload.init(0), []
    for step in range(1, steps + 1):
        batch = workload.batch(Rows(0, step, "train", BATCH_SIZE, tuple(range(BATCH_SIZE))))
        state, metrics = workload.step(state, torch.tensor(batch))
        found.append({name: torch.as_tensor(value).item() for name, value in metrics.items()})
    return found, state


def compiles():
    from torch_xla.debug import metrics

    return metrics.counter_value("UncachedCompile")


class Stacked(Assorted):
    """Layers in two groups, whose rates are equal in every third step, when both are 0."""

    def __init__(self, layers, optimizer, dtype="float32", **settings):
        super().__init__(optimizer=optimizer, width=8, **settings)
        self.layers, self.dtype = layers, dtype

    def init(self, seed):
        import torch

        model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(self.layers)]).to(getattr(torch, self.dtype))
        groups = [{"params": [own.weight for own in model]}, {"params": [own.bias for own in model], "lr": 0.02}]
        optimizer = getattr(torch.optim, self.optimizer, None) or _handwritten_optimizer()
        optimizer = optimizer(groups, **self.settings)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: update % 3 / 2)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def step(self, state, batch):
        state["optimizer"].zero_grad()
        loss = (state["model"](batch.to(state["model"][0].bias.dtype)) - batch).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["schedule"].step()
        return state, {"loss": loss}


def _handwritten_optimizer():
    import torch

    class Handwritten(torch.optim.Optimizer):
        def __init__(self, groups, **settings):
            super().__init__(groups, settings)

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                rate = torch.tensor(group["lr"], device=next(iter(group["params"]), torch.zeros(())).device)
                for weight in group["params"]:
                    weight.copy_(torch.add(weight - weight.grad * rate, weight.grad.sign(), alpha=-group["lr"]))

    return Handwritten


def trained(workload, steps, sharded=True):
    """Each step's metrics, the compiles that they took, and the checksums."""
    run = Driven(workload, sharded=sharded)
    initial = run.engine.checksums()
    run.engine.program("step", run.batch(1))
    run.engine.compile("step", run.batch(1))
    assert run.engine.checksums() == initial
    before = compiles()
    return run.steps(1, steps), compiles() - before, run.engine.checksums()


def assert_like_plain_pytorch(found, workload, tolerance=1e-4):
    for own, plain in zip(found, plain_steps(workload, len(found))[0], strict=True):
        assert own == pytest.approx(plain, abs=tolerance)
