"""The numbers that a torch_xla step sends to its devices."""

from pathlib import Path

import numpy as np
import pytest

from pipelines.data.prepare import prepare_corpus
from tests.greedy import tiny_model
from tests.unit.torch_hosts import (
    Driven,
    Stacked,
    as_hosts,
    assert_like_plain_pytorch,
    compiles,
    torch_workers,
)

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def whole_slice(tmp_path_factory):
    with torch_workers(1) as workers:
        yield as_hosts(workers, 1, 16, tmp_path_factory.mktemp("slice"))


def _transfers(workload):
    """Each step's metrics, and from the second on the most transfers to the devices in one, and the compiles."""
    from torch_xla.debug import metrics

    run = Driven(workload, sharded=False)
    found, before, counts = run.steps(1, 1), compiles(), []
    for step in range(2, 6):
        sent = metrics.metric_data("TransferToDeviceTime")[0]
        found += run.steps(step, step)
        counts.append(metrics.metric_data("TransferToDeviceTime")[0] - sent)
    return found, max(counts), compiles() - before


@pytest.mark.parametrize(
    ("optimizer", "settings", "numbers"),
    [
        ("AdamW", {}, 7),
        ("AdamW", {"dtype": "bfloat16"}, 7),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}, 7),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, 5),
        ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 1e-3}, 7),
        ("Adagrad", {}, 3),
        ("Handwritten", {}, 3),
    ],
)
def test_a_step_sends_each_of_a_groups_numbers_once_for_all_its_weights(whole_slice, optimizer, settings, numbers):
    workload = Stacked(4, optimizer, **settings)
    found, transfers, compiled = whole_slice(_transfers, workload)[0]
    assert_like_plain_pytorch(found, workload, 1e-2 if "dtype" in settings else 1e-5)
    assert (transfers, compiled) == (2 * numbers + 1, 0), "One is the batch."


def _transfers_in_tracing(workloads):
    from torch_xla.debug import metrics

    counts = []
    for run in map(Driven, workloads):
        run.engine.program("step", run.batch(1))  # This puts the model's constants in torch_xla's cache.
        with run.engine._undone("step"):
            sent = metrics.metric_data("TransferToDeviceTime")[0]
            run.engine._trace("step", run.batch(1), joined=False)
            counts.append(metrics.metric_data("TransferToDeviceTime")[0] - sent)
    return counts


def test_a_deeper_torch_lm_sends_no_more_in_a_step(whole_slice, tmp_path):
    from pipelines.workloads.torch_lm import TorchLm

    corpus = prepare_corpus(REPOSITORY / "LICENSE", min_tokens=65, cache_dir=tmp_path)
    models = [TorchLm(tiny_model(num_layers=layers), corpus) for layers in (1, 3)]
    assert whole_slice(_transfers_in_tracing, models) == [[15, 15]]


def _rare_forms():
    """What each gives in an optimizer's step, and what it gives outside one."""
    import warnings

    import torch

    from tpu_ray.frameworks.torch_xla.scalars import settings_as_inputs

    def forms():
        return [
            torch.rsub(own, other, alpha=0.3),
            own.add(other=other, alpha=0.3),
            own.add(0.3, other),
            own.addcmul(0.3, other, other),
            own.add(other.bfloat16(), alpha=0.3),
            torch.addcdiv(own, own, other, value=torch.tensor(0.3), out=torch.empty_like(own)),
            1 - 2 / own.clamp(min=1.5),
        ]

    class Rare(torch.optim.Optimizer):
        def step(self):
            return forms()

    Driven(Stacked(1, "SGD"))
    own, other = (torch.rand(2, 8) + 1).to("xla")
    optimizer = Rare([torch.zeros(1)], {})
    with warnings.catch_warnings(action="ignore"), settings_as_inputs({"optimizer": optimizer}):
        return torch.stack(optimizer.step() + forms()).cpu().numpy().reshape(2, -1)


def test_the_rarer_forms_of_an_operation_keep_their_meaning_in_an_optimizer(whole_slice):
    np.testing.assert_allclose(*whole_slice(_rare_forms)[0], atol=1e-6)
