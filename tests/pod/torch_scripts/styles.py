"""Trains a little in the style that its argument names."""

import signal
import sys
import threading

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_backend
import torch_xla.runtime as xr
from torch.nn.parallel import DistributedDataParallel

import tpu_ray


def say(*words):
    sys.stdout.write(" ".join(map(str, words)) + "\n")  # In one piece, since threads share the stream.


def train(inputs, step_optimizer=lambda optimizer: optimizer.step()):
    """The loss is the mean of the weight times the inputs, so each step takes their mean off the weight."""
    weight = torch.nn.Parameter(torch.zeros(()).to(inputs.device))
    optimizer = torch.optim.SGD([weight], lr=1)
    for step in range(1, 4):
        optimizer.zero_grad()
        (weight * inputs).mean().backward()
        step_optimizer(optimizer)
        torch_xla.sync()
        tpu_ray.report(step, weight=weight.detach())
    return weight.item()


def plain():
    kept = [torch.ones(1000 * (index + 1), device=name) for index, name in enumerate(xm.get_xla_supported_devices())]
    say("used", [reading.bytes_used for reading in tpu_ray.device_memory()])
    say("weight", train(kept[0]))


def spmd():
    xr.use_spmd()
    inputs = torch.arange(1024.0).to("xla")  # A power of two, so that the mean is exact in any order.
    xs.mark_sharding(inputs, xs.Mesh(range(4), (4,), ("data",)), ("data",))
    say("used", [reading.bytes_used for reading in tpu_ray.device_memory()])
    say("weight", train(inputs), "jax", "jax" in sys.modules)


def on_each_device(index):
    weight = train(torch.full((8,), float(index)).to(torch_xla.device()), xm.optimizer_step)
    dist.init_process_group("xla", init_method="xla://")
    model = DistributedDataParallel(torch.nn.Linear(1, 1).to(torch_xla.device()), gradient_as_bucket_view=True)
    model(torch.tensor([4.0 * index]).to(torch_xla.device())).sum().backward()
    mean = model.module.weight.grad.item()
    gathered = xm.mesh_reduce("ordinals", index, list)
    host, readings = tpu_ray.current_host(), tpu_ray.device_memory()
    say(f"rank {host.rank} ordinal {index}: weight {weight}, {mean:g}, {gathered}, {len(readings)} readings")


def with_mistakes(index):
    train(torch.ones(8).to(torch_xla.device()))
    if index == 5:
        xm.rendezvous("saved")


def until_stopped(index):
    say("ready", index)
    stopped.wait()
    torch.save({}, f"{index}.pt")


if sys.argv[1] == "until stopped":
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())

if __name__ == "__main__":
    say("untouched", not torch_xla._XLAC._xla_runtime_is_initialized() and not xr.is_spmd())
    if launched := {"launch": on_each_device, "mistakes": with_mistakes, "until stopped": until_stopped}.get(
        sys.argv[1]
    ):
        torch_xla.launch(launched)
    else:
        {"plain": plain, "spmd": spmd}[sys.argv[1]]()
